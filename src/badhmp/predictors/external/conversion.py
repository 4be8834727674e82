"""Conversion between badhmp's positions and the tensors of an external model."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from badhmp.errors import BadHMPError, InputError
from badhmp.motion import Layout
from badhmp.motion.inference import build_conversion_matrix
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.tensor_layout import DEFAULT_LAYOUT, FLAT_LAYOUT, TensorLayout

_SHAPE_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError)
"""What PyTorch, NumPy and a model's own checks raise for an input of the wrong shape."""
_AXIS_HINTS = {
    "T": "'step' to the number of frames that one call returns",
    "J": "'joints' to the joints that the model takes and returns",
    "3J": "'joints' to the joints that the model takes and returns",
}


def build_output_type_error(output: object) -> InputError:
    return InputError(
        f"the model returned a {type(output).__name__}; expected one tensor or array. "
        "Wrap it in a module or function that returns only the forecast."
    )


class _AxisTransform:
    """Multiplies `(..., joints, 3)` by a scaled permutation matrix, into a new tensor.

    Indexing is faster than a matrix product, which a caller's TF32 or autocast setting would also round.
    """

    def __init__(self, matrix: NDArray[np.float32], joint_count: int) -> None:
        source_axes = np.abs(matrix).argmax(0)
        self._is_identity = np.array_equal(matrix, np.eye(3))
        self._indices = torch.from_numpy((3 * np.arange(joint_count)[:, None] + source_axes).ravel())
        self._scales = torch.from_numpy(np.tile(matrix[source_axes, range(3)], joint_count))

    def __call__(self, vectors: Tensor) -> Tensor:
        if self._is_identity:
            return vectors.clone()
        rows = vectors.reshape(-1, len(self._indices)).index_select(1, self._indices.to(vectors.device))
        return rows.mul_(self._scales.to(vectors.device)).view(vectors.shape)


class _JointSubset:
    """Selects the modelled joints, and completes a forecast of them with the skeleton's other joints."""

    def __init__(self, layout: Layout, joint_names: tuple[str, ...]) -> None:
        skeleton = layout.skeleton
        modelled = [skeleton.joint_names.index(name) for name in joint_names]
        # A joint keeps its offset from a source: a modelled joint, their mean, or the origin.
        mean_index, origin_index = len(modelled), len(modelled) + 1
        sources = {-1: mean_index if layout.has_root_motion else origin_index}
        for joint in skeleton.topological_order:
            sources[joint] = modelled.index(joint) if joint in modelled else sources[skeleton.parents[joint]]
        sources |= {joint: origin_index for joint in skeleton.constant if joint not in modelled}
        originals = [
            joint if joint in modelled else skeleton.copied.get(joint, joint)
            for joint in range(len(skeleton))
        ]
        self._modelled, self._originals = torch.tensor(modelled), torch.tensor(originals)
        self._sources = torch.tensor([sources[joint] for joint in originals])

    def select_joints(self, positions: Tensor) -> Tensor:
        return positions.index_select(-2, self._modelled.to(positions.device))

    def _gather_sources(self, modelled: Tensor) -> Tensor:
        mean = modelled.mean(-2, keepdim=True)
        candidates = torch.cat([modelled, mean, torch.zeros_like(mean)], -2)
        return candidates.index_select(-2, self._sources.to(modelled.device))

    def expand_forecast(self, last_frame: Tensor, future: Tensor) -> Tensor:
        originals = last_frame.index_select(-2, self._originals.to(last_frame.device))
        return self._gather_sources(future) + (
            originals - self._gather_sources(self.select_joints(last_frame))
        )


