"""The record schemas, against every committed record."""

import json

import msgspec
import pytest

import badhmp
from badhmp.experiments.records import decode_defence_record, read_training_record
from tests.conftest import ROOT

STORED = ROOT / "tests" / "stored" / "1"


def decode_record(path):
    content = path.read_bytes()
    return (
        decode_defence_record(content, path) if "kind" in json.loads(content) else read_training_record(path)
    )


def test_committed_records_keep_every_key_on_a_round_trip():
    paths = [*ROOT.glob("results/**/records/*.json"), STORED / "record.json", STORED / "trial.json"]
    records = {path: decode_record(path) for path in paths}
    assert len(set(map(type, records.values()))) == 5
    for path, record in records.items():
        assert msgspec.to_builtins(record) == json.loads(path.read_text()), path


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("record.json", {"seed": "0"}, r"\$\.seed"),
        ("record.json", {"cde": {"actions": {}}}, "average"),
        ("record.json", {"version": 99, "cde": None}, "version 99"),
        ("trial.json", {"kind": "oracle"}, r"\$\.kind"),
        ("trial.json", {"before": {}}, "cde"),
    ],
)
def test_invalid_record_error_names_the_file_and_the_field(tmp_path, name, fields, message):
    path = tmp_path / name
    path.write_text(json.dumps(json.loads((STORED / name).read_text()) | fields))
    with pytest.raises(badhmp.InputError, match=f"{name}: .*{message}"):
        decode_record(path)
