"""What identifies a model in a result: its name, the hash of its weights, its input and its device."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from badhmp.predictors import NetworkPredictor, Predictor, ZeroVelocity
from badhmp.predictors.external.array import ArrayPredictor
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.module_network import ModuleNetwork, get_dtype
from badhmp.predictors.external.weights import hash_weights
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.retarget import RetargetedPredictor


class ModelFile(NamedTuple):
    name: str
    sha256: str


_MODEL_FILES: WeakKeyDictionary[Predictor, ModelFile] = WeakKeyDictionary()
"""The file of each loaded predictor whose weights cannot change afterwards."""


def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def register_model_file(predictor: Predictor, path: Path) -> None:
    _MODEL_FILES[predictor] = ModelFile(path.name, hash_file(path))


def get_base_predictor(predictor: Predictor) -> Predictor:
    """The model in its own layout."""
    return predictor.base_predictor if isinstance(predictor, RetargetedPredictor) else predictor


def _unwrap_model(model: object) -> object:
    """The user's module, function or object inside badhmp's adapters, or the `ModelFile` of a loaded one."""
    match model:
        case NetworkPredictor() | ArrayPredictor() if model in _MODEL_FILES:
            return _MODEL_FILES[model]
        case RetargetedPredictor():
            return _unwrap_model(model.base_predictor)
        case ModulePredictor() | ModuleNetwork():
            return model.module
        case NetworkPredictor():
            return _unwrap_model(model.network)
        case ArrayPredictor():
            return _unwrap_model(model.function)
    owner = getattr(model, "__self__", None)
    return (
        _unwrap_model(owner)
        if isinstance(owner, Predictor | nn.Module) or hasattr(owner, "layout")
        else model
    )


def get_model_name(model: object) -> str:
    match model := _unwrap_model(model):
        case ModelFile():
            return model.name
        case nn.DataParallel() | nn.parallel.DistributedDataParallel():
            return get_model_name(model.module)
        case ZeroVelocity():
            return "zero-velocity"
        case torch.jit.ScriptModule():
            return str(model.original_name)
    model = getattr(model, "_orig_mod", model)  # The module inside `torch.compile`.
    return str(getattr(model, "__name__", type(model).__name__))


def identify_weights(predictor: Predictor) -> dict[str, str | None]:
    """The keys `model_hash` and `weights_source` of a predictor object."""
    match model := _unwrap_model(predictor):
        case ModelFile():
            return {"model_hash": model.sha256, "weights_source": "file"}
        case nn.Module():
            try:
                return {"model_hash": hash_weights(model), "weights_source": "module"}
            except (ValueError, RuntimeError):  # Its state is not dense tensors, as after quantization.
                return {"model_hash": None, "weights_source": "module"}
    return {"model_hash": None, "weights_source": "none"}


def describe_device(predictor: Predictor) -> dict[str, str]:
    """Where `predictor` runs, which for a caller's module or a function can differ from `device`."""
    if isinstance(predictor, NetworkPredictor):
        return predictor.hardware.describe()
    dtype = get_dtype(predictor.module) if isinstance(predictor, ModulePredictor) else torch.float32
    description = Hardware(predictor.device, dtype).describe()
    if predictor.device.type not in ("cpu", "cuda"):
        description["name"] = str(predictor.device)
    return description


def describe_model(predictor: Predictor) -> dict[str, Any]:
    """The keys `model_input` and `device`."""
    predictor = get_base_predictor(predictor)
    return {"model_input": predictor.describe_input(), "device": describe_device(predictor)}
