"""Frame rate conversion."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from badhmp.motion.motion import Positions

_FILTER_RADIUS = 12
"""Half the filter's length, in frames at the lower fps."""
_CUTOFF = 0.42
"""As a fraction of the lower fps. The passband ends at 1/3, and attenuation is 60 dB from 1/2."""
_CHUNK_FRAMES = 256


@functools.lru_cache(maxsize=16)
def _build_kernel(radius: int, width: float) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    lags = np.linspace(-radius, radius, 8193)
    return lags, np.sinc(2 * _CUTOFF * lags / width) * np.kaiser(len(lags), 6)


def resample_motion(positions: Positions, source_fps: float, target_fps: float) -> Positions:
    """Resamples a take with a Kaiser-windowed sinc filter. The first frame keeps its timestamp."""
    if math.isclose(source_fps, target_fps, rel_tol=1e-6) or len(positions) < 2:
        return positions
    stride, width = source_fps / target_fps, max(1.0, source_fps / target_fps)
    radius = math.ceil(_FILTER_RADIUS * width)
    times = np.arange(math.floor((len(positions) - 1) / stride + 1e-3) + 1) * stride
    if len(times) == 1:
        return positions[:1]
    # Odd reflection keeps position and velocity continuous at both ends.
    flat = positions.reshape(len(positions), -1)
    padded = np.pad(flat, ((radius + 1, radius + 1), (0, 0)), "reflect", reflect_type="odd")
    lags, kernel = _build_kernel(radius, width)
    taps = np.arange(-radius, radius + 1)
    resampled = np.empty((len(times), flat.shape[1]), np.float32)
    chunk_length = max(1, round(_CHUNK_FRAMES / width))
    for start in range(0, len(times), chunk_length):
        chunk_times = times[start : start + chunk_length, None]
        rows = chunk_times.astype(np.int64) + taps
        weights = np.interp(rows - chunk_times, lags, kernel, 0, 0)
        first_row = rows[0, 0]
        band = np.zeros((len(chunk_times), rows[-1, -1] - first_row + 1), np.float32)
        np.put_along_axis(band, rows - first_row, weights / weights.sum(1, keepdims=True), 1)
        source_frames = padded[first_row + radius + 1 :][: band.shape[1]]
        resampled[start : start + chunk_length] = band @ (source_frames - source_frames[0]) + source_frames[0]
    return resampled.reshape(len(times), *positions.shape[1:])
