"""The tensors that an external model takes and returns, and an ONNX graph that has the same ones."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import numpy as np
import torch
from numpy.typing import ArrayLike

from badhmp.motion import Layout, Positions
from badhmp.motion.inference import build_conversion_matrix
from badhmp.predictors.external.array import ArrayPredictor
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.tensor_layout import DEFAULT_LAYOUT, FLAT_LAYOUT, TensorLayout

_Dtype = Literal["float16", "float32", "float64"]
_ONNX_DTYPES: dict[str, _Dtype] = {"tensor(float16)": "float16", "tensor(double)": "float64"}
_NETWORK_PREFIX = "badhmp/"


class ModelInterface(msgspec.Struct, frozen=True):
    """A repaired checkpoint's record stores it under `interface`."""

    description: dict[str, Any]
    sample_count: int = 1
    """The size of the output's axis S, if it has one."""
    input_name: str = "history"
    output_name: str = "forecast"
    input_dtype: _Dtype = "float32"
    output_dtype: _Dtype = "float32"

    @classmethod
    def from_predictor(cls, predictor: ArrayPredictor, histories: Positions, onnx_path: Path | None) -> Self:
        """One call shows the output's shape. Only `onnx_path` gives the tensors' names and data types."""
        spec, model_input = predictor.spec, predictor.converter.encode_history(torch.tensor(histories))
        shape, fields = np.shape(predictor.function(model_input.numpy())), dict[str, Any]()
        axes = TensorLayout.parse(spec.output_layout or spec.input_layout).axes
        if len(shape) != len(axes):  # Without `output_layout`, either of these two may stand for the other.
            spec = replace(spec, output_layout=FLAT_LAYOUT if len(shape) == 3 else DEFAULT_LAYOUT)
        elif "S" in axes:
            fields["sample_count"] = shape[axes.index("S")]
        if onnx_path:
            runtime = importlib.import_module("onnxruntime")
            session = runtime.InferenceSession(str(onnx_path), providers=["CPUExecutionProvider"])
            for role, tensor in (("input", session.get_inputs()[0]), ("output", session.get_outputs()[0])):
                fields[f"{role}_name"] = tensor.name
                fields[f"{role}_dtype"] = _ONNX_DTYPES.get(tensor.type, "float32")
        return cls(spec.to_dict(), **fields)

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_dict(self.description)

    def needs_description(self, layout: Layout) -> bool:
        """Whether an ONNX file's metadata, which holds only `layout`, would misdescribe these tensors."""
        return self.spec.to_dict() != ModelSpec(layout).to_dict()


