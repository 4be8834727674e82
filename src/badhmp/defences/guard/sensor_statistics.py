"""The statistics of trusted motion from which a guard imputes joints and removes noise."""

from collections.abc import Mapping

import numpy as np

from badhmp.datasets import Windows
from badhmp.defences.guard.imputation import fit_imputation, get_imputation_shapes
from badhmp.defences.guard.smoothing import fit_smoothing, get_smoothing_shapes
from badhmp.motion import Layout, Positions, Skeleton
from badhmp.motion.bones import compute_bone_lengths

SensorStatistics = Mapping[str, Positions]

_MAX_SAMPLED_POSITIONS = 2_000_000
"""Windows times frames times joints."""


def compute_median_bone_lengths(frames: Positions, skeleton: Skeleton) -> Positions:
    """A bone that no frame has both ends of is NaN."""
    lengths = np.ma.masked_invalid(compute_bone_lengths(frames[:: 1 + len(frames) // 1000], skeleton))
    medians: Positions = np.ma.median(lengths, axis=0).filled(np.nan).astype(np.float32)
    return medians


def fit_sensor_statistics(trusted: Windows, layout: Layout) -> SensorStatistics:
    position_count = len(trusted) * trusted.length * len(layout.skeleton)
    windows = trusted[:: 1 + position_count // _MAX_SAMPLED_POSITIONS]
    return fit_imputation(windows) | fit_smoothing(windows, layout)


def get_sensor_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    return get_imputation_shapes(layout) | get_smoothing_shapes(layout)
