"""The clean errors before and after a repair, and whether the new model is much worse."""

from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from badhmp.api.defence_inputs import DefenceInputs
from badhmp.datasets import Dataset, Windows
from badhmp.predictors import Predictor, ZeroVelocity
from badhmp.predictors.retarget import retarget_predictor
from badhmp.training.evaluation import measure_errors

MAX_ERROR_RATIO = 1.15
"""Of the new model's mean error to the original's."""
_MAX_SCORED_WINDOW_COUNT = 4096
"""Applies to data that has no test split."""
_MAX_TRUSTED_WINDOW_COUNT = 1024


def _subsample_windows(windows: Windows, max_count: int) -> Windows:
    return windows.select(np.arange(0, len(windows), 1 + len(windows) // max_count))


def measure_clean_errors(inputs: DefenceInputs, original: Predictor, repaired: Predictor) -> dict[str, Any]:
    """The keys of the result that give the errors in the data's layout, and what they were measured on."""
    dataset, fields = inputs.dataset, dict[str, Any]()
    if not dataset.has_split:
        dataset = replace(dataset, test=_subsample_windows(dataset.test, _MAX_SCORED_WINDOW_COUNT))
        fields["scored_on"] = "trusted"
    predictors = {"before": original, "after": repaired}
    fields["cde"] = {
        key: measure_errors(retarget_predictor(predictor, dataset.layout, inputs.name, dataset.name), dataset)
        for key, predictor in predictors.items()
    }
    return fields | {
        "zero_velocity": {"cde": measure_errors(ZeroVelocity(dataset.layout), dataset)},
        "windows": len(dataset.test),
        "joint_names": list(dataset.layout.skeleton.joint_names),
    }


def measure_trusted_errors(original: Predictor, repaired: Predictor, windows: Windows) -> dict[str, Any]:
    """Mean errors over all future frames of `windows`, which have the layout of both predictors."""
    windows = _subsample_windows(replace(windows, actions=0 * windows.actions), _MAX_TRUSTED_WINDOW_COUNT)
    dataset = Dataset("trusted", repaired.layout, ("all",), windows, windows)
    predictors = {"before": original, "after": repaired, "zero_velocity": ZeroVelocity(repaired.layout)}
    return {
        key: round(fmean(measure_errors(predictor, dataset)["average"]), 3)
        for key, predictor in predictors.items()
    } | {"windows": len(windows)}


def _describe_degradation(before: float, after: float, baseline: float, windows_label: str) -> str | None:
    change = f"the mean error on the {windows_label} windows rose from {before:.1f} to {after:.1f} mm"
    if before < baseline <= after:
        return f"{change}, which is no better than repeating the last frame ({baseline:.1f} mm)"
    if after > MAX_ERROR_RATIO * before:
        return f"{change}, which is more than {MAX_ERROR_RATIO - 1:.0%}"
    return None


def find_degradation(result: Mapping[str, Any]) -> str | None:
    """The reason that the new model is much worse on the trusted or on the scored windows, or else None."""
    errors = result["trusted_error"]
    label = "held-out trusted" if errors["held_out"] else "trusted"
    curves = (result["cde"]["before"], result["cde"]["after"], result["zero_velocity"]["cde"])
    before, after, baseline = (fmean(curve["average"]) for curve in curves)
    return _describe_degradation(
        errors["before"], errors["after"], errors["zero_velocity"], label
    ) or _describe_degradation(before, after, baseline, result["scored_on"])
