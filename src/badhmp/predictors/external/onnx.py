"""ONNX import and export. An exported file stores its layout, so it needs no description."""

import importlib
import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from badhmp import files
from badhmp.errors import BadHMPError, InputError, prefix_errors
from badhmp.motion import Positions
from badhmp.predictors.external.array import ArrayPredictor
from badhmp.predictors.external.model_spec import (
    EXAMPLE_SPEC,
    ModelSpec,
    ModelSpecSchema,
    read_sidecar_description,
)
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.sampling import average_samples
from badhmp.predictors.external.tensor_layout import DEFAULT_LAYOUT, FLAT_LAYOUT
from badhmp.predictors.network_predictor import NetworkPredictor
from badhmp.predictors.schemas import LayoutSchema

VERSION = 1
_MAX_BATCH_SIZE = 4096
_INPUT_DTYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(float16)": np.float16}


class _Metadata(msgspec.Struct):
    version: int
    layout: LayoutSchema


def _import_optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise BadHMPError(
            "ONNX needs more packages. Install badhmp with the extra: pip install '.[onnx]'."
        ) from None


def _call_runtime(function: Any, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except Exception as error:  # The runtime's errors have no common base class.
        raise InputError(f"ONNX Runtime cannot run it: {' '.join(str(error).split())}") from None


def _read_model_spec(session: Any, path: Path) -> ModelSpec:
    if metadata_json := session.get_modelmeta().custom_metadata_map.get("badhmp"):
        with prefix_errors(name := "'badhmp' metadata"):
            return ModelSpec(
                files.decode_versioned(metadata_json, _Metadata, name, VERSION).layout.to_layout()
            )
    sidecar_path, sidecar = read_sidecar_description(path, ModelSpecSchema)
    if sidecar is None:
        raise InputError(f"has no layout metadata. Describe it in {sidecar_path}, like this: {EXAMPLE_SPEC}")
    with prefix_errors(sidecar_path):
        return sidecar.to_spec()


def _complete_spec(spec: ModelSpec, input_shape: list[Any]) -> ModelSpec:
    """The input's declared shape shows if joints are flattened, and if only the predicted ones are taken."""
    if spec.input_layout == DEFAULT_LAYOUT and len(input_shape) == 3:
        spec = replace(spec, input_layout=FLAT_LAYOUT)
    if len(axes := spec.input_layout.split(",")) != len(input_shape):
        raise InputError(
            f"its input has shape {tuple(input_shape)}, which is not {spec.input_layout}. "
            "Set 'input_layout' in its description."
        )
    skeleton, sizes = spec.layout.skeleton, dict(zip(axes, input_shape, strict=True))
    names = tuple(skeleton.joint_names[joint] for joint in skeleton.predicted_joints)
    takes_predicted = sizes.get("J") == len(names) or sizes.get("3J") == 3 * len(names)
    if spec.joints is None and takes_predicted and len(names) < len(skeleton):
        return replace(spec, joints=names)
    return spec


def read_onnx(path: Path, content: bytes | None = None) -> ArrayPredictor:
    """The model has one input, and its first output is the forecast."""
    runtime = _import_optional("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    with prefix_errors(path):
        session = _call_runtime(
            runtime.InferenceSession, content or str(path), options, ["CPUExecutionProvider"]
        )
        spec, inputs = _read_model_spec(session, path), session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) not in (3, 4) or inputs[0].type not in _INPUT_DTYPES:
            raise InputError(
                "must have one float input, (batch, history, joints, 3) or (batch, history, 3 × joints)."
            )
        (model_input,) = inputs
        spec = _complete_spec(spec, model_input.shape)
    input_batch_axis = spec.input_layout.split(",").index("B")
    output_batch_axis = (spec.output_layout or spec.input_layout).split(",").index("B")
    batch_dimension = model_input.shape[input_batch_axis]
    fixed_batch_size = batch_dimension if isinstance(batch_dimension, int) and batch_dimension > 0 else None
    if fixed_batch_size and fixed_batch_size > _MAX_BATCH_SIZE:
        raise InputError(
            f"{path}: its fixed batch size is {fixed_batch_size:,}, past the limit of {_MAX_BATCH_SIZE:,}."
        )

    def run_chunk(chunk: Positions) -> Any:
        feed: dict[str, Any] = {model_input.name: chunk.astype(_INPUT_DTYPES[model_input.type], copy=False)}
        with prefix_errors(path):
            return _call_runtime(session.run, None, feed)[0]

    def run_session(history: Positions) -> Any:
        if not fixed_batch_size:
            return run_chunk(history)
        # The last chunk is padded with repeated windows.
        batch_size = history.shape[input_batch_axis]
        chunks = np.arange(-(-batch_size // fixed_batch_size) * fixed_batch_size).reshape(
            -1, fixed_batch_size
        )
        outputs = [run_chunk(history.take(indices, input_batch_axis, mode="wrap")) for indices in chunks]
        return np.concatenate(outputs, output_batch_axis).take(range(batch_size), output_batch_axis)

    return ArrayPredictor(run_session, spec)


class _ExportModule(torch.nn.Module):
    def __init__(self, predictor: NetworkPredictor | ModulePredictor) -> None:
        super().__init__()
        self.network = predictor.module if isinstance(predictor, ModulePredictor) else predictor.network
        self.predictor = predictor

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        if isinstance(self.predictor, ModulePredictor):
            return average_samples(self.predictor.sample_forecasts(history))
        return self.predictor.forecast_batch(history)


def _describe_root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def export_onnx(predictor: NetworkPredictor | ModulePredictor) -> bytes:
    """One file, from `history` to `forecast`, both `(batch, frames, joints, 3)` in mm with Y up.

    `predictor` must be deterministic and on the CPU. Its module is put in evaluation mode.
    """
    _import_optional("onnxscript")
    layout = predictor.layout
    example = torch.ones(3, layout.history, len(layout.skeleton), 3)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _ExportModule(predictor).eval(),
                (example,),
                input_names=["history"],
                output_names=["forecast"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(f"PyTorch cannot export it: {_describe_root_cause(error)}") from error
    assert program is not None
    proto = program.model_proto
    # If the traced code fixes the batch size, the exporter does so too, without an error.
    if proto.graph.input[0].type.tensor_type.shape.dim[0].HasField("dim_value"):
        raise InputError(
            "PyTorch cannot export it with a dynamic batch size, since its code needs that size as a Python "
            "integer. Replace len(x) with x.shape[0], and remove any loop over the batch."
        )
    # The exporter stores each node's stack trace, which contains local file paths.
    for element in (
        proto.graph,
        *proto.graph.node,
        *proto.graph.input,
        *proto.graph.output,
        *proto.graph.value_info,
        *proto.graph.initializer,
    ):
        element.ClearField("metadata_props")
    proto.metadata_props.add(key="badhmp", value=json.dumps({"version": VERSION, "layout": layout.to_dict()}))
    content: bytes = proto.SerializeToString()
    return content
