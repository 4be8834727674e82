"""Reassembles overlapping windows, in any order, into contiguous recordings."""

from dataclasses import replace

import numpy as np

from badhmp.datasets import Windows
from badhmp.datasets.windows import Indices, mask_to_spans, spans_to_mask

_CHUNK_SIZE = 8192


def unstitch_spans(spans: Indices, stitched_windows: Windows, windows: Windows) -> Indices:
    """Convert `spans` in the frames of `stitch_windows(windows)` to disjoint spans in those of `windows`."""
    stitched_mask = spans_to_mask(spans, stitched_windows.frame_count)
    mask = stitched_mask[: windows.frame_count].copy()
    relocated = np.flatnonzero(stitched_windows.starts != windows.starts)
    for offset in range(windows.length):
        in_span = relocated[stitched_mask[stitched_windows.starts[relocated] + offset]]
        mask[windows.starts[in_span] + offset] = True
    return mask_to_spans(mask)


def _find_successors(windows: Windows) -> tuple[Indices, Indices]:
    """For each window, the window that overlaps it at the smallest lag (or -1), and that lag in frames."""
    hashes, starts, length, count = windows.frame_hashes, windows.starts, windows.length, len(windows)
    order = np.argsort(hashes[starts])
    first_hashes = hashes[starts[order]]
    successors, lags = np.full(count, -1), np.zeros(count, np.int64)
    for pending in np.split(np.arange(count), range(_CHUNK_SIZE, count, _CHUNK_SIZE)):
        # Most successors have a small lag, so larger lags are tried only for the remaining windows.
        for trial_lags in np.split(np.arange(1, length), [2, 10]):
            if not len(pending) or not len(trial_lags):
                break
            lagged_hashes = hashes[starts[pending, None] + trial_lags]
            candidates = order[np.searchsorted(first_hashes, lagged_hashes).clip(max=count - 1)]
            overlap_end_hashes = hashes[starts[candidates] + length - 1 - trial_lags]
            matches = (hashes[starts[candidates]] == lagged_hashes) & (candidates != pending[:, None])
            matches &= overlap_end_hashes == hashes[starts[pending, None] + length - 1]
            has_match = matches.any(1)
            columns = matches.argmax(1)[has_match]
            successors[pending[has_match]] = candidates[has_match, columns]
            lags[pending[has_match]] = trial_lags[columns]
            pending = pending[~has_match]
    return successors, lags


def stitch_windows(windows: Windows) -> Windows:
    """Equal windows, in which separately stored ones that overlap bit for bit share their frames."""
    if not len(windows) or 2 * np.count_nonzero(windows.get_coverage_mask()) < len(windows) * windows.length:
        return windows
    successors, lags = _find_successors(windows)
    has_successor = successors >= 0
    if (windows.starts[successors] == windows.starts + lags)[has_successor].all():
        return windows

    starts, frame_indices, is_unvisited = windows.starts.copy(), [], [True] * len(windows)
    successor_list, lag_list, offset = successors.tolist(), lags.tolist(), windows.frame_count
    has_predecessor = np.isin(np.arange(len(windows)), successors)
    for index in np.flatnonzero(has_successor & ~has_predecessor).tolist():
        while index >= 0 and is_unvisited[index]:
            is_unvisited[index], successor = False, successor_list[index]
            frame_count = lag_list[index] if successor >= 0 and is_unvisited[successor] else windows.length
            frame_indices.append(windows.starts[index] + np.arange(frame_count))
            starts[index], offset, index = offset, offset + frame_count, successor
    if not frame_indices:
        return windows
    block = replace(windows, starts=np.concatenate(frame_indices), length=1)[:][:, 0]
    return replace(windows, blocks=(*windows.blocks, block), starts=starts)
