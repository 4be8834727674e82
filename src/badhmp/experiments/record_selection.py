"""Which defence records are current, and which are superseded by a later version or edit."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import UNSET

from badhmp.experiments.defence_spec import flatten_parameters
from badhmp.experiments.records import DefenceRecord, ModelDefenceRecord, ScanRecord, read_defence_records

Variant = tuple[str, frozenset[tuple[str, str]]]
"""The name of a defence and its parameters, other than the versions of nested defences."""


def split_identity(name: str, version: int, parameters: Mapping[str, Any]) -> tuple[Variant, tuple[int, ...]]:
    """The variant, and the version of the defence followed by those of its nested defences."""
    leaves = flatten_parameters(parameters)
    nested_paths = [path.removesuffix("class") for path in sorted(leaves) if path.endswith(".class")]
    # A dictionary parameter can have the key `class` too.
    nested_paths = [path for path in nested_paths if leaves.get(f"{path}version", "").isdecimal()]
    nested_versions = [int(leaves.pop(f"{path}version")) for path in nested_paths]
    return (name, frozenset(leaves.items())), (version, *nested_versions)


def split_record_identity(record: DefenceRecord) -> tuple[Variant, tuple[int, ...]]:
    return split_identity(record.defence, record.defence_version or 0, record.defence_parameters or {})


def find_highest_versions(records: Sequence[DefenceRecord]) -> dict[Variant, tuple[int, ...]]:
    return dict(sorted(map(split_record_identity, records), key=lambda identity: identity[1]))


def _select_highest_versions(records: Sequence[DefenceRecord]) -> list[DefenceRecord]:
    """A record without a version has no parameters either, so any versioned one supersedes it."""
    highest_versions = find_highest_versions(records).items()
    versioned_names = {record.defence for record in records if record.defence_version}
    return [
        record
        for record in records
        if split_record_identity(record) in highest_versions
        and (record.defence_version is not UNSET or record.defence not in versioned_names)
    ]


def _get_trusted_seconds(record: DefenceRecord) -> float | None:
    return (record.trusted_seconds or None) if isinstance(record, ModelDefenceRecord) else None


def _select_latest_protocol(records: Sequence[DefenceRecord]) -> Sequence[DefenceRecord]:
    """Results with held-out trusted motion supersede those with a sample of the training windows."""
    if not any(map(_get_trusted_seconds, records)):
        return records
    return [record for record in records if isinstance(record, ScanRecord) or _get_trusted_seconds(record)]


def _get_code_hashes(record: DefenceRecord) -> dict[object, object]:
    """The hash of each component of `record`, which is `UNSET` for a built-in one."""
    hashes: dict[object, object] = {
        split_record_identity(record)[0]: record.defence_hash,
        ("attack", record.attack): record.attack_hash,
    }
    if isinstance(record, ModelDefenceRecord):
        hashes["model", record.model] = record.predictor_hash
    return hashes


def select_current_records(records: Sequence[DefenceRecord]) -> list[DefenceRecord]:
    """The latest record of each variant, victim and trusted duration, with the latest version and code.

    A superseded record is omitted even if its own seed was not rerun, so no table row mixes two versions.
    """
    records = _select_latest_protocol(records)
    chronological = sorted(_select_highest_versions(records), key=lambda record: record.sequence_number or 0)
    latest_hashes = {
        key: value for record in chronological for key, value in _get_code_hashes(record).items()
    }
    latest_records = {
        (split_record_identity(record)[0], record.victim_key, _get_trusted_seconds(record)): record
        for record in chronological
        if _get_code_hashes(record).items() <= latest_hashes.items()
    }
    return list(latest_records.values())


def read_current_records(benchmark_directory: Path) -> list[DefenceRecord]:
    return select_current_records(read_defence_records(benchmark_directory / "records"))
