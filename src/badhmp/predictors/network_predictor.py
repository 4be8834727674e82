"""A trained `Network` as a `Predictor`."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from badhmp.motion import Layout, Positions
from badhmp.motion.heading import compute_heading
from badhmp.predictors.external.module_network import ModuleNetwork, get_dtype
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.network import Network
from badhmp.predictors.predictor import JointExpansion, Predictor

_MAX_ACTIVATIONS = {"cpu": 1 << 20, "cuda": 1 << 24}
"""Limit on the size of one layer's output. On a CPU, an output of that size stays in the cache."""


class _LocalFramePredictor(Predictor):
    """Runs a network on the predicted joints, in the local frame of each history."""

    differentiable = True
    is_equivariant = True

    def __init__(self, network: Network, layout: Layout, hardware: Hardware) -> None:
        self.layout = layout
        self.max_batch_size = max(1, _MAX_ACTIVATIONS[hardware.device.type] // network.activations)
        self._forecaster = network.forecaster(hardware.dtype)
        self._expansion = JointExpansion(layout, hardware.device)

    def forecast_batch(self, history: Tensor) -> Tensor:
        if not (heading := compute_heading(history, self.layout)):
            return self._forecast_local(history)
        return heading.to_world(self._forecast_local(heading.to_local(history)))

    def _forecast_local(self, history: Tensor) -> Tensor:
        nodes = self._expansion.select_predicted(history).flatten(2)
        return self._expansion.expand_forecast(history, self._forecaster(nodes).unflatten(2, (-1, 3)))

    def disable_gradients(self) -> AbstractContextManager[object]:
        # Other predictors cannot use it: a module may cache a tensor, which would then reject autograd.
        return torch.inference_mode()


class NetworkPredictor(Predictor):
    """Differentiable in the history only. It may fold the weights, so create a new one after training."""

    def __init__(
        self, network: Network, layout: Layout, hardware: Hardware, record: Mapping[str, Any] | None = None
    ) -> None:
        self.network = network.to(hardware.device).requires_grad_(False)
        self.layout, self.hardware = layout, hardware
        self.record = record or {}
        """The training record, if it is known."""
        self._predictor: Predictor
        if isinstance(network, ModuleNetwork):
            self._predictor = network.create_predictor()
            self.hardware = replace(hardware, dtype=get_dtype(network))
        else:
            self._predictor = _LocalFramePredictor(network, layout, hardware)
        self.max_batch_size = self._predictor.max_batch_size
        self.is_equivariant = self._predictor.is_equivariant

    @property
    def device(self) -> torch.device:
        return self.hardware.device

    @property
    def differentiable(self) -> bool:
        return self._predictor.differentiable

    def with_seed(self, seed: int) -> Self:
        if (seeded := self._predictor.with_seed(seed)) is self._predictor:
            return self
        predictor = copy.copy(self)
        predictor._predictor = seeded
        return predictor

    def describe_input(self) -> dict[str, Any]:
        return self._predictor.describe_input()

    def forecast_batch(self, history: Tensor) -> Tensor:
        return self._predictor.forecast_batch(history)

    def disable_gradients(self) -> AbstractContextManager[object]:
        return self._predictor.disable_gradients()

    @torch.no_grad()
    def extract_features(self, history: Positions) -> Tensor:
        """`Network.features` on the CPU. For an equivariant network, `history` must be in its local frame."""
        joints = list(self.network.get_joint_indices(self.layout.skeleton))
        nodes = torch.tensor(history.take(joints, axis=2), device=self.device).flatten(2)
        return torch.cat([self.network.features(chunk) for chunk in nodes.split(self.max_batch_size)]).cpu()
