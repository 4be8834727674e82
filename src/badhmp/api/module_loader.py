"""Builds a factory's module with its weights and its description."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from badhmp import files
from badhmp.api.model_provenance import hash_file
from badhmp.errors import InputError, prefix_errors
from badhmp.files import StrPath
from badhmp.motion import Layout
from badhmp.predictors.external.factory import build_module, import_factory
from badhmp.predictors.external.model_spec import ModelSpec, ModelSpecSchema, read_sidecar_description
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.module_network import get_dtype
from badhmp.predictors.external.weights import hash_weights, is_safetensors_file, load_weights, read_weights
from badhmp.predictors.hardware import Hardware
from badhmp.training import checkpoint
from badhmp.training.metadata import read_metadata

Description = StrPath | Mapping[str, Any] | ModelSpec
"""A description file, or its keys."""


class _Header(msgspec.Struct):
    """The keys of a checkpoint's header that apply to a module."""

    version: int = checkpoint.VERSION
    record: dict[str, Any] = {}
    description: dict[str, Any] | None = None


def _read_header(weights_path: Path) -> _Header:
    metadata = read_metadata(weights_path.read_bytes()) if is_safetensors_file(weights_path) else {}
    if "badhmp" not in metadata:
        return _Header()
    return files.decode_versioned(metadata["badhmp"], _Header, weights_path, checkpoint.VERSION)


def _find_description(weights_path: Path, header: _Header) -> ModelSpec | None:
    """The description in the sidecar file of `weights_path`, or in its `header`."""
    with prefix_errors(weights_path):
        stored_spec = None if header.description is None else ModelSpec.from_dict(header.description)
    sidecar_path, sidecar = read_sidecar_description(weights_path, ModelSpecSchema)
    if sidecar is None:
        return stored_spec
    with prefix_errors(sidecar_path):
        sidecar_spec = sidecar.to_spec()
    if stored_spec and stored_spec.to_dict() != sidecar_spec.to_dict():
        raise InputError(
            f"{sidecar_path}: differs from the description in the metadata of {weights_path}. "
            "Remove it, or pass it as --description."
        )
    return sidecar_spec


class ModuleLoader:
    """`spec` is None if there is no description. The module then takes the data's layout in mm with Y up."""

    def __init__(
        self,
        factory: Any,
        weights: StrPath | None,
        description: Description | None,
        device: str,
        precision: str,
    ) -> None:
        self.name: str = (
            factory if isinstance(factory, str) else getattr(factory, "__name__", type(factory).__name__)
        )
        self._hardware, self._precision = Hardware.resolve_first(device, precision), precision
        self.spec = None if description is None else ModelSpec.load(description)
        self._weights_path = None if weights is None else Path(weights)
        self.weights_hash: str | None = None
        """SHA-256 of the weights file, if there is one."""
        self.record: Mapping[str, Any] = {}
        """The training record, if badhmp wrote the weights file."""
        if path := self._weights_path:
            checkpoint.check_file(path)
            self._weights = {
                key: tensor
                for key, tensor in read_weights(path).items()
                if not key.startswith(checkpoint.GUARD_PREFIX)
            }
            header = _read_header(path)
            self.weights_hash, self.record = hash_file(path), header.record
            self.spec = self.spec or _find_description(path, header)
        self._factory = import_factory(factory) if isinstance(factory, str) else factory

    def _build_seeded(self, layout: Layout, seed: int) -> nn.Module:
        with torch.random.fork_rng(devices=[]), prefix_errors(self.name):
            torch.default_generator.manual_seed(seed)
            return build_module(self._factory, layout)

    def create_predictor(self, data_layout: Layout) -> ModulePredictor:
        spec = self.spec or ModelSpec(data_layout)
        module = self._build_seeded(spec.layout, 0)
        if self._weights_path:
            with prefix_errors(self._weights_path):
                load_weights(module, self._weights)
        elif hash_weights(module) != hash_weights(self._build_seeded(spec.layout, 1)):
            raise InputError(
                f"{self.name}: returns different weights on each call, so its module is untrained. "
                "Pass --weights FILE, or load the weights in the factory."
            )
        if self._precision != "auto" and (dtype := get_dtype(module)) != self._hardware.dtype:
            raise InputError(
                f"{self.name}: --precision {self._precision} does not apply, since a module runs in its own "
                f"data type, {str(dtype).removeprefix('torch.')}. Convert it in the factory."
            )
        return ModulePredictor(module.to(self._hardware.device), spec)
