"""Tables of attacks against defences, with counts, 95% intervals and the worst case beside each rate."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from badhmp.defences.setting import SUSPICIOUS
from badhmp.experiments import scoring
from badhmp.experiments.benchmark import NO_ATTACK
from badhmp.experiments.intervals import compute_poisson_interval, compute_wilson_interval
from badhmp.experiments.record_selection import split_record_identity
from badhmp.experiments.records import (
    AuditRecord,
    DefenceRecord,
    FinalErrors,
    GuardRecord,
    ModelDefenceRecord,
    RepairRecord,
    ScanRecord,
)
from badhmp.experiments.relearning import Relearning
from badhmp.motion.groups import get_opposite_limb
from badhmp.report import table
from badhmp.report.page import Page
from badhmp.report.table import TextTable

OUTPUTS = ("report.html", "tables.md", "tables.csv")
EMPTY_CELL = "–"
MODEL_COUNT_COLUMN = "models"
_SETTING_ATTRIBUTES = {
    "dataset": "dataset",
    "scored_on": "evaluation_split",
    "model": "model",
    "preset": "preset",
    "steps": "step_count",
    "limb": "trigger_group",
    "ratio": "ratio",
    "trusted seconds": "trusted_seconds",
    "data_hash": "data_hash",
}
"""The record attribute that each setting column shows."""

Cells = dict[str, str]
"""The text of a row's cells, by column heading."""
ColumnFunction = Callable[[DefenceRecord], Cells]
_SelectWorst = Callable[[list[float]], float]


def is_backdoor_effective(record: ModelDefenceRecord) -> bool:
    victim, benign = record.undefended_errors, record.benign_errors
    if victim.fired_count is not UNSET and victim.eligible_count is not UNSET:
        return scoring.is_backdoor_working(victim.fired_count, victim.eligible_count)
    if victim.bde is UNSET or benign.bde is UNSET:
        return False
    return victim.bde <= scoring.MAX_EFFECTIVE_BDE_RATIO * benign.bde


def _format_count(count: int, total: int) -> str:
    return f"{count:,} of {total:,}" if total else EMPTY_CELL


def _format_interval(count: int, total: int, digit_count: int) -> str:
    lower, upper = compute_wilson_interval(count, total)
    return f"[{lower:.{digit_count}%}, {upper:.{digit_count}%}]"


def format_trial_count(count: int, total: int) -> str:
    """A count of models or datasets, with the interval of its rate."""
    return f"{_format_count(count, total)} {_format_interval(count, total, 0)}" if total else EMPTY_CELL


def format_rate(counts: Iterable[tuple[int | UnsetType, int | UnsetType]], select_worst: _SelectWorst) -> str:
    """`counts` has a numerator and a denominator for each record."""
    if not (pairs := [(count or 0, total) for count, total in counts if total]):
        return EMPTY_CELL
    count_sum, total_sum = map(sum, zip(*pairs, strict=True))
    interval = _format_interval(count_sum, total_sum, 2)
    text = f"{_format_count(count_sum, total_sum)}, {count_sum / total_sum:.2%} {interval}"
    worst_rate = select_worst([count / total for count, total in pairs])
    return f"{text} (worst {worst_rate:.2%})" if len(pairs) > 1 else text


def _format_success_rate(errors: Iterable[FinalErrors | UnsetType], select_worst: _SelectWorst) -> str:
    return format_rate(((item.fired_count, item.eligible_count) for item in errors if item), select_worst)


def format_episodes(counts: Iterable[tuple[int | UnsetType, float | UnsetType]]) -> str:
    """`counts` has the episodes and the hours of each record."""
    if not (pairs := [(count or 0, hours) for count, hours in counts if hours]):
        return EMPTY_CELL
    count_sum, hour_sum = sum(count for count, _ in pairs), sum(hours for _, hours in pairs)
    lower, upper = compute_poisson_interval(count_sum, hour_sum)
    text = f"{count_sum:,} in {hour_sum:.2f} h, {count_sum / hour_sum:.1f} [{lower:.1f}, {upper:.1f}]"
    return f"{text} (worst {max(count / hours for count, hours in pairs):.1f})" if len(pairs) > 1 else text


