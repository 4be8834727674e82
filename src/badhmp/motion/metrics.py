"""Per-frame error and stealth metrics. All are unsquared means over joints or bones."""

import numpy as np

from badhmp.motion.bones import compute_bone_lengths, compute_norms
from badhmp.motion.motion import Positions
from badhmp.motion.skeleton import Skeleton


def _compute_mean_norm(vectors: Positions) -> Positions:
    mean: Positions = compute_norms(vectors).mean(axis=-1)
    return mean


def compute_mpjpe(forecast: Positions, truth: Positions) -> Positions:
    """Equation 1 at each frame, `(..., frames)`, in mm."""
    return _compute_mean_norm(forecast - truth)


def compute_acceleration(positions: Positions) -> Positions:
    """Equation 4 before its mean over time, `(..., frames - 2)`, in mm per frame²."""
    return _compute_mean_norm(np.diff(positions, 2, axis=-3))


def compute_jerk(positions: Positions) -> Positions:
    """Equation 5 before its mean over time, `(..., frames - 3)`, in mm per frame³."""
    return _compute_mean_norm(np.diff(positions, 3, axis=-3))


def compute_bone_length_change(positions: Positions, skeleton: Skeleton) -> Positions:
    """Equation 6 before its mean over time, `(..., frames - 1)`, in mm. Includes zero-length bones."""
    change = np.abs(np.diff(compute_bone_lengths(positions, skeleton), axis=-2))
    mean: Positions = change.sum(axis=-1) / np.float32(len(skeleton) - 1)
    return mean


def compute_max_stretch(positions: Positions, skeleton: Skeleton) -> Positions:
    """The maximum deviation of any bone from its length in the first frame, `(...)`, in mm."""
    lengths = compute_bone_lengths(positions, skeleton)
    max_stretch: Positions = np.abs(lengths - lengths[..., :1, :]).max(axis=(-2, -1))
    return max_stretch
