"""`files.decode_versioned` and `files.read_versioned`."""

import json

import msgspec
import pytest

from badhmp import InputError, files


class Joint(msgspec.Struct):
    parent: int


class Document(msgspec.Struct, forbid_unknown_fields=True):
    joints: list[Joint]
    version: int = 1


@pytest.mark.parametrize(("fields", "expected_version"), [({}, 1), ({"version": 1}, 1), ({"version": 2}, 2)])
def test_supported_or_absent_version_is_decoded(fields, expected_version):
    content = json.dumps(fields | {"joints": [{"parent": -1}]})
    assert files.decode_versioned(content, Document, "a.json", 2) == Document([Joint(-1)], expected_version)


@pytest.mark.parametrize("version", [3, 0, "1", 1.5, None, True])
def test_version_is_checked_before_the_schema(version):
    content = json.dumps({"version": version, "joints": "changed type", "new_field": 1})
    with pytest.raises(InputError, match=rf"^a\.json: format version {version!r} is unknown.* up to 2"):
        files.decode_versioned(content, Document, "a.json", 2)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b'{"joints": [{"parent": 0}, {"parent": "x"}]}', "$.joints[1].parent"),
        (b"{}", "missing required field `joints`"),
        (b'{"joints": [], "jionts": []}', "unknown field `jionts`"),
        (b"[]", "Expected `object`, got `array`"),
        (b'{"joints": [', "is not valid JSON"),
        (b'{"joints": "\xff"}', "is not valid JSON"),
        pytest.param(b"[" * 200_000, "is not valid JSON", id="deep-nesting"),
    ],
)
def test_error_names_the_path_and_the_field(content, expected_message):
    with pytest.raises(InputError, match=r"^a\.json: ") as error:
        files.decode_versioned(content, Document, "a.json")
    assert expected_message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_is_read_in_any_json_encoding(tmp_path, encoding):
    (path := tmp_path / "a.json").write_text('{"joints": []}\r\n', encoding)
    assert files.read_versioned(path, Document) == Document([])


def test_file_size_limit_is_1_mib(tmp_path):
    (path := tmp_path / "a.json").write_text('{"joints": []}'.ljust(1 << 20))
    assert files.read_versioned(path, Document) == Document([])
    path.write_text('{"joints": []}'.ljust((1 << 20) + 1))
    with pytest.raises(InputError, match=r"a\.json: is larger than the limit of 1 MiB"):
        files.read_versioned(path, Document)