class TensorConverter:
    """Differentiable, on any device. `history` is float32 `(B, T, all joints, 3)`, in mm with Y up.

    No result shares memory with an argument, because a model may write to its input or reuse its output.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        matrix = build_conversion_matrix(spec.units, spec.up)
        self._to_data = _AxisTransform(matrix, len(spec.joint_names))
        self._to_model = _AxisTransform(np.linalg.inv(matrix), len(spec.joint_names))
        self._subset = _JointSubset(spec.layout, spec.joints) if spec.joints else None
        self._input_layout = TensorLayout.parse(spec.input_layout, "input_layout")
        self._output_layouts = [TensorLayout.parse(spec.output_layout or spec.input_layout)]
        if spec.output_layout is None and spec.input_layout in (DEFAULT_LAYOUT, FLAT_LAYOUT):
            # These two hold the same values in the same order, so the output may have either.
            self._output_layouts += map(TensorLayout.parse, (DEFAULT_LAYOUT, FLAT_LAYOUT))

    def _select_joints(self, positions: Tensor) -> Tensor:
        return self._subset.select_joints(positions) if self._subset else positions

    def encode_history(self, history: Tensor) -> Tensor:
        """The model's input."""
        positions = self._to_model(self._select_joints(history))
        return self._input_layout.from_canonical(positions)

    def decode_history(self, model_input: Tensor) -> Tensor:
        """The inverse of `encode_history`, for a spec without `joints`."""
        if self._subset:
            raise InputError("the description has the key 'joints', so the model's input lacks other joints.")
        sizes = dict(zip(self._input_layout.axes, model_input.shape, strict=False))
        sizes = {"B": sizes.get("B", 1), "T": sizes.get("T", 1), "J": len(self.spec.joint_names)}
        if model_input.shape != (expected := self._input_layout.get_shape(sizes)):
            raise InputError(
                f"the input has shape {tuple(model_input.shape)}; expected {expected}, "
                f"with input_layout {self._input_layout}."
            )
        return self._to_data(self._input_layout.to_canonical(model_input)[0].float())

    def encode_target(self, history: Tensor, future: Tensor) -> Tensor:
        """What one call should return, without a sample axis. With `step`, only that many frames."""
        last_frame = self._select_joints(history[:, -1:])
        target = self._select_joints(future[:, : self.spec.output_frame_count])
        if self.spec.output == "displacements":
            target = target - last_frame
        elif self.spec.output == "velocities":
            target = target.diff(dim=1, prepend=last_frame)
        return self._output_layouts[0].from_canonical(self._to_model(target))

    def decode_output(self, history: Tensor, output: object) -> Tensor:
        """Float32 positions `(S, B, frames, all joints, 3)`. Without a sample axis, S is 1."""
        if not isinstance(output, Tensor):
            raise build_output_type_error(output)
        vectors = self._match_output_layout(output, history.shape[0]).to_canonical(output)
        future, last_frame = self._to_data(vectors.float()), history[:, -1:]
        if self.spec.output == "velocities":
            future = future.cumsum(2)
        if self.spec.output != "positions":
            future = future + self._select_joints(last_frame)
        return self._subset.expand_forecast(last_frame, future) if self._subset else future

    def _match_output_layout(self, output: Tensor, batch_size: int) -> TensorLayout:
        layouts = self._output_layouts
        layout = next((layout for layout in layouts if len(layout.axes) == output.ndim), layouts[0])
        has_rank = len(layout.axes) == output.ndim
        actual = dict(zip(layout.axes, output.shape, strict=True)) if has_rank else {}
        expected = layout.get_shape(
            {
                "S": actual.get("S") or 1,
                "B": batch_size,
                "T": self.spec.output_frame_count,
                "J": len(self.spec.joint_names),
            }
        )
        if output.shape == expected:
            return layout
        hint = "'output_layout' to the order of its axes, with S for a sample axis"
        if has_rank:
            wrong_axes = [
                axis for axis, size in zip(layout.axes, expected, strict=True) if actual[axis] != size
            ]
            if sorted(output.shape) != sorted(expected) and set(wrong_axes) <= set(_AXIS_HINTS):
                hint = ", and ".join(_AXIS_HINTS[axis] for axis in wrong_axes)
        raise InputError(
            f"the model returned a forecast of shape {tuple(output.shape)}; expected {expected}, "
            f"which is {layout}. In the description, set {hint}."
        )

    @contextlib.contextmanager
    def explain_model_errors(self, model_input: Tensor) -> Iterator[None]:
        """Turn an exception of a call of the model into an `InputError` that describes `model_input`."""
        try:
            yield
        except (BadHMPError, torch.OutOfMemoryError):
            raise
        except _SHAPE_ERRORS as error:
            raise InputError(
                f"the model raised {type(error).__name__} on an input of shape {tuple(model_input.shape)}, "
                f"which is {self._input_layout}: {' '.join(str(error).split()).rstrip('.')}. If it takes "
                "another shape, set 'input_layout', 'joints' or 'history' in its description."
            ) from error
