"""Options that override the metadata stored in, or inferred from, a user's files."""

import math
from dataclasses import dataclass, fields
from typing import TypedDict

from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.formats.recording import UNITS, parse_unit_name
from badhmp.motion.inference import AXES, LEFT_HANDED

MIN_FPS, MAX_FPS = 4, 10_000


def parse_units(units: str | float) -> float:
    """Returns mm per unit."""
    try:
        mm_per_unit = parse_unit_name(str(units)) or float(units)
    except ValueError:
        mm_per_unit = math.nan
    if not 1e-6 < mm_per_unit < 1e6:
        raise InputError(f"unknown units {units!r}. Give {', '.join(UNITS)}, or the mm in one unit.")
    return mm_per_unit


def parse_up_axis(up: str) -> str:
    axis = up.strip().lower().removeprefix("+")
    if axis.removesuffix(LEFT_HANDED) not in AXES:
        raise InputError(
            f"unknown up axis {up!r}. Choose from {', '.join(AXES)}, and add {LEFT_HANDED} to mirror it."
        )
    return axis


class LoadKeywords(TypedDict, total=False):
    """Keyword arguments of every public function that loads data; see `LoadOptions`."""

    units: str | float | None
    up: str | None
    fps: float | None
    skeleton: StrPath | None
    offsets: StrPath | None
    history: int | None
    future: int | None


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Validated load keywords: `LoadOptions(**load_keywords)`. None means that the option was not passed."""

    units: str | float | None = None
    """A unit name, or mm per unit."""
    up: str | None = None
    """An axis such as `z` or `-y`, or `y:left-handed` for data that must be mirrored."""
    fps: float | None = None
    """Frame rate of the files."""
    skeleton: StrPath | None = None
    """A skeleton file, an ASF file, or the name of a joint order."""
    offsets: StrPath | None = None
    """File of SMPL rest-pose joint positions, for AMASS."""
    history: int | None = None
    future: int | None = None

    def __post_init__(self) -> None:
        if self.units is not None:
            parse_units(self.units)
        if self.up is not None:
            object.__setattr__(self, "up", parse_up_axis(self.up))
        if self.fps is not None and not MIN_FPS <= self.fps <= MAX_FPS:
            raise InputError(f"--fps must be from {MIN_FPS} to {MAX_FPS:,}, not {self.fps:g}.")

    @property
    def mm_per_unit(self) -> float | None:
        return None if self.units is None else parse_units(self.units)

    def require_unset(self, subject: object, reason: str) -> None:
        """Raises `InputError` if any option is set, so that an option without effect is never accepted."""
        for option in fields(self):
            if getattr(self, option.name) is not None:
                raise InputError(f"{subject}: {reason}, so --{option.name} does not apply.")
