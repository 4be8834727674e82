"""CDE and BDE: the error at each future frame, for each action."""

from collections.abc import Callable
from typing import TypedDict

import numpy as np

from badhmp.datasets import Dataset
from badhmp.errors import DivergedError
from badhmp.motion import Positions, metrics
from badhmp.predictors import Predictor

_CHUNK_WINDOW_COUNT = 256


class ForecastErrors(TypedDict):
    """MPJPE in mm at each future frame. `average` is the mean over actions."""

    average: list[float]
    actions: dict[str, list[float]]


def measure_errors(
    predictor: Predictor, dataset: Dataset, transform: Callable[[Positions], None] | None = None
) -> ForecastErrors:
    """Errors on the test windows, after `transform` has modified them in place."""
    history, chunk_errors = dataset.layout.history, []
    for windows in dataset.test.chunks(_CHUNK_WINDOW_COUNT):
        if transform:
            transform(windows)
        chunk_errors.append(
            metrics.compute_mpjpe(predictor.forecast(windows[:, :history]), windows[:, history:])
        )
    errors = np.concatenate(chunk_errors, dtype=np.float64)
    if not np.isfinite(errors).all():
        raise DivergedError("the model forecasts NaN or infinity.")
    labels = dataset.test.actions
    errors_by_action = {
        dataset.actions[label]: errors[labels == label].mean(axis=0) for label in np.unique(labels)
    }
    return {
        "average": np.mean(list(errors_by_action.values()), axis=0).round(3).tolist(),
        "actions": {action: means.round(3).tolist() for action, means in errors_by_action.items()},
    }