class _GraphBuilder:
    def __init__(self) -> None:
        self.onnx = importlib.import_module("onnx")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def get_element_type(self, dtype: str) -> int:
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_node(self, operator: str, *inputs: str | ArrayLike, output: str = "", **attributes: Any) -> str:
        """Each input is a tensor's name or a constant. Returns the name of the output."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = output or f"{_NETWORK_PREFIX}interface/node{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def _add_constant(self, value: ArrayLike) -> str:
        name = f"{_NETWORK_PREFIX}interface/constant{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def describe_tensor(self, name: str, dtype: str, axes: Sequence[str], shape: Sequence[int]) -> Any:
        sizes = ["batch" if axis == "B" else size for axis, size in zip(axes, shape, strict=True)]
        return self.onnx.helper.make_tensor_value_info(name, self.get_element_type(dtype), sizes)


def _get_canonical_axes(tensor_layout: TensorLayout) -> list[str]:
    return [axis for axis in ("S", "B", "T", "J", "3J", "3") if axis in tensor_layout.axes]


def _add_input_nodes(builder: _GraphBuilder, interface: ModelInterface, layout: Layout, output: str) -> str:
    """Computes the network's input `output`. Returns the modelled joints' history, in mm with Y up."""
    spec, add_node = interface.spec, builder.add_node
    input_layout = TensorLayout.parse(spec.input_layout)
    order = [input_layout.axes.index(axis) for axis in _get_canonical_axes(input_layout)]
    tensor = add_node("Cast", interface.input_name, to=builder.get_element_type("float32"))
    tensor = add_node("Reshape", add_node("Transpose", tensor, perm=order), [0, 0, -1, 3])
    history = add_node("MatMul", tensor, build_conversion_matrix(spec.units, spec.up))
    # The network reads no joint that the input lacks, so any joint can be in its position.
    indices = {name: index for index, name in enumerate(spec.joint_names)}
    add_node(
        "Gather",
        history,
        [indices.get(name, 0) for name in layout.skeleton.joint_names],
        axis=2,
        output=output,
    )
    return history


def _add_output_nodes(
    builder: _GraphBuilder, interface: ModelInterface, layout: Layout, history: str, forecast: str
) -> None:
    spec, add_node = interface.spec, builder.add_node
    future = add_node(
        "Gather", forecast, list(map(layout.skeleton.joint_names.index, spec.joint_names)), axis=2
    )
    frames = add_node("Concat", add_node("Gather", history, [-1], axis=1), future, axis=1)
    # Index 0 is the last observed frame. A `step` beyond the future repeats the last forecast frame.
    indices = np.arange(spec.output_frame_count + 1).clip(max=layout.future)
    tensor = add_node("Gather", frames, indices[1:], axis=1)
    if spec.output != "positions":
        origins = indices[:-1] if spec.output == "velocities" else indices[:1]
        tensor = add_node("Sub", tensor, add_node("Gather", frames, origins, axis=1))
    tensor = add_node("MatMul", tensor, np.linalg.inv(build_conversion_matrix(spec.units, spec.up)))
    output_layout = TensorLayout.parse(spec.output_layout or spec.input_layout)
    axes = _get_canonical_axes(output_layout)
    if "3J" in axes:
        tensor = add_node("Reshape", tensor, [0, 0, -1])
    if "S" in axes:
        tensor = add_node("Expand", tensor, [interface.sample_count] + [1] * (len(axes) - 1))
    tensor = add_node("Transpose", tensor, perm=list(map(axes.index, output_layout.axes)))
    add_node(
        "Cast", tensor, to=builder.get_element_type(interface.output_dtype), output=interface.output_name
    )


def apply_interface(content: bytes, layout: Layout, interface: ModelInterface) -> bytes:
    """Convert a result of `export_onnx` for a network with `layout` into a file with `interface`."""
    builder, spec = _GraphBuilder(), interface.spec
    model = builder.onnx.compose.add_prefix(
        builder.onnx.load_from_string(content), _NETWORK_PREFIX, rename_functions=False
    )
    graph = model.graph
    history = _add_input_nodes(builder, interface, layout, graph.input[0].name)
    builder.nodes += list(graph.node)
    _add_output_nodes(builder, interface, layout, history, graph.output[0].name)

    def describe_tensor(name: str, dtype: str, layout_text: str, frame_count: int) -> Any:
        tensor_layout = TensorLayout.parse(layout_text)
        sizes = {"S": interface.sample_count, "B": 1, "T": frame_count, "J": len(spec.joint_names)}
        return builder.describe_tensor(name, dtype, tensor_layout.axes, tensor_layout.get_shape(sizes))

    output_layout = spec.output_layout or spec.input_layout
    inputs = [describe_tensor(interface.input_name, interface.input_dtype, spec.input_layout, layout.history)]
    outputs = [
        describe_tensor(interface.output_name, interface.output_dtype, output_layout, spec.output_frame_count)
    ]
    initializers = [*graph.initializer, *builder.constants]
    graph.CopyFrom(builder.onnx.helper.make_graph(builder.nodes, graph.name, inputs, outputs, initializers))
    if interface.needs_description(layout):
        model.ClearField("metadata_props")
    converted: bytes = model.SerializeToString()
    return converted