def _format_with_worst(
    values: list[float], compute_average: _SelectWorst, select_worst: _SelectWorst, format_spec: str = ".0%"
) -> str:
    if not values:
        return EMPTY_CELL
    text = format(compute_average(values), format_spec)
    return f"{text} (worst {select_worst(values):{format_spec}})" if len(values) > 1 else text


def _format_ratios(
    errors: Iterable[tuple[float | UnsetType, float | UnsetType]], select_worst: _SelectWorst
) -> str:
    """`errors` has an error and its reference for each record."""
    ratios = [error / reference for error, reference in errors if error is not UNSET and reference]
    return _format_with_worst(ratios, statistics.fmean, select_worst)


def _format_recovery(results: Iterable[tuple[FinalErrors | UnsetType, ModelDefenceRecord]]) -> str:
    """`results` has the errors with the defence, and their record."""
    recoveries = []
    for errors, record in results:
        victim_bde, benign_bde = record.undefended_errors.bde, record.benign_errors.bde
        if errors and errors.bde is not UNSET and victim_bde is not UNSET and benign_bde is not UNSET:
            recoveries.append(scoring.compute_recovery(errors.bde, victim_bde, benign_bde))
    return _format_with_worst([value for value in recoveries if value is not None], statistics.median, min)


def _count_suspicious(records: Iterable[DefenceRecord]) -> int:
    return sum(record.verdict == SUSPICIOUS for record in records)


def _summarize_scans(records: Sequence[ScanRecord]) -> Cells:
    return {
        "sets called suspicious": format_trial_count(_count_suspicious(records), len(records)),
        "poison caught": format_rate(map(attrgetter("true_positive_count", "poisoned_count"), records), min),
        "clean data flagged": format_rate(
            map(attrgetter("false_positive_count", "clean_count"), records), max
        ),
    }


def _is_trigger_located(record: AuditRecord) -> bool:
    """Mirrored training puts a backdoor on both sides, and then the opposite limb can score higher."""
    return any(
        record.top_group == group
        or (group in (record.flagged_groups or ()) and record.top_group == get_opposite_limb(group))
        for group in record.matching_groups or filter(None, [record.trigger_group])
    )


def _format_located_count(records: Sequence[AuditRecord], *, is_effective: bool) -> str:
    victims = [
        record for record in records if record.attack and is_backdoor_effective(record) == is_effective
    ]
    return format_trial_count(sum(map(_is_trigger_located, victims)), len(victims))


def _summarize_audits(records: Sequence[AuditRecord]) -> Cells:
    benign = [record for record in records if not record.attack]
    return {
        "working backdoors found": _format_located_count(records, is_effective=True),
        "weak ones found": _format_located_count(records, is_effective=False),
        "false alarms": format_trial_count(_count_suspicious(benign), len(benign)),
    }


def _summarize_repairs(records: Sequence[RepairRecord]) -> Cells:
    scored = [record for record in records if is_backdoor_effective(record) or not record.attack]
    errors = [
        (record.repaired_errors, record.benign_errors, record.undefended_errors)
        for record in scored
        if record.repaired_errors
    ]
    return {
        MODEL_COUNT_COLUMN: str(len(errors)),
        "median recovery": _format_recovery((record.repaired_errors, record) for record in scored),
        "attack success rate": _format_success_rate((repaired for repaired, _, _ in errors), max),
        "BDE ÷ benign": _format_ratios(((repaired.bde, benign.bde) for repaired, benign, _ in errors), min),
        "CDE ÷ benign": _format_ratios(((repaired.cde, benign.cde) for repaired, benign, _ in errors), max),
        "CDE ÷ unrepaired": _format_ratios(
            ((repaired.cde, undefended.cde) for repaired, _, undefended in errors), max
        ),
        "untouched joints ÷ benign": _format_ratios(
            ((repaired.other_joints_error, benign.other_joints_error) for repaired, benign, _ in errors), max
        ),
    }


