"""A user's factory of modules as the model of a job."""

import functools
import inspect
import json
import pickle
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from badhmp.code_hash import hash_factory
from badhmp.datasets import Dataset
from badhmp.errors import InputError, prefix_errors
from badhmp.motion import Layout
from badhmp.motion.joint_names import match_joints
from badhmp.predictors import NETWORKS, Network, ZeroVelocity
from badhmp.predictors.external.factory import ModuleFactory, build_module
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.module_network import ModuleNetwork, copy_module, get_dtype
from badhmp.predictors.external.sampling import seed_global_generators
from badhmp.predictors.retarget import retarget_predictor
from badhmp.training.checkpoint import Checkpoint, decode_checkpoint, encode_checkpoint

_CPU = torch.device("cpu")


def _format_argument(value: object) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_format_argument, value))}]"
    if value is None or isinstance(value, str | int | float | torch.dtype):
        return repr(value)
    return str(getattr(value, "__name__", type(value).__name__))


def format_factory_name(factory: ModuleFactory) -> str:
    """Such as `Gru`, or `Gru(width=32)` for a `functools.partial`. It is never a built-in model's name."""
    if isinstance(factory, functools.partial):
        arguments = [_format_argument(value) for value in factory.args]
        arguments += [f"{key}={_format_argument(factory.keywords[key])}" for key in sorted(factory.keywords)]
        return f"{_format_argument(factory.func)}({', '.join(arguments)})"
    name = _format_argument(factory)
    return f"{name}()" if name in NETWORKS else name


def match_spec(spec: ModelSpec, layout: Layout, name: str, data_name: str) -> ModelSpec:
    """The spec that gives the module of `spec` its input from windows of `layout`."""
    model_layout = spec.layout
    if layout.has_root_motion and not model_layout.has_root_motion:
        raise InputError(
            f"{name} is described with root 'removed', but {data_name} has root motion. "
            "Set the description's root to 'world', or train on data without root motion."
        )
    predictor = ZeroVelocity(model_layout)
    if retarget_predictor(predictor, layout, name, data_name) is predictor:
        return replace(spec, layout=layout)
    model_skeleton, data_skeleton = model_layout.skeleton, layout.skeleton
    matches = dict(zip(model_skeleton.joint_names, match_joints(model_skeleton, data_skeleton), strict=True))
    if missing := [joint for joint in spec.joint_names if matches[joint] is None]:
        hint = f" No joint matches the model's {', '.join(missing)}."
        raise model_skeleton.build_mismatch_error(data_skeleton, name, data_name, hint)
    joints = [index for joint in spec.joint_names if (index := matches[joint]) is not None]
    return replace(
        spec,
        layout=layout,
        units=spec.units * layout.convention.body_scale / model_layout.convention.body_scale,
        joints=tuple(data_skeleton.joint_names[index] for index in joints),
    )


def _build_seeded_module(
    factory: ModuleFactory, spec: ModelSpec, seed: int, device: torch.device = _CPU
) -> nn.Module:
    """`device` is the one whose generator is seeded too, for a factory that allocates there."""
    with seed_global_generators(seed, device):
        # A copy, since a factory may return or contain a module that the caller or another job holds.
        module = copy_module(build_module(factory, spec.layout))
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            history = np.zeros((2, spec.layout.history, len(spec.layout.skeleton), 3), np.float32)
            ModulePredictor(module, spec).with_seed(seed).forecast(history)
    return module


@dataclass(frozen=True, eq=False)
class FactoryModel:
    """Jobs poison, train and score in the data's layout, so that they are comparable with built-in models."""

    name: str
    factory: ModuleFactory | bytes
    """Bytes are the factory as the driver pickled it for a Ray worker."""
    spec: ModelSpec
    """The user's description. The factory receives its layout, and checkpoints store it."""
    data_spec: ModelSpec
    """The same input and output, in terms of the data's skeleton."""
    code_hash: str
    """Of the factory's code and arguments, and of `spec`."""
    parameter_count: int
    dtype: torch.dtype

    @classmethod
    def from_factory(
        cls, factory: ModuleFactory, spec: ModelSpec | None, dataset: Dataset, name: str | None = None
    ) -> Self:
        """Builds one module, so that an unusable factory fails before any output is written."""
        label = name or format_factory_name(factory)
        # Without a description the layout is the data's, which the fingerprint covers already.
        code_hash = hash_factory(factory, [json.dumps(spec.to_dict()) if spec else None])
        data_spec = match_spec(spec, dataset.layout, label, dataset.name) if spec else None
        spec = spec or ModelSpec(dataset.layout)
        with prefix_errors(label):
            module = _build_seeded_module(factory, spec, 0)
        if name is None and inspect.isfunction(factory) and factory.__name__ == "<lambda>":
            label = format_factory_name(type(module))
        network = ModuleNetwork(module, spec, label)
        parameter_count = sum(parameter.numel() for parameter in network.parameters())
        return cls(label, factory, spec, data_spec or spec, code_hash, parameter_count, get_dtype(module))

    def _load_factory(self) -> ModuleFactory:
        if not isinstance(self.factory, bytes):
            return self.factory
        try:
            factory: ModuleFactory = pickle.loads(self.factory)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"{self.name}: cannot be loaded on a Ray worker ({error}). "
                "Install the packages that it imports on every node."
            ) from None
        return factory

    def build_network(self, seed: int = 0, device: torch.device = _CPU) -> ModuleNetwork:
        module = _build_seeded_module(self._load_factory(), self.spec, seed, device)
        return ModuleNetwork(module, self.data_spec, self.name)

    def get_settings(self) -> dict[str, Any]:
        """The fields of a training record that are specific to a module."""
        return {
            "architecture": {"model": self.name, "parameter_count": self.parameter_count},
            "description": self.spec.to_dict(),
            "predictor_hash": self.code_hash,
        }

    def encode_checkpoint(self, network: Network, record: dict[str, Any]) -> bytes:
        module = _build_seeded_module(self._load_factory(), self.spec, 0)
        described = ModuleNetwork(module, self.spec, self.name)
        described.load_state_dict(network.state_dict())
        return encode_checkpoint(Checkpoint(described, self.spec.layout, record))


def decode_model(content: bytes, name: str, factory_model: FactoryModel | None) -> Checkpoint:
    """The output of a `TrainingJob`, in the layout of its data."""
    if factory_model is None:
        return decode_checkpoint(content, name)
    checkpoint = decode_checkpoint(content, name, factory_model.build_network)
    return replace(checkpoint, layout=factory_model.data_spec.layout)
