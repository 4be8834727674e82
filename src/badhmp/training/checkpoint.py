"""Checkpoints: safetensors files whose metadata holds the architecture, layout and training record."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from badhmp import files
from badhmp.errors import InputError
from badhmp.motion import Layout
from badhmp.predictors import Architecture, Network, NetworkPredictor
from badhmp.predictors.external.module_network import ModuleNetwork
from badhmp.predictors.external.weights import copy_weights
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.limits import MAX_BYTES
from badhmp.predictors.registry import build_network
from badhmp.predictors.schemas import LayoutSchema
from badhmp.training.metadata import read_metadata

VERSION = 1
GUARD_PREFIX = "guard/"
"""Key prefix of the tensors of a guard that is saved with the model."""
_UNUSABLE = "is not a usable badhmp checkpoint"
_FACTORY_HINT = "For a module of your own, pass package.module:factory --weights FILE."


class _Header(msgspec.Struct):
    version: int
    architecture: dict[str, Any]
    """`Architecture` validates these. msgspec would ignore an unknown key of a dataclass."""
    layout: LayoutSchema
    record: dict[str, Any]
    description: dict[str, Any] | None = None
    """Present if the tensors are the state dictionary of a user's module."""


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    layout: Layout
    record: Mapping[str, Any]
    """The training record. A repaired model's is partial."""

    @classmethod
    def from_predictor(cls, predictor: NetworkPredictor) -> Self:
        return cls(predictor.network, predictor.layout, predictor.record)

    def model(self, hardware: Hardware) -> NetworkPredictor:
        return NetworkPredictor(self.network, self.layout, hardware, self.record)


def _get_stored_module(network: Network) -> torch.nn.Module:
    return network.module if isinstance(network, ModuleNetwork) else network


def encode_checkpoint(checkpoint: Checkpoint, guard: Mapping[str, torch.Tensor] | None = None) -> bytes:
    network = checkpoint.network
    header = {
        "version": VERSION,
        "architecture": asdict(network.architecture),
        "layout": checkpoint.layout.to_dict(),
        "record": checkpoint.record,
    }
    if isinstance(network, ModuleNetwork):
        header["description"] = network.spec.to_dict()
    weights = copy_weights(_get_stored_module(network))
    return save({**weights, **(guard or {})}, {"badhmp": json.dumps(header)})


def _decode_content(content: bytes, name: files.StrPath) -> tuple[_Header, dict[str, torch.Tensor]]:
    try:
        weights = {key: value for key, value in load(content).items() if not key.startswith(GUARD_PREFIX)}
    except SafetensorError as error:
        raise InputError(f"{name}: is truncated, or is not a safetensors file ({error}).") from None
    error_prefix = f"{name}: {_UNUSABLE}"
    if (header_json := read_metadata(content).get("badhmp")) is None:
        raise InputError(f"{error_prefix}: its metadata lacks the key 'badhmp'. {_FACTORY_HINT}")
    return files.decode_versioned(header_json, _Header, error_prefix, VERSION), weights


def decode_record(content: bytes, name: files.StrPath) -> dict[str, Any]:
    """The training record, without building the network."""
    return _decode_content(content, name)[0].record


def decode_checkpoint(
    content: bytes, name: files.StrPath, create_network: Callable[[], Network] | None = None
) -> Checkpoint:
    """The checkpoint of a module needs `create_network`, since a file never names code to import."""
    header, weights = _decode_content(content, name)
    if header.description is not None and create_network is None:
        raise InputError(f"{name}: holds the weights of a module, but not its code. {_FACTORY_HINT}")
    weight_count = sum(tensor.numel() for tensor in weights.values())
    try:
        layout = header.layout.to_layout()
        network = (
            create_network()
            if create_network and header.description is not None
            else build_network(Architecture(**header.architecture), layout, stored_weight_count=weight_count)
        )
        _get_stored_module(network).load_state_dict(weights)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f"{name}: {_UNUSABLE}: {' '.join(str(error).split())}") from None
    # A module's buffer can be infinite by design, as an attention mask is.
    finite_tensors = network.parameters() if isinstance(network, ModuleNetwork) else weights.values()
    if not all(torch.isfinite(tensor).all() for tensor in finite_tensors):
        raise InputError(f"{name}: its weights contain NaN or infinity.")
    return Checkpoint(network, layout, header.record)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: is larger than the limit of {MAX_BYTES >> 30} GiB for a checkpoint.")


def read_checkpoint(path: Path) -> Checkpoint:
    check_file(path)
    return decode_checkpoint(path.read_bytes(), path)
