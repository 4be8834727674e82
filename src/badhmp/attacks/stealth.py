"""Table IV: smoothness and rigidity of poisoned windows and of the clean windows that they replace."""

from functools import partial
from typing import Any

import numpy as np

from badhmp.datasets import Dataset, Windows
from badhmp.datasets.windows import Indices
from badhmp.motion import Skeleton, metrics


def measure_smoothness(windows: Windows) -> dict[str, float]:
    return {
        "max_acc": float(windows.compute_means(metrics.compute_acceleration).max()),
        "max_jerk": float(windows.compute_means(metrics.compute_jerk).max()),
    }


def measure_rigidity(windows: Windows, skeleton: Skeleton) -> dict[str, float]:
    max_stretches = [metrics.compute_max_stretch(chunk, skeleton) for chunk in windows.chunks()]
    return {
        "blc": float(
            windows.compute_means(partial(metrics.compute_bone_length_change, skeleton=skeleton)).mean()
        ),
        "worst_stretch_median": float(np.median(np.concatenate(max_stretches))),
    }


def measure_stealth(clean: Dataset, poisoned: Dataset, indices: Indices) -> dict[str, Any]:
    """The keys `clean` and `poisoned` cover the windows at `indices`, and are None if it is empty.

    `training_set` covers every clean training window.
    """

    def measure_windows(dataset: Dataset) -> dict[str, float] | None:
        if not len(indices):
            return None
        windows = dataset.train.select(indices)
        return measure_smoothness(windows) | measure_rigidity(windows, clean.layout.skeleton)

    return {
        "pairs": len(indices),
        "clean": measure_windows(clean),
        "poisoned": measure_windows(poisoned),
        "training_set": measure_smoothness(clean.train),
    }
