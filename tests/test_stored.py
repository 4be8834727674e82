"""Files of every released format version. They are never rewritten."""

import json
from pathlib import Path

import numpy as np
import pytest

import badhmp
from badhmp.experiments.clips import read_clips
from badhmp.experiments.records import decode_defence_record, read_training_record
from badhmp.predictors import NETWORKS
from tests.store_guard import compute_results

STORED = Path(__file__).with_name("stored") / "1"
EXPECTED = {
    key: value
    for path in STORED.glob("expected*.json")
    for key, value in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("model", [*NETWORKS, *(f"{model}-velocities" for model in NETWORKS)])
def test_checkpoints_datasets_and_attacks_give_the_expected_errors(model):
    result = badhmp.evaluate(
        STORED / f"{model}.safetensors",
        STORED / "set.npz",
        attack_file=STORED / "set.attack.npz",
        precision="float32",
    )
    for metric in ("cde", "bde"):
        assert result[metric]["average"] == pytest.approx(EXPECTED[model][metric], abs=0.01)


def test_dataset_keeps_its_replaced_windows():
    assert float(np.abs(badhmp.load_dataset(STORED / "set.npz").train[:]).mean()) == pytest.approx(
        EXPECTED["train"]
    )


def test_takes_clips_records_and_onnx_open():
    assert badhmp.data_info(STORED / "take.npz")["frames"] == 30
    assert read_clips(STORED / "figure.npz").limb == "left_arm"
    assert read_training_record(STORED / "record.json").model == "ltd"
    pytest.importorskip("onnxruntime")
    errors = badhmp.evaluate(STORED / "ltd.onnx", STORED / "set.npz")["cde"]["average"]
    assert errors == pytest.approx(EXPECTED["ltd"]["cde"], abs=0.01)


def test_guard_with_reference_gives_the_expected_results():
    directory = STORED.with_name("3")
    expected = json.loads((directory / "guard-expected.json").read_text())
    actual = compute_results(directory / "guard.safetensors")
    assert actual["scores"] == pytest.approx(expected["scores"], rel=1e-2)
    assert actual["positions"] == pytest.approx(expected["positions"], abs=0.1)


def test_guard_and_defence_record_open():
    guard = badhmp.load_guard(STORED / "guard.safetensors")
    (status,) = guard.classify_histories(
        badhmp.load_dataset(STORED / "set.npz").train[:1][:, : guard.layout.history]
    )
    assert (status.state, status.score) == ("clear", pytest.approx(0.00883, rel=0.01))
    record_path = STORED / "trial.json"
    assert decode_defence_record(record_path.read_bytes(), record_path).top_group == "left_arm"
