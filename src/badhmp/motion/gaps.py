"""Detects missing samples (NaN), interpolates short gaps and splits takes at long ones."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from badhmp.motion.bones import compute_norms
from badhmp.motion.motion import Positions

MAX_FILLED_GAP_SECONDS = 0.2
_MAX_TRANSITION_FRAMES, _MIN_JUMP_MM = 12, 50


def find_runs(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def replace_zeros_with_nan(positions: Positions) -> None:
    """Many tools write a missing point as 0. Replaces the zeros of each joint that jumps to or from 0."""
    for joint in np.flatnonzero((positions[..., 0] == 0).any(axis=0)):
        trajectory = positions[:, joint]
        indices = np.flatnonzero(~np.isnan(trajectory).any(axis=1))
        is_zero, steps = ~trajectory[indices].any(axis=1), compute_norms(np.diff(trajectory[indices], axis=0))
        # A step across NaN frames spans several frames.
        speeds = steps / np.diff(indices)
        nonzero_speeds, transition_speeds = (
            speeds[~is_zero[1:] & ~is_zero[:-1]],
            speeds[is_zero[1:] != is_zero[:-1]],
        )
        if len(nonzero_speeds) and transition_speeds.max(initial=0) > 3 * np.percentile(nonzero_speeds, 90):
            trajectory[indices[is_zero]] = np.nan


def count_rest_pose_frames(positions: Positions) -> int:
    """Counts the leading frames of a T-pose, and of the transition from it, that many exporters write."""
    distances = compute_norms(np.diff(positions[: 2 * _MAX_TRANSITION_FRAMES], axis=0))
    steps = np.nansum(distances, axis=1) / np.maximum(1, np.isfinite(distances).sum(axis=1))
    typical_step = np.median(steps[len(steps) // 2 :]) if len(steps) > 3 else np.inf
    if not steps[:1].sum() > max(_MIN_JUMP_MM, 8 * typical_step):
        return 0
    return (
        int(np.flatnonzero(steps[:_MAX_TRANSITION_FRAMES] > max(_MIN_JUMP_MM / 5, 4 * typical_step))[-1]) + 1
    )


@dataclass(frozen=True)
class GapFillResult:
    segments: list[tuple[int, Positions]]
    """The index of the first frame and the positions of each segment without gaps."""
    filled_gap_count: int
    """Number of single-joint gaps that were linearly interpolated."""
    dropped_spans: list[tuple[int, int]]
    """The first and last frame index of each removed span."""


def fill_gaps(positions: Positions, fps: float, discontinuities: Sequence[int] = ()) -> GapFillResult:
    """No gap is filled across a discontinuity, and a new segment starts at each."""
    is_missing = np.isnan(positions[..., 0] + positions[..., 1] + positions[..., 2])
    positions, filled_gap_count = positions.copy() if is_missing.any() else positions, 0
    is_discontinuity = np.zeros(len(positions), bool)
    is_discontinuity[list(discontinuities)] = True
    interval_indices = is_discontinuity.cumsum()
    for joint in np.flatnonzero(is_missing.any(axis=0)):
        edges = np.flatnonzero(np.diff(is_missing[:, joint], prepend=False, append=False))
        previous_frames, next_frames = edges[::2] - 1, edges[1::2]
        is_short = (
            (previous_frames >= 0)
            & (next_frames < len(positions))
            & (next_frames - previous_frames <= MAX_FILLED_GAP_SECONDS * fps + 1.001)
        )
        is_short[is_short] = (
            interval_indices[previous_frames[is_short]] == interval_indices[next_frames[is_short]]
        )
        gap_frames, valid_frames = np.flatnonzero(is_missing[:, joint]), np.flatnonzero(~is_missing[:, joint])
        if len(gap_frames := gap_frames[np.repeat(is_short, next_frames - previous_frames - 1)]):
            for axis in range(3):
                coordinates = positions[:, joint, axis]
                coordinates[gap_frames] = np.interp(gap_frames, valid_frames, coordinates[valid_frames])
            is_missing[gap_frames, joint], filled_gap_count = False, filled_gap_count + int(is_short.sum())
    is_incomplete = np.asarray(is_missing.any(axis=1))
    segments = [
        (start + first, positions[start + first : start + last])
        for start, stop in find_runs(~is_incomplete)
        for first, last in itertools.pairwise(
            [0, *(np.flatnonzero(is_discontinuity[start + 1 : stop]) + 1).tolist(), stop - start]
        )
    ]
    return GapFillResult(
        segments, filled_gap_count, [(start, stop - 1) for start, stop in find_runs(is_incomplete)]
    )
