"""Maps rows to evenly spaced frames. Frames that a file skips become gaps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from badhmp.formats.recording import SMALL_TAKE_POINTS
from badhmp.motion import Positions
from badhmp.motion.bones import compute_norms
from badhmp.motion.gaps import find_runs

MAX_GAP_FRAMES = 1000
"""A longer interval between two rows is a discontinuity, for which no frames are allocated."""
_MAX_GAP_FRAMES_PER_ROW = 4
_ROUNDING_TOLERANCE = 0.15
"""Rows that are within this fraction of a period of an even grid are not interpolated."""
_MIN_SKIP_PERIODS = 1.75
"""With a known period, a shorter interval is jitter or rounding, and not a skipped frame."""

Series = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Timeline:
    """Evenly spaced frames, with NaN in those that the file skips."""

    positions: Positions
    discontinuities: tuple[int, ...] = ()


def _limit_steps(steps: Series, joint_count: int) -> Series:
    """Replaces steps too long to allocate with infinity, so that memory is linear in the row count."""
    capacity = max(SMALL_TAKE_POINTS // joint_count, _MAX_GAP_FRAMES_PER_ROW * len(steps))
    max_step = MAX_GAP_FRAMES + 1
    while (steps[steps <= max_step] - 1).sum() > capacity:
        max_step //= 2
    return np.where(steps <= max_step, steps, np.inf)


def distribute_rows(rows: Positions, steps: Series) -> Timeline:
    """Puts each row `steps` frames after the previous one. An infinite step is a discontinuity."""
    if (steps == 1).all():
        return Timeline(rows)
    is_jump = np.isinf(steps := _limit_steps(steps, rows.shape[1]))
    indices = np.concatenate([[0], np.where(is_jump, 1, steps).cumsum()]).astype(np.int64)
    positions = np.full((indices[-1] + 1, *rows.shape[1:]), np.nan, np.float32)
    positions[indices] = rows
    return Timeline(positions, tuple(indices[1:][is_jump].tolist()))


def count_steps(intervals: Series, period: float) -> Series:
    """Returns the frames between consecutive rows. A negative interval is a discontinuity (infinity)."""
    periods = intervals / period
    return np.where(periods < 0, np.inf, np.where(periods >= _MIN_SKIP_PERIODS, np.round(periods), 1))


def _infer_resolution(times: Series) -> float:
    """Returns the value of the last decimal digit if `times` have at most three decimals, or else 0."""
    steps = (1.0, 0.1, 0.01, 0.001)
    return next((step for step in steps if np.abs(times / step - np.round(times / step)).max() < 1e-4), 0.0)


def resample_to_grid(
    rows: Positions, times: Series, is_discontinuity: NDArray[np.bool_]
) -> tuple[Timeline, float]:
    """Returns frames at the mean period of the increasing `times`, and that period.

    `is_discontinuity` marks the intervals that are known discontinuities.
    """
    intervals = np.diff(times)
    steps = np.maximum(1, np.round(intervals / np.median(intervals)))
    steps = _limit_steps(np.where(is_discontinuity, np.inf, steps), rows.shape[1])
    is_jump = np.isinf(steps)
    if is_jump.all():
        return distribute_rows(rows, steps), float(np.median(intervals))
    period = float(intervals[~is_jump].sum() / steps[~is_jump].sum())
    indices = np.concatenate([[0], np.where(is_jump, 1, steps).cumsum()])
    exact_indices = np.concatenate([[0], np.where(is_jump, 1, intervals / period).cumsum()])
    if np.abs(exact_indices - indices).max() < max(_ROUNDING_TOLERANCE, _infer_resolution(times) / period):
        return distribute_rows(rows, steps), period
    frame_indices = np.arange(indices[-1] + 1)
    previous_rows = np.clip(np.searchsorted(exact_indices, frame_indices, "right") - 1, 0, len(intervals) - 1)
    fraction = (
        (frame_indices - exact_indices[previous_rows])
        / np.maximum(np.diff(exact_indices)[previous_rows], 1e-9)
    ).astype(np.float32)
    fraction[is_jump[previous_rows]] = 0
    positions = rows[previous_rows] + fraction[:, None, None] * (
        rows[previous_rows + 1] - rows[previous_rows]
    )
    positions[(steps[previous_rows] > 2) & (fraction > 0.01) & (fraction < 0.99)] = np.nan
    if is_jump[-1]:
        # The last row starts no interval, and `exact_indices[-1]` has accumulated rounding error.
        positions[-1], exact_indices[-1] = rows[-1], indices[-1]
    discontinuities = np.unique(np.searchsorted(frame_indices, exact_indices[1:][is_jump]))
    return Timeline(positions, tuple(discontinuities[discontinuities < len(frame_indices)].tolist())), period


def find_frame_rows(positions: Positions) -> NDArray[np.bool_]:
    """For a table without a clock: an empty row is a missing frame only if the positions jump across it."""
    is_blank = np.asarray(np.isnan(positions).all(axis=(1, 2)))
    if not is_blank.any():
        return ~is_blank
    distances = np.nansum(compute_norms(np.diff(positions[~is_blank], axis=0)), axis=1)
    nonblank_counts, is_frame = np.cumsum(~is_blank), ~is_blank
    for start, stop in find_runs(is_blank):
        if start and stop < len(is_blank):
            gap_index = int(nonblank_counts[start]) - 1
            adjacent_distances = np.delete(
                distances[max(0, gap_index - 1) : gap_index + 2], min(1, gap_index)
            )
            is_frame[start:stop] = distances[gap_index] > 1.6 * adjacent_distances.max(initial=0) > 0
    return is_frame
