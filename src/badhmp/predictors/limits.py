"""Limits on the sizes that a model file declares. They are checked before anything is allocated."""

from badhmp.errors import InputError
from badhmp.motion import Layout
from badhmp.predictors.validation import POSITIVE

MAX_BYTES = 2 << 30
MAX_WINDOW_FRAMES = 4096
MAX_STEP_FRAMES = 1024
"""Limit on context + step. The size of the DCT matrices is quadratic in it."""
MAX_FPS = 2000
MAX_SAMPLES = 1024


def check_layout(layout: Layout) -> None:
    if layout.length > MAX_WINDOW_FRAMES:
        raise InputError(
            f"history + future is {layout.length:,} frames, past the limit of {MAX_WINDOW_FRAMES:,}."
        )
    POSITIVE.check_value("time_scale", layout.convention.time_scale)
    POSITIVE.check_value("body_scale", layout.convention.body_scale)
    if (fps := max(layout.fps, layout.true_fps)) > MAX_FPS:
        raise InputError(f"fps is {fps:g}, past the limit of {MAX_FPS:,}.")