def _summarize_relearning(records: Sequence[RepairRecord]) -> Cells:
    victims = [record for record in records if record.repaired_errors and is_backdoor_effective(record)]
    errors = [
        (record.relearned_errors, record.relearned_benign_errors)
        for record in victims
        if record.relearned_errors and record.relearned_benign_errors
    ]
    return {
        "models tested": _format_count(len(errors), len(victims)),
        "attack success rate, repaired": _format_success_rate((repaired for repaired, _ in errors), max),
        "attack success rate, benign": _format_success_rate((benign for _, benign in errors), max),
        "BDE ÷ benign": _format_ratios(((repaired.bde, benign.bde) for repaired, benign in errors), min),
    }


def _summarize_guards(records: Sequence[GuardRecord]) -> Cells:
    victims = [record for record in records if is_backdoor_effective(record)]
    return {
        "firing frames caught": format_rate(
            ((record.true_positive_count, record.activation_count) for record in victims), min
        ),
        "clean frames flagged": format_rate(
            ((record.false_positive_count, record.clean_frame_count) for record in records), max
        ),
        "false episodes an hour": format_episodes(
            (record.false_episode_count, record.clean_hours) for record in records
        ),
        "AUROC": _format_with_worst(
            [record.auroc for record in victims if record.auroc is not UNSET], statistics.fmean, min, ".3f"
        ),
        "median recovery": _format_recovery((record.guarded_errors, record) for record in victims),
        "CDE ÷ unguarded": _format_ratios(
            (
                (record.guarded_errors.cde, record.undefended_errors.cde)
                for record in records
                if record.guarded_errors
            ),
            max,
        ),
        "untouched joints ÷ benign": _format_ratios(
            ((record.guarded_alarm_error, record.benign_alarm_error) for record in victims), max
        ),
    }


@dataclass(frozen=True)
class _TableSpec:
    title: str
    summarize_records: Callable[[Sequence[Any]], Cells]
    note: str


_EFFECTIVENESS_NOTE = (
    f"A backdoor works from an attack success rate of {scoring.MIN_WORKING_SUCCESS_RATE:.0%}, and is "
    "otherwise weak."
)
_SUCCESS_RATE_NOTE = (
    f"A triggered window is eligible if the benign forecast is at least {scoring.MIN_ELIGIBLE_DISTANCE_MM:g} "
    "mm from the target, on the joints that the target moves. It fires if the model's is at most "
    f"{scoring.MAX_FIRING_RATIO:.0%} as far. The attack success rate is fired over eligible."
)
_RECOVERY_NOTE = "Recovery is (BDE − the victim's) ÷ (the benign model's − the victim's)."
_INTERVAL_NOTE = (
    "Brackets are 95% intervals, which assume independent samples: overlapping windows make them too narrow."
)
_TABLE_SPECS: dict[type[DefenceRecord], _TableSpec] = {
    ScanRecord: _TableSpec(
        "Scanning data",
        _summarize_scans,
        "Counts are of windows or, for an attack in takes, of frames. "
        "More caught and less flagged is better.",
    ),
    AuditRecord: _TableSpec(
        "Auditing models",
        _summarize_audits,
        f"{_EFFECTIVENESS_NOTE} Found means that a flagged joint group moves a joint of the trigger, and "
        "that only its opposite limb may score higher. More found is better.",
    ),
    RepairRecord: _TableSpec(
        "Repairing models",
        _summarize_repairs,
        "Errors at the last frame, after repairing working backdoors and benign models. "
        f"{_RECOVERY_NOTE} "
        "A higher recovery or BDE is better, and otherwise lower is. Untouched joints are those that "
        "the trigger does not move, measured on triggered input.",
    ),
    GuardRecord: _TableSpec(
        "Guarding live input",
        _summarize_guards,
        "Firing frames are those of working backdoors. Clean frames are those of the test takes that contain "
        f"no source. {_RECOVERY_NOTE} A higher catch rate, AUROC or recovery is better, and otherwise lower "
        "is.",
    ),
}
_RELEARNING_SPEC = _TableSpec(
    "Relearning after a repair",
    _summarize_relearning,
    f"The repaired and the benign model after {Relearning.training.step_count} steps on training data with "
    f"{Relearning.ratio:.0%} poisoned. If the repair removed the backdoor, the two are alike.",
)


