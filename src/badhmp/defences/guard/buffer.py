"""Buffers time-stamped frames, and resamples them to a history at the model's frame rate."""

from collections import deque

import numpy as np

from badhmp.errors import InputError
from badhmp.motion import Layout, Positions
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS
from badhmp.predictors.limits import MAX_FPS

_TOLERANCE_SECONDS = 1e-3
_INDEX_TOLERANCE = 1e-4
_MAX_CONSECUTIVE_GAPS = 2
_RATE_SAMPLE_COUNT = 256
"""Time stamps over which the frame rate is measured, so that a burst of delayed frames passes."""


class FrameBuffer:
    """A frame whose time is far from the last one's starts a new timeline only if the next frame follows it.

    So one wrong time stamp costs one frame, and a clock that restarts costs one warm-up.
    """

    def __init__(self, layout: Layout) -> None:
        self._offsets = np.arange(1 - layout.history, 1) / layout.fps
        self._max_step = MAX_FILLED_GAP_SECONDS + 1 / layout.fps + _TOLERANCE_SECONDS
        self._frames: deque[tuple[float, Positions]] = deque()
        self._pending: tuple[float, Positions] | None = None
        self._recent_times: deque[float] = deque(maxlen=_RATE_SAMPLE_COUNT)
        self._gap_count = 0

    def check_time_unit(self, time: float) -> None:
        """Raises while the steps between time stamps cannot be in seconds. Call it for invalid frames too."""
        times = self._recent_times
        step = time - times[-1] if times else None
        if step is not None and step <= 0:
            times.clear()
        times.append(time)
        self._gap_count = self._gap_count + 1 if step and step > self._max_step else 0
        if self._gap_count > _MAX_CONSECUTIVE_GAPS or (
            len(times) == _RATE_SAMPLE_COUNT and time - times[0] < len(times) / (2 * MAX_FPS)
        ):
            self._frames.clear()
            raise InputError(
                f"time advances by {step:.3g} per frame; expected seconds (not milliseconds or a frame "
                f"index), in steps from {1 / MAX_FPS:g} to {self._max_step:.2f}"
            )

    def append_frame(self, time: float, positions: Positions) -> Positions | None:
        """Returns the history that ends on this frame, or None while warming up."""
        frames, pending, self._pending = self._frames, self._pending, None
        step = time - frames[-1][0] if frames else self._max_step
        if abs(step) > self._max_step and pending and 0 < time - pending[0] <= self._max_step:
            frames.clear()
            frames.append(pending)
        elif not 0 < step <= self._max_step:
            self._pending = (time, positions)
            if step > 0:
                return None
            raise InputError(f"time {time} does not follow that of the last frame, {frames[-1][0]}")
        frames.append((time, positions))
        return self._interpolate_history(time + self._offsets)

    def _interpolate_history(self, sample_times: np.ndarray) -> Positions | None:
        frames = self._frames
        while len(frames) > 1 and frames[1][0] <= sample_times[0]:
            frames.popleft()
        if frames[0][0] > sample_times[0] + _TOLERANCE_SECONDS:
            return None
        times, poses = zip(*frames, strict=True)
        indices = np.interp(sample_times, times, np.arange(len(frames)))
        # A sample that coincides with a frame does not read its neighbor, whose joints may be missing.
        nearest = indices.round()
        if (is_on_frame := np.abs(indices - nearest) < _INDEX_TOLERANCE).all():
            return np.array([poses[index] for index in nearest.astype(int).tolist()])
        indices = np.where(is_on_frame, nearest, indices)
        before, after = (
            np.array([poses[index] for index in rounded.astype(int).tolist()])
            for rounded in (np.floor(indices), np.ceil(indices))
        )
        history: Positions = before + (after - before) * (indices % 1).astype(np.float32)[:, None, None]
        return history
