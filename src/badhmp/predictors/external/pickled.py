"""The checkpoints of the authors' LTD, HRI and siMLPe. Only tensors and plain values are unpickled."""

import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from badhmp.errors import InputError, prefix_errors
from badhmp.motion import Layout
from badhmp.predictors import Architecture, Network, build_network
from badhmp.predictors.external.legacy import build_object_error, read_legacy_weights, select_state_dict
from badhmp.predictors.external.model_spec import read_sidecar_description
from badhmp.predictors.external.state_dict import convert_state_dict
from badhmp.predictors.external.window import CheckpointSpecSchema, resolve_window

_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    *((_NUMPY_SCALAR, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(type_code)) for type_code in ("f2", "f4", "f8", "i4", "i8", "?")),
]
"""The authors store their latest error with the weights, as a NumPy scalar."""
_MAX_EXPANSION = 4
"""Limit on uncompressed bytes, and on tensor elements, per byte of the file. `torch.save` needs 1."""


def _check_expansion(path: Path, declared_count: int, unit: str) -> None:
    if declared_count > _MAX_EXPANSION * (byte_count := path.stat().st_size) + (1 << 20):
        raise InputError(
            f"declares {declared_count:,} {unit} in {byte_count:,} bytes, "
            f"past the limit of {_MAX_EXPANSION} per byte."
        )


def _read_zipped_weights(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        _check_expansion(path, sum(member.file_size for member in archive.infolist()), "uncompressed bytes")
    with torch.serialization.safe_globals(_SAFE_GLOBALS), warnings.catch_warnings(action="ignore"):
        return select_state_dict(torch.load(path, map_location="cpu", weights_only=True))


def read_pickled_weights(path: Path) -> dict[str, Tensor]:
    try:
        weights = (
            _read_zipped_weights(path) if zipfile.is_zipfile(path) else read_legacy_weights(path.read_bytes())
        )
    except InputError:
        raise
    except Exception as error:  # A corrupt pickle can raise any exception.
        if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise build_object_error(match[1]) from None
        raise InputError("is truncated, or is not a safetensors, ONNX or PyTorch weights file.") from None
    if not isinstance(weights, Mapping) or not all(torch.is_tensor(value) for value in weights.values()):
        raise InputError("contains no state_dict of tensors.")
    return {str(key).removeprefix("module."): value for key, value in weights.items()}


def _infer_architecture(weights: Mapping[str, Tensor]) -> tuple[Architecture, int]:
    """The architecture fields that the tensor shapes determine, and the node count."""

    def get_shape(expected_key: str) -> torch.Size:
        shapes = [
            tensor.shape
            for key, tensor in weights.items()
            if re.sub(r"motion_(mlp|transformer)\.\w+\.0\.", "", key) == expected_key and tensor.ndim == 2
        ]
        if not shapes:
            raise InputError(
                f"lacks the key {expected_key!r}. "
                "Only LTD, HRI and siMLPe load directly: export others to ONNX."
            )
        return shapes[0]

    block_count = len(
        {match[1] for key in weights if (match := re.search(r"(?:gcbs|mlps|transformer)\.(\d+)\.", key))}
    )
    if any(key.startswith("motion_") for key in weights):
        (width, node_count), length = get_shape("motion_fc_in.weight"), get_shape("fc0.fc.weight")[0]
        return Architecture(
            "simlpe", width, block_count, length, 0.0, length, output_scale=1000.0
        ), node_count
    prefix = "gcn." * any(key.startswith(("gcn.", "convQ.")) for key in weights)
    (input_size, width), node_count = get_shape(f"{prefix}gc1.weight"), get_shape(f"{prefix}gc1.att")[0]
    if prefix:
        return Architecture("hri", width, block_count, input_size // 2, 0.3, 10), node_count
    return Architecture("ltd", width, block_count, input_size), node_count


def read_pickled_checkpoint(path: Path) -> tuple[Network, Layout]:
    description_path, description = read_sidecar_description(path, CheckpointSpecSchema)
    with prefix_errors(path):
        weights = read_pickled_weights(path)
        # A view with stride 0 has any number of elements in a storage of one.
        weight_count = sum(tensor.numel() for tensor in weights.values())
        _check_expansion(path, weight_count, "weights")
        architecture, layout = resolve_window(
            path, *_infer_architecture(weights), description_path, description
        )
        network = build_network(architecture, layout, stored_weight_count=weight_count)
        state = convert_state_dict(network, weights)
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise InputError("its weights contain NaN or infinity.")
        network.load_state_dict(state)
    return network, layout