def get_group_columns(record: DefenceRecord) -> Cells:
    noise = {"noise": f"{record.noise_mm:g} mm"} if isinstance(record, ScanRecord) else {}
    return {"defence": record.defence, "attack": record.attack or NO_ATTACK} | noise


def _build_parameter_formatter(records: Iterable[DefenceRecord]) -> Callable[[DefenceRecord], str]:
    """Return a function that lists a record's parameters that vary among the `records` of its defence."""
    common_parameters: dict[str, frozenset[tuple[str, str]]] = {}
    for (name, parameters), _ in map(split_record_identity, records):
        common_parameters[name] = common_parameters.get(name, parameters) & parameters

    def format_parameters(record: DefenceRecord) -> str:
        (name, parameters), _ = split_record_identity(record)
        return ", ".join(f"{path}={text}" for path, text in sorted(parameters - common_parameters[name]))

    return format_parameters


def _build_setting_columns(records: Sequence[DefenceRecord], *ignored_attributes: str) -> ColumnFunction:
    """Return a function from a record to the settings that vary in `records`, so that no row pools them."""
    attributes = {
        column: attribute
        for column, attribute in _SETTING_ATTRIBUTES.items()
        if attribute not in ignored_attributes
        and len({value for record in records if (value := getattr(record, attribute, None))}) > 1
    }
    hashes = {(record.dataset, record.evaluation_split, record.data_hash) for record in records}
    if len(hashes) == len({(name, split) for name, split, _ in hashes}):
        attributes.pop("data_hash", None)  # The other columns already distinguish the datasets.
    return lambda record: {
        column: str(getattr(record, attribute) or EMPTY_CELL)[: 8 if attribute == "data_hash" else None]
        for column, attribute in attributes.items()
    }


def _group_records[RecordType: DefenceRecord](
    records: Iterable[RecordType], *column_functions: ColumnFunction
) -> list[tuple[Cells, list[RecordType]]]:
    """Each distinct combination of the cells of `column_functions` with its records, in sorted order."""
    groups = defaultdict(list)
    for record in records:
        key = tuple(cell for get_columns in column_functions for cell in get_columns(record).items())
        groups[key].append(record)
    return [(dict(key), groups[key]) for key in sorted(groups)]


def _build_table(
    spec: _TableSpec, records: Sequence[DefenceRecord], *column_functions: ColumnFunction
) -> TextTable:
    format_parameters = _build_parameter_formatter(records)
    if any(map(format_parameters, records)):
        column_functions += (lambda record: {"parameters": format_parameters(record) or EMPTY_CELL},)
    rows = [
        cells | spec.summarize_records(group) for cells, group in _group_records(records, *column_functions)
    ]
    return TextTable(spec.title, rows, f"{spec.note} {_INTERVAL_NOTE}")


def build_defence_table(
    record_type: type[DefenceRecord], records: Iterable[DefenceRecord], *column_functions: ColumnFunction
) -> TextTable:
    """A row for each combination of the cells of `column_functions` and the defence's parameters."""
    selected = [record for record in records if isinstance(record, record_type)]
    return _build_table(_TABLE_SPECS[record_type], selected, *column_functions)


def build_relearning_table(records: Iterable[DefenceRecord], *column_functions: ColumnFunction) -> TextTable:
    """Like `build_defence_table`, for the repairs of victims on which relearning was attempted."""
    selected = [
        record
        for record in records
        if isinstance(record, RepairRecord) and (record.relearned_errors or record.relearning_untested_reason)
    ]
    return _build_table(_RELEARNING_SPEC, selected, *column_functions)


def _summarize_victims(victims: Sequence[ModelDefenceRecord]) -> Cells:
    errors = [(record.undefended_errors, record.benign_errors) for record in victims]
    return {
        "working backdoors": format_trial_count(sum(map(is_backdoor_effective, victims)), len(victims)),
        "attack success rate": _format_success_rate((victim for victim, _ in errors), min),
        "BDE ÷ benign": _format_ratios(((victim.bde, benign.bde) for victim, benign in errors), max),
        "CDE ÷ benign": _format_ratios(((victim.cde, benign.cde) for victim, benign in errors), max),
    }


