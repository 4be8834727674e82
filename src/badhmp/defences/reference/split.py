"""Divides trusted motion into a part that the reference learns from and a part that it never sees."""

import numpy as np

from badhmp.datasets import Windows
from badhmp.datasets.windows import Indices
from badhmp.defences.setting import UntestableError

_MIN_HELD_OUT_SEGMENT_COUNT = 3
_MIN_DIVIDED_WINDOW_LENGTHS = 3
"""A segment with fewer windows than this many window lengths is too short to divide."""


def find_segments(windows: Windows) -> list[Indices]:
    """The window indices of each maximal run of overlapping windows, in temporal order."""
    order = np.argsort(windows.starts, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(windows.starts[order]) >= windows.length) + 1)


def split_trusted(trusted: Windows, held_out_period: int) -> tuple[Windows, Windows]:
    """The learned and the held-out windows, which have no frame in common.

    One segment in `held_out_period` is held out. Where segments are few, each may be the only example of its
    action, so the ends of the long ones are held out instead.
    """
    segments = find_segments(trusted)
    long_segments = [each for each in segments if len(each) >= _MIN_DIVIDED_WINDOW_LENGTHS * trusted.length]
    if long_segments and len(segments) < _MIN_HELD_OUT_SEGMENT_COUNT * held_out_period:
        parts = [indices[-(len(indices) // (held_out_period + 1)) :] for indices in long_segments]
    else:
        parts = segments[::-held_out_period]
    held_out = trusted.select(np.sort(np.concatenate(parts)))
    spans = np.stack([held_out.starts, held_out.starts + trusted.length - 1], 1)
    learned = trusted.select(np.setdiff1d(np.arange(len(trusted)), trusted.find_overlapping(spans)))
    if not len(learned):
        raise UntestableError(
            "trusted data is too short to hold out a part that shares no frame with the rest"
        )
    return learned, held_out
