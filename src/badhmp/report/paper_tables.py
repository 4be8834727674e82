"""Tables I to VI, with each measured row above the published one."""

from collections.abc import Iterator, Mapping, Sequence

from badhmp.experiments import paper
from badhmp.experiments.paper import PaperModelKey
from badhmp.report.record_index import RecordIndex, format_setting_name
from badhmp.report.scores import DATASET_NAMES, STEALTH_COLUMNS, STEALTH_UNITS, format_error_columns
from badhmp.report.table import Row, Table

_COLUMNS = format_error_columns(paper.HORIZONS_MS)
_ROLES = ("benign", "victim")


def _build_comparison_rows(
    index: RecordIndex,
    labels: tuple[str, ...],
    measured: Sequence[Sequence[float]],
    published: Sequence[float],
) -> Iterator[Row]:
    yield Row((*labels, f"ours ({index.label})"), measured)
    yield Row((*labels, "BadHMP paper"), [published], is_quoted=True)


def _build_average_table(
    index: RecordIndex,
    title: str,
    label_names: tuple[str, str],
    model_keys: Mapping[tuple[str, str], PaperModelKey],
) -> Table:
    rows = [
        row
        for labels, key in model_keys.items()
        for row in _build_comparison_rows(
            index, labels, index.get_errors(key), paper.ERRORS[key]["cde"] + paper.ERRORS[key]["bde"]
        )
    ]
    return Table(title, (*label_names, "source"), _COLUMNS, rows)


def _build_action_table(index: RecordIndex) -> Table:
    rows = [
        row
        for action, published in paper.ACTION_ERRORS.items()
        for role, key, cde, bde in zip(
            _ROLES, paper.TABLES["I"], published[::2], published[1::2], strict=True
        )
        for row in _build_comparison_rows(index, (action, role), index.get_errors(key, action), cde + bde)
    ]
    return Table("Table I: LTD on Human3.6M by action (mm)", ("action", "model", "source"), _COLUMNS, rows)


def _build_predictor_table(index: RecordIndex, number: str, dataset: str) -> Table:
    model_keys = {(key.model.upper(), _ROLES[key.ratio > 0]): key for key in paper.TABLES[number]}
    return _build_average_table(
        index, f"Table {number}: {DATASET_NAMES[dataset]} (mm)", ("predictor", "model"), model_keys
    )


def _build_stealth_table(index: RecordIndex) -> Table:
    rows = [
        row
        for key in paper.TABLES["IV"]
        for window_type, published in paper.STEALTH[key.dataset].items()
        for row in _build_comparison_rows(
            index,
            (DATASET_NAMES[key.dataset], window_type),
            index.get_stealth_metrics(key, list(STEALTH_COLUMNS), is_poisoned=window_type == "poisoned"),
            [published[name] for name in STEALTH_COLUMNS],
        )
    ]
    note = (
        f"The poisoned 10% of the training windows, and the clean ones that they replace. {STEALTH_UNITS} "
        "Ours is Equation 6 as printed, which is zero on a rigid body, so the paper's BLC is something else."
    )
    return Table(
        "Table IV: Stealth", ("data", "windows", "source"), tuple(STEALTH_COLUMNS.values()), rows, note, 2
    )


def build_paper_tables(index: RecordIndex) -> dict[str, Table]:
    ratios = {(format_setting_name(key), f"{key.ratio:.0%}"): key for key in paper.TABLES["V"]}
    stages = {
        (format_setting_name(key), "after" if key.defence else "before"): key for key in paper.TABLES["VI"]
    }
    return {
        "I": _build_action_table(index),
        "II": _build_predictor_table(index, "II", "h36m"),
        "III": _build_predictor_table(index, "III", "cmu"),
        "IV": _build_stealth_table(index),
        "V": _build_average_table(index, "Table V: Injection ratio (mm)", ("setting", "ratio"), ratios),
        "VI": _build_average_table(
            index, "Table VI: The fine-tuning defence (mm)", ("setting", "fine-tuning"), stages
        ),
    }