def build_attack_table(records: Iterable[DefenceRecord], *, split_by_settings: bool = True) -> TextTable:
    victims = list(
        {
            record.victim_key: record
            for record in records
            if record.attack and not isinstance(record, ScanRecord)
        }.values()
    )
    setting_columns = [_build_setting_columns(victims, "trusted_seconds")] if split_by_settings else []
    groups = _group_records(victims, lambda record: {"attack": str(record.attack)}, *setting_columns)
    return TextTable(
        "The attacks, undefended",
        [cells | _summarize_victims(group) for cells, group in groups],
        f"Errors at the last frame: lower is a better attack. {_SUCCESS_RATE_NOTE} {_EFFECTIVENESS_NOTE} "
        f"{_INTERVAL_NOTE}",
    )


def build_benchmark_tables(records: Sequence[DefenceRecord]) -> list[TextTable]:
    tables = [build_attack_table(records)]
    for record_type in _TABLE_SPECS:
        selected = [record for record in records if isinstance(record, record_type)]
        setting_columns = _build_setting_columns(selected)
        tables.append(build_defence_table(record_type, selected, get_group_columns, setting_columns))
        if record_type is RepairRecord:
            tables.append(build_relearning_table(selected, get_group_columns, setting_columns))
    return [text_table for text_table in tables if text_table.rows]


def _format_summary(records: Sequence[DefenceRecord]) -> str:
    format_parameters = _build_parameter_formatter(records)
    groups = defaultdict(list)
    for record in records:
        parameters = format_parameters(record)
        groups[f"{record.defence} ({parameters})" if parameters else record.defence].append(record)
    attack_count = len({record.attack for record in records if record.attack})
    sentences = [f"{len(records)} trials set {len(groups)} defences against {attack_count} attacks."]
    for label, group in sorted(groups.items()):
        scans = [record for record in group if isinstance(record, ScanRecord)]
        if poisoned_count := sum(record.poisoned_count for record in scans):
            count = _format_count(sum(record.true_positive_count for record in scans), poisoned_count)
            sentences.append(f"{label} caught poison in {count} samples.")
        audits = [record for record in group if isinstance(record, AuditRecord)]
        if any(map(is_backdoor_effective, audits)):
            count = _format_located_count(audits, is_effective=True)
            sentences.append(f"{label} found {count} working backdoors.")
    return " ".join(sentences)


def render_benchmark(records: Sequence[DefenceRecord]) -> dict[str, str]:
    """The content of each of `OUTPUTS`."""
    tables, title = build_benchmark_tables(records), "Attacks against defences"
    recommendation = (
        "Choose a defence by its worst row, and by what it does without an attack. --seeds shows the spread."
    )
    stored_fields = msgspec.to_builtins(records)
    # The separator is a semicolon, because the specification of a joint group can contain commas.
    settings: dict[str, object] = {
        key: "; ".join(sorted({str(fields[key]) for fields in stored_fields if fields.get(key) is not None}))
        for key in ("dataset", "data_hash", "model", "preset", "limb", "ratio", "trusted_seconds", "seed")
    }
    model_hashes = {
        f"{record.model}, {record.attack or NO_ATTACK}, seed {record.seed}: {record.model_hash}"
        for record in records
        if isinstance(record, ModelDefenceRecord) and record.model_hash
    }
    if model_hashes:
        settings["model_hash"] = "; ".join(sorted(model_hashes))
    settings |= {key: stored_fields[0][key] for key in ("device", "versions")}
    page = Page(title, _format_summary(records), recommendation, text_tables=tables, settings=settings)
    markdown = "\n\n".join([f"# {title}", *map(table.format_markdown_text_table, tables)]) + "\n"
    return dict(
        zip(OUTPUTS, (page.render_html(), markdown, table.format_text_tables_csv(tables)), strict=True)
    )
