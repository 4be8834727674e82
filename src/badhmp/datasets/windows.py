"""Windows as indices into frames, so that memory grows with the recording and not with the overlap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from badhmp.motion import Positions
from badhmp.motion.gaps import find_runs

Indices = NDArray[np.int64]

_CHUNK_FRAME_COUNT = 4096


def spans_to_mask(spans: Indices, frame_count: int) -> NDArray[np.bool_]:
    """Mask of the frames in any span. Each row of `spans` is a first and a last frame index, inclusive."""
    changes = np.zeros(frame_count + 1, np.int32)
    np.add.at(changes, spans[:, 0], 1)
    np.add.at(changes, spans[:, 1] + 1, -1)
    return changes[:-1].cumsum(dtype=np.int32) > 0


def mask_to_spans(mask: NDArray[np.bool_]) -> Indices:
    spans: Indices = np.array(find_runs(mask), np.int64).reshape(-1, 2) - np.arange(2)
    return spans


@dataclass(frozen=True, eq=False)
class Windows:
    blocks: tuple[Positions, ...]
    """Arrays `(frames, joints, 3)`. `starts` indexes their concatenation, and no window spans two."""
    starts: Indices
    actions: Indices
    """Each window's index into its dataset's action names."""
    length: int

    @classmethod
    def from_array(cls, windows: Positions) -> Self:
        """From `(windows, frames, joints, 3)`, all of one action."""
        window_count, length = windows.shape[:2]
        frames = np.ascontiguousarray(windows).reshape(-1, *windows.shape[2:])
        return cls((frames,), np.arange(window_count) * length, np.zeros(window_count, np.int64), length)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def frame_count(self) -> int:
        return sum(map(len, self.blocks))

    def _group_by_block(self, starts: Indices) -> Iterator[tuple[Positions, NDArray[np.bool_], Indices]]:
        """For each block that contains any of `starts`: the block, their mask, and their offsets in it."""
        offset = 0
        for block in self.blocks:
            in_block = (starts >= offset) & (starts < offset + len(block))
            if in_block.any():
                yield block, in_block, starts[in_block] - offset
            offset += len(block)

    def __getitem__(self, index: slice | Indices | list[int]) -> Positions:
        """A new array `(windows, length, joints, 3)`."""
        starts = self.starts[index]
        windows = np.empty((len(starts), self.length, *self.blocks[0].shape[1:]), np.float32)
        for block, in_block, block_offsets in self._group_by_block(starts):
            frame_indices = block_offsets[:, None] + np.arange(self.length)
            if in_block.all():
                block.take(frame_indices, axis=0, out=windows, mode="clip")
            else:
                windows[in_block] = block[frame_indices]
        return windows

    def chunks(self, size: int | None = None) -> Iterator[Positions]:
        """All windows in order, `size` at a time. The default size fits the CPU cache."""
        size = size or max(1, _CHUNK_FRAME_COUNT // self.length)
        return (self[start : start + size] for start in range(0, len(self), size))

    def select(self, indices: Indices) -> Self:
        return replace(self, starts=self.starts[indices], actions=self.actions[indices])

    def get_coverage_mask(self) -> NDArray[np.bool_]:
        """Mask of the frames that are in at least one window."""
        return spans_to_mask(np.stack([self.starts, self.starts + self.length - 1], 1), self.frame_count)

    def find_overlapping(self, spans: Indices) -> Indices:
        """Indices of the windows that contain a frame of any span."""
        cumulative_counts = np.concatenate([[0], spans_to_mask(spans, self.frame_count).cumsum()])
        return np.flatnonzero(cumulative_counts[self.starts + self.length] > cumulative_counts[self.starts])

    def replace_windows(self, indices: Indices, windows: Positions) -> Self:
        """A copy with `windows` at `indices`. It shares the existing blocks."""
        starts = self.starts.copy()
        starts[indices] = self.frame_count + self.length * np.arange(len(indices))
        return replace(self, blocks=(*self.blocks, windows.reshape(-1, *windows.shape[2:])), starts=starts)

    def iterate_segments(self) -> Iterator[tuple[Indices, Positions, Indices]]:
        """Yield `(window_indices, frames, starts)`: a segment's windows, its frames and their offsets."""
        for block, in_block, block_offsets in self._group_by_block(self.starts):
            order = np.argsort(block_offsets, kind="stable")
            sorted_indices, block_offsets = np.flatnonzero(in_block)[order], block_offsets[order]
            boundaries = np.flatnonzero(np.diff(block_offsets // _CHUNK_FRAME_COUNT)) + 1
            for window_indices, starts in zip(
                np.split(sorted_indices, boundaries), np.split(block_offsets, boundaries), strict=True
            ):
                yield window_indices, block[starts[0] : starts[-1] + self.length], starts - starts[0]

    def compute_means(self, compute_metric: Callable[[Positions], Positions]) -> NDArray[np.float64]:
        """Each window's mean of a per-frame metric, which is computed once where windows overlap."""
        means = np.empty(len(self))
        for window_indices, frames, starts in self.iterate_segments():
            values = compute_metric(frames)
            window_values = sliding_window_view(values, self.length - len(frames) + len(values))
            means[window_indices] = window_values[starts].mean(axis=1, dtype=np.float64)
        return means

    @cached_property
    def frame_hashes(self) -> NDArray[np.uint64]:
        """A hash of the bytes of each frame."""
        factors = np.random.RandomState(0).randint(0, 2**64, self.blocks[0][0].size, np.uint64) | np.uint64(1)
        return np.concatenate(
            [
                np.ascontiguousarray(chunk).reshape(len(chunk), -1).view(np.uint32) @ factors
                for block in self.blocks
                for chunk in np.split(block, range(_CHUNK_FRAME_COUNT, len(block), _CHUNK_FRAME_COUNT))
            ]
        )
