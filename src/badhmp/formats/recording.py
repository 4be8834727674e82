"""The contents of a motion file, before units, axes and frame rate are resolved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from badhmp.errors import InputError
from badhmp.motion import Positions
from badhmp.motion.skeleton import MAX_JOINTS

MAX_POINTS = 1 << 27
"""Maximum of frames times joints in one take."""
SMALL_TAKE_POINTS = 1 << 20
"""Frames times joints allowed in a take regardless of its file size."""
UNITS = {"mm": 1.0, "cm": 10.0, "dm": 100.0, "m": 1000.0, "in": 25.4, "ft": 304.8, "cmu": 25.4 / 0.45}
_UNIT_PREFIXES = {
    "millimet": "mm",
    "centimet": "cm",
    "decimet": "dm",
    "met": "m",
    "inch": "in",
    "feet": "ft",
    "foot": "ft",
}


class NotMotionError(InputError):
    """A file has a supported suffix but is not motion. In a directory, it is skipped and reported."""


def parse_unit_name(text: str) -> float | None:
    """Returns the millimetres per unit, or None for an unknown name."""
    word = text.strip().lower()
    return UNITS.get(
        next((symbol for prefix, symbol in _UNIT_PREFIXES.items() if word.startswith(prefix)), word)
    )


def check_size(frame_count: float, joint_count: int) -> None:
    if joint_count > MAX_JOINTS:
        raise InputError(f"exceeds the limit of {MAX_JOINTS} joints.")
    if frame_count * joint_count > MAX_POINTS:
        raise InputError(f"exceeds the limit of {MAX_POINTS:,} frames times joints for one take.")


def check_expansion(frame_count: int, joint_count: int, byte_count: int) -> None:
    """Rejects a file that implies far more points than it stores. Real files use several bytes per point."""
    check_size(frame_count, joint_count)
    if frame_count * joint_count > max(SMALL_TAKE_POINTS, byte_count):
        raise InputError(
            f"describes {frame_count:,} frames of {joint_count} joints in {byte_count:,} bytes, which "
            "exceeds the limit of one point per byte. Remove the rows or joints that have no values."
        )


def check_frame_count(frame_count: int, declared_count: int) -> None:
    """Tolerates one missing frame, because exporters often have an off-by-one error."""
    if not frame_count:
        raise InputError("holds no frames.")
    if frame_count < declared_count - 1:
        raise InputError(
            f"declares {declared_count:,} frames but contains {frame_count:,}, so it may be "
            "truncated. If frames were removed deliberately, "
            f"set the frame count in its header to {frame_count}."
        )


def deduplicate_names(names: Sequence[str]) -> tuple[str, ...]:
    """Appends a number to each repeated name. An empty name becomes `unnamed`."""
    name_counts: Counter[str] = Counter()
    unique_names = []
    for name in (name.strip() or "unnamed" for name in names):
        while name_counts[name]:
            name_counts[name] += 1
            name = f"{name} #{name_counts[name]}"
        name_counts[name] += 1
        unique_names.append(name)
    return tuple(unique_names)


@dataclass(frozen=True, eq=False)
class Recording:
    positions: Positions
    """`(frames, joints, 3)` in the file's units and axes, with NaN for gaps."""
    names: tuple[str, ...] | None
    parents: tuple[int, ...] | None = None
    fps: float | None = None
    units: float | None = None
    """Millimetres per unit."""
    up: str | None = None
    end_site_count: int = 0
    """Number of trailing points that are unnamed bone ends. Only some models use them."""
    is_measured: bool = True
    """True if points were tracked individually and can be missing; False if computed from joint angles."""
    default_units: float | None = None
    default_up: str | None = None
    """The format's defaults, which other evidence overrides."""
    discontinuities: tuple[int, ...] = ()
    """Indices of the frames that do not follow their predecessor in time, as after a clock jump."""
