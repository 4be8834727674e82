"""Converts the caller's frames to mm with Y up, and forecasts back, and checks a frame's size."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from badhmp.datasets.options import parse_units, parse_up_axis
from badhmp.formats.recording import UNITS
from badhmp.motion import Positions, Skeleton
from badhmp.motion.bones import compute_norms
from badhmp.motion.inference import build_conversion_matrix

_MAX_SIZE_RATIO = 2.0
"""Of the sum of the bone lengths to the trusted data's, or the inverse."""
_MIN_UNIT_RATIO = 1.5
"""Two units with a smaller ratio cannot be distinguished by a body's size."""
_MAX_BONE_ERROR_MM = 250
_MAX_MISSING_FRACTION = 0.4


def convert_tensor(value: Any) -> Any:
    """A tensor on any device, of any dtype, and with or without a gradient, becomes an array."""
    return value.detach().to("cpu", torch.float64).numpy() if isinstance(value, torch.Tensor) else value


def _compute_size_range(mm_per_unit: float) -> tuple[float, float]:
    """The accepted body sizes. Each is nearer to the trusted size in this unit than in any other."""
    ratios = [mm_per_unit / other for other in UNITS.values()]
    return (
        max([1 / _MAX_SIZE_RATIO, *(math.sqrt(ratio) for ratio in ratios if ratio < 1 / _MIN_UNIT_RATIO)]),
        min([_MAX_SIZE_RATIO, *(math.sqrt(ratio) for ratio in ratios if ratio > _MIN_UNIT_RATIO)]),
    )


class FrameConverter:
    """`bone_lengths` are the median trusted ones. The checks raise `ValueError` with the cause."""

    def __init__(
        self,
        skeleton: Skeleton,
        bone_lengths: Positions,
        units: str | float,
        up: str,
        *,
        allows_missing: bool,
    ) -> None:
        self.mm_per_unit, self.up = parse_units(units), parse_up_axis(str(up))
        self.unit_name = next(
            (name for name, size in UNITS.items() if size == self.mm_per_unit),
            f"units of {self.mm_per_unit:g} mm",
        )
        self._joint_names, self._bone_lengths = skeleton.joint_names, bone_lengths
        self._parents = np.array(
            [joint if parent < 0 else parent for joint, parent in enumerate(skeleton.parents)]
        )
        self._max_missing_count = int(_MAX_MISSING_FRACTION * len(skeleton)) if allows_missing else 0
        self._size_range = _compute_size_range(self.mm_per_unit)
        self._matrix = build_conversion_matrix(self.mm_per_unit, self.up)
        self._inverse_matrix = np.linalg.inv(self._matrix).astype(np.float32)

    def convert_input(self, frames: ArrayLike, leading_shape: tuple[int, ...] = ()) -> Positions:
        """A new array in mm with Y up. A joint with a NaN or masked coordinate is NaN in all three."""
        if isinstance(frames, np.ma.MaskedArray):
            frames = frames.astype(np.float32).filled(np.nan)
        positions = np.asarray(convert_tensor(frames), np.float32)
        if positions.shape != (expected_shape := (*leading_shape, len(self._joint_names), 3)):
            noun = "history" if leading_shape else "frame"
            raise ValueError(f"{noun} has shape {positions.shape}; expected {expected_shape}")
        converted: Positions = positions @ self._matrix
        if not np.isfinite(converted).all():
            is_missing = np.isnan(positions).any(-1)
            converted[is_missing] = np.nan
            if (is_infinite := ~(np.isfinite(converted).all(-1) | is_missing)).any():
                raise ValueError(f"{self._joint_names[is_infinite.nonzero()[-1][0]]} is infinite")
            if (missing_count := is_missing.sum(-1).max()) > self._max_missing_count:
                raise ValueError(
                    f"{missing_count} of {len(self._joint_names)} joints are NaN or masked, starting with "
                    f"{self._joint_names[is_missing.nonzero()[-1][0]]}; expected at most "
                    f"{self._max_missing_count}"
                )
        return converted

    def convert_output(self, forecasts: Positions) -> Positions:
        converted: Positions = forecasts @ self._inverse_matrix
        return converted

    def _measure_bones(self, frame: Positions) -> tuple[Positions, float]:
        """The bone lengths, and the ratio of the observed ones to the trusted ones."""
        lengths = compute_norms(frame - frame[self._parents])
        is_observed = ~np.isnan(lengths)
        if not (trusted_sum := float(self._bone_lengths[is_observed].sum())) > 0:
            raise ValueError("no bone has both of its joints, so the body's size is unknown")
        size = float(lengths[is_observed].sum()) / trusted_sum
        if not self._size_range[0] <= size <= self._size_range[1]:
            raise ValueError(
                f"the body is {size:.3g} times the trusted size; expected positions in {self.unit_name}"
            )
        return lengths, size

    def check_size(self, frame: Positions) -> None:
        self._measure_bones(frame)

    def check_bones(self, frame: Positions) -> None:
        """Checks the body's size, and then each observed bone."""
        lengths, size = self._measure_bones(frame)
        if (errors := np.fmax(0, np.abs(lengths - size * self._bone_lengths))).max() > _MAX_BONE_ERROR_MM:
            raise ValueError(
                f"the bone that ends at {self._joint_names[errors.argmax()]} is {errors.max():.0f} mm "
                f"from its trusted length; expected at most {_MAX_BONE_ERROR_MM} mm"
            )
