"""Motion, and the layout that datasets, models and attacks must agree on."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.motion.skeleton import Skeleton

Positions = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class Motion:
    """One take `(frames, joints, 3)`, or a batch of windows `(windows, frames, joints, 3)`."""

    positions: Positions
    skeleton: Skeleton
    fps: float

    def __post_init__(self) -> None:
        shape = self.positions.shape
        if len(shape) not in (3, 4) or shape[-2:] != (len(self.skeleton), 3) or 0 in shape:
            raise InputError(
                f"positions have shape {shape}; expected [windows ×] frames × {len(self.skeleton)} × 3"
            )


@dataclass(frozen=True)
class Convention:
    """How the stored values relate to the original recording."""

    time_scale: float = 1.0
    """Ratio of the true fps to the labelled fps."""
    body_scale: float = 1.0
    """Ratio of stored lengths to true lengths."""
    root: str = "world"
    """`world`, or `removed` if the root's translation and rotation were dropped."""


@dataclass(frozen=True)
class Layout:
    """The skeleton, frame rate, and history and future frame counts of a window."""

    skeleton: Skeleton
    fps: float = 25.0
    history: int = 50
    future: int = 25
    convention: Convention = field(default_factory=Convention)

    def __post_init__(self) -> None:
        if not (math.isfinite(self.fps) and self.fps > 0):
            raise InputError(f"fps must be a positive number, got {self.fps}")
        if self.convention.root not in ("world", "removed"):
            raise InputError(f"root must be 'world' or 'removed', got {self.convention.root!r}")
        if self.has_root_motion and len(self.skeleton.predicted_joints) < len(self.skeleton):
            raise InputError("with root 'world', the skeleton must have no constant or copied joints")
        if self.history < 1 or self.future < 1 or self.length < 4:
            raise InputError(
                "history and future must each be at least 1 and total at least 4 frames, "
                f"got {self.history} + {self.future}"
            )

    @property
    def length(self) -> int:
        return self.history + self.future

    @property
    def true_fps(self) -> float:
        return self.fps * self.convention.time_scale

    @property
    def has_root_motion(self) -> bool:
        """Whether the root moves, in which case models and attacks work in the local frame."""
        return self.convention.root == "world"

    def require_compatible(self, other: "Layout", name: object, other_name: object) -> None:
        """Raises `InputError` unless both layouts have the same joint tree, fps, history and future."""
        if not self.skeleton.has_same_tree(other.skeleton):
            raise self.skeleton.build_mismatch_error(other.skeleton, name, other_name)
        self.require_same_timing(other, name, other_name)

    def require_same_timing(self, other: "Layout", name: object, other_name: object) -> None:
        if not math.isclose(self.fps, other.fps, rel_tol=1e-3):
            raise InputError(f"{name} is at {self.fps:g} frames a second, {other_name} at {other.fps:g}.")
        if (self.history, self.future) != (other.history, other.future):
            raise InputError(
                f"{name} has windows of {self.history} + {self.future} frames, "
                f"{other_name} of {other.history} + {other.future}."
            )

    def to_dict(self) -> dict[str, Any]:
        return {
            "skeleton": self.skeleton.to_dict(),
            "fps": self.fps,
            "history": self.history,
            "future": self.future,
            "convention": asdict(self.convention),
        }

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            Skeleton.from_dict(fields["skeleton"]),
            float(fields["fps"]),
            int(fields["history"]),
            int(fields["future"]),
            Convention(**fields.get("convention", {})),
        )
