"""The tables of `benchmarks.model_study` and `benchmarks.sensor`."""

import json
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path

from badhmp.datasets.trusted import DEFAULT_TRUSTED_SECONDS
from badhmp.experiments.record_selection import read_current_records
from badhmp.experiments.records import AuditRecord, GuardRecord, ModelDefenceRecord, RepairRecord
from badhmp.experiments.scoring import is_backdoor_working
from badhmp.report.benchmark import (
    EMPTY_CELL,
    MODEL_COUNT_COLUMN,
    build_defence_table,
    build_relearning_table,
)
from badhmp.report.scores import DATASET_NAMES
from badhmp.report.table import format_markdown_rows
from benchmarks.model_study_plan import STUDY, get_family

DIRECTORY = Path(__file__).parents[1] / "results" / "model-study"
_DEFAULT_DEFENCES = ("trigger-search", "unlearning", "limb-swap")
_MODEL_NAMES = {
    "ltd": "LTD",
    "hri": "HRI",
    "simlpe": "siMLPe",
    "build_gru": "GRU",
    "build_transformer": "Transformer",
}
_COLUMNS: dict[type[ModelDefenceRecord], tuple[str, ...]] = {
    AuditRecord: ("working backdoors found", "false alarms"),
    RepairRecord: ("median recovery", "attack success rate", "CDE ÷ unrepaired"),
    GuardRecord: ("firing frames caught", "false episodes an hour", "AUROC", "CDE ÷ unguarded"),
}
_RECORD_TYPES = dict(zip(("audit", "repair", "guard"), _COLUMNS, strict=True))
_LABELS: dict[str, Callable[[ModelDefenceRecord], str]] = {
    "all": lambda record: "victims" if record.attack else "benign",
    "data": lambda record: f"{DATASET_NAMES.get(record.dataset, 'moving root')}, {_LABELS['all'](record)}",
    "model": lambda record: f"{_MODEL_NAMES[record.model]}, {record.preset}",
    "family": lambda record: get_family(record.attack) if record.attack else "none",
    "defence": lambda record: record.defence,
    "trusted": lambda record: f"{(record.trusted_seconds or 0) / 60:2.0f} min",
}


@cache
def _read_records() -> list[ModelDefenceRecord]:
    return [record for record in read_current_records(DIRECTORY) if isinstance(record, ModelDefenceRecord)]


def _select_records(
    record_type: type[ModelDefenceRecord], groupings: Sequence[str]
) -> list[ModelDefenceRecord]:
    """The default defence with the default trusted motion or, for a comparison, the models in every row."""
    records = [
        record
        for record in _read_records()
        if isinstance(record, record_type)
        and ("defence" in groupings or record.defence in _DEFAULT_DEFENCES)
        and ("trusted" in groupings or record.trusted_seconds == DEFAULT_TRUSTED_SECONDS)
    ]
    for grouping in {"defence", "trusted"}.intersection(groupings):
        keys_by_label = defaultdict(set)
        for record in records:
            keys_by_label[_LABELS[grouping](record)].add(record.victim_key)
        records = [
            record for record in records if all(record.victim_key in keys for keys in keys_by_label.values())
        ]
    return records


def _group_by_label[Item](
    items: Iterable[Item], get_label: Callable[[Item], str]
) -> list[tuple[str, list[Item]]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_label(item)].append(item)
    return sorted(groups.items())


def format_study(stage: str, *groupings: str) -> str:
    """One block of rows for each of `groupings`."""
    record_type, rows = _RECORD_TYPES[stage], []
    for grouping in groupings:
        for label, records in _group_by_label(_select_records(record_type, groupings), _LABELS[grouping]):
            (cells,) = build_defence_table(record_type, records).rows
            if label != "none":
                figures = {column: cells[column] for column in _COLUMNS[record_type]}
                rows.append({"": label.strip(), MODEL_COUNT_COLUMN: str(len(records))} | figures)
    return format_markdown_rows(rows)


def format_relearning() -> str:
    return format_markdown_rows(build_relearning_table(_select_records(RepairRecord, ())).rows)


def format_study_size() -> str:
    records = _select_records(RepairRecord, ())
    victim_count = sum(bool(record.attack) for record in records)
    best_count = sum(record.preset == "best" for record in records)
    return (
        f"The records cover {len(list(DIRECTORY.glob('attacks/*.json')))} of the plan's "
        f"{sum(len(twins.victims) for twins in STUDY)} victims. {victim_count} working backdoors and "
        f"{len(records) - victim_count} benign models were defended, of which {best_count} are `best`."
    )


def format_attack_success() -> str:
    records = [json.loads(path.read_text()) for path in sorted(DIRECTORY.glob("attacks/*.json"))]
    rows = []
    for prefix, index in (("trigger", 0), ("target", 1)):

        def get_label(record: dict[str, str], prefix: str = prefix, index: int = index) -> str:
            parts = record["attack"].split("+")
            if len(parts) == 1:
                return "" if index else f"named: {parts[0]}"
            return f"{prefix}: {parts[index]}{' in takes' * (not index and 'takes' in parts)}"

        for label, group in _group_by_label(records, get_label):
            counts = [(record["victim"]["fired"], record["victim"]["eligible"]) for record in group]
            rates = [fired / max(1, eligible) for fired, eligible in counts]
            cde_ratio = statistics.fmean(
                record["victim"]["cde"] / record["benign"]["cde"] for record in group
            )
            row = {
                "attack": label,
                "working backdoors": f"{sum(is_backdoor_working(*pair) for pair in counts)} of {len(counts)}",
                "median success rate": f"{statistics.median(rates):.0%} (worst {min(rates):.0%})",
                "CDE ÷ benign": f"{cde_ratio:.0%}",
            }
            rows += [row] if label else []
    return format_markdown_rows(rows)


def format_sensor() -> str:
    return format_markdown_rows(
        [
            {
                "sensor": name.replace("_", " "),
                "frames with a forecast": f"{row['forecast_fraction']:.2%}",
                "clean frames flagged": f"{row['false_frames']:,} of {row['frames']:,}",
                "error (mm)": f"{row['error_mm']:.0f}",
                "triggered histories caught": f"{row['caught_fraction']:.1%}"
                if "caught" in row
                else EMPTY_CELL,
            }
            for name, row in json.loads((DIRECTORY / "sensor.json").read_text()).items()
        ]
    )


FORMATTERS: tuple[Callable[..., str], ...] = (
    format_study,
    format_relearning,
    format_study_size,
    format_attack_success,
    format_sensor,
)
