"""The order of the axes of an external model's input or output, such as `B,T,3J`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch import Tensor

from badhmp.errors import InputError

DEFAULT_LAYOUT, FLAT_LAYOUT = "B,T,J,3", "B,T,3J"
_CANONICAL_AXES = ("S", "B", "T", "J", "3J", "3")


@dataclass(frozen=True)
class TensorLayout:
    """S is samples, B windows, T frames, J joints and 3 coordinates. 3J is J and 3, flattened."""

    axes: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, key: str = "output_layout") -> Self:
        """Only the key `output_layout` may have the axis S."""
        layout = cls(tuple(axis.strip().upper() for axis in text.split(",")))
        allows_samples = key == "output_layout"
        valid_axes = [
            [*sample_axes, *layout_text.split(",")]
            for sample_axes in ([], ["S"] * allows_samples)
            for layout_text in (DEFAULT_LAYOUT, FLAT_LAYOUT)
        ]
        if sorted(layout.axes) not in map(sorted, valid_axes):
            raise InputError(
                f"{key} must be the axes {DEFAULT_LAYOUT} or {FLAT_LAYOUT} in any order"
                f"{', with an optional S for samples' * allows_samples}, got {text!r:.60}."
            )
        return layout

    def __str__(self) -> str:
        return ",".join(self.axes)

    @cached_property
    def _canonical_order(self) -> list[int]:
        """The permutation that sorts the axes."""
        return [self.axes.index(axis) for axis in _CANONICAL_AXES if axis in self.axes]

    @cached_property
    def _layout_order(self) -> list[int]:
        """The permutation from sorted axes to this layout, both without S."""
        sorted_axes = [axis for axis in _CANONICAL_AXES[1:] if axis in self.axes]
        return [sorted_axes.index(axis) for axis in self.axes if axis != "S"]

    def get_shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """`sizes` has B, T, J and, if the layout has that axis, S."""
        all_sizes = {**sizes, "3": 3, "3J": 3 * sizes["J"]}
        return tuple(all_sizes[axis] for axis in self.axes)

    def from_canonical(self, positions: Tensor) -> Tensor:
        """A contiguous tensor in this layout, without the axis S, from `(B, T, J, 3)`."""
        tensor = positions.flatten(2) if "3J" in self.axes else positions
        return tensor.permute(self._layout_order).contiguous()

    def to_canonical(self, tensor: Tensor) -> Tensor:
        """`(S, B, T, J, 3)` from a tensor in this layout. Without the axis S, its size is 1."""
        tensor = tensor.permute(self._canonical_order)
        if "3J" in self.axes:
            tensor = tensor.unflatten(-1, (-1, 3))
        return tensor if "S" in self.axes else tensor[None]
