"""CDE, BDE and stealth metrics from records, at the horizons that tables show."""

from collections.abc import Mapping, Sequence
from typing import Any

from badhmp.experiments.paper import HORIZONS_MS
from badhmp.report.table import Row, Table

DATASET_NAMES = {"h36m": "Human3.6M", "cmu": "CMU"}
ERROR_NOTE = (
    "CDE is the error on clean test windows: lower is a better model. BDE is the distance from the "
    "attacker's target on triggered ones: lower is a stronger backdoor. Both are mean joint distances in mm."
)
STEALTH_COLUMNS = {"max_acc": "max Acc", "max_jerk": "max Jerk", "blc": "mean BLC"}
STEALTH_UNITS = (
    "Acc is in mm per frame², Jerk in mm per frame³, and BLC (bone length change) in mm per frame."
)


def format_data_label(record: Mapping[str, Any]) -> str:
    name = DATASET_NAMES.get(record["dataset"], record["dataset"])
    notes = ["synthetic"] * record["synthetic"] + ["validation takes"] * (record["scored_on"] == "validation")
    return f"{name} ({', '.join(notes)})" if notes else str(name)


def format_model_label(model: str) -> str:
    return {"ltd": "LTD", "hri": "HRI", "simlpe": "siMLPe"}.get(model, model)


def get_horizon_indices(fps: float, frame_count: int) -> dict[int, int]:
    """The future frame index by horizon in ms: those of `HORIZONS_MS` that exist, and the last frame."""
    counts = {round(ms * fps / 1000) for ms in HORIZONS_MS} | {frame_count}
    return {round(count * 1000 / fps): count - 1 for count in sorted(counts) if 1 <= count <= frame_count}


def get_horizon_errors(errors: Mapping[str, Any], fps: float, action: str | None = None) -> list[float]:
    series = errors["average"] if action is None else errors["actions"][action]
    return [series[index] for index in get_horizon_indices(fps, len(series)).values()]


def format_error_columns(
    horizons_ms: Sequence[int], metrics: Sequence[str] = ("cde", "bde")
) -> tuple[str, ...]:
    return tuple(f"{metric.upper()} {ms} ms" for metric in metrics for ms in horizons_ms)


def build_error_table(
    title: str, models: Mapping[str, Mapping[str, Any]], fps: float, *, by_action: bool = False
) -> Table:
    """A row for each model, or for each action and model. BDE is shown if it was measured."""
    first_model = next(iter(models.values()))
    metrics = [metric for metric in ("cde", "bde") if first_model.get(metric)]
    rows = [
        Row(
            (action or "average", name),
            [[error for metric in metrics for error in get_horizon_errors(model[metric], fps, action)]],
        )
        for action in (first_model["cde"]["actions"] if by_action else [None])
        for name, model in models.items()
    ]
    horizons_ms = list(get_horizon_indices(fps, len(first_model["cde"]["average"])))
    return Table(title, ("action", "model"), format_error_columns(horizons_ms, metrics), rows)
