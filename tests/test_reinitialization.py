"""Re-initialization of a user's module."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from badhmp.defences.repair.reinitialization import reinitialize_network
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.module_network import ModuleNetwork

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")

WIDTH = 128
KEPT_PREFIXES = ("frozen.", "custom.basis")


class CustomLayer(nn.Module):
    """Has bare parameters, a running mean, a constant buffer, and a reset that misses or rescales them."""

    def __init__(self):
        super().__init__()
        self.matrix, self.gain = nn.Parameter(torch.randn(WIDTH, WIDTH) / 11), nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("center", torch.zeros(WIDTH))
        self.register_buffer("basis", torch.randn(WIDTH))

    def reset_parameters(self):
        self.matrix = nn.Parameter(0.5 * self.matrix)
        self.basis.normal_(std=random.uniform(1, 2) + np.random.rand())

    def _reset_parameters(self, scale):
        raise AssertionError("has a required argument")

    def forward(self, features):
        if self.training:
            self.center.lerp_(features.detach().mean(0), 0.001)
        return (features - self.center) @ self.matrix * self.gain + self.basis


class Model(nn.Module):
    def __init__(self):
        super().__init__()

        def build_linear(width=WIDTH):
            return nn.Linear(WIDTH, width)

        self.frozen = nn.Sequential(nn.Linear(66, WIDTH), nn.BatchNorm1d(WIDTH)).requires_grad_(False)
        self.custom, self.attention = CustomLayer(), nn.MultiheadAttention(WIDTH, 2)
        self.layers = nn.Sequential(
            build_linear(),
            build_linear(),
            nn.BatchNorm1d(WIDTH),
            nn.utils.weight_norm(build_linear()),
            parametrizations.weight_norm(build_linear()),
            parametrizations.spectral_norm(build_linear()),
            parametrize.register_parametrization(build_linear(), "weight", nn.Tanh()),
            parametrizations.orthogonal(build_linear(66)),
        )
        self.layers[1].weight = self.layers[0].weight

    def forward(self, history):
        features = self.custom(self.frozen(history[:, -1].flatten(1) / 1000))
        features = self.attention(features, features, features)[0]
        return history[:, -1:] + self.layers(features).view(-1, 1, 22, 3).expand(-1, 25, -1, -1)


@pytest.fixture(scope="module")
def network(builtin):
    torch.manual_seed(0)
    module = Model()
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point() and not name.startswith("layers.7.parametrizations"):
                tensor.add_(0.05 * torch.randn_like(tensor))
    return ModuleNetwork(module, ModelSpec(builtin.layout), "model")


def test_no_learned_tensor_correlates_with_its_previous_value(network, builtin):
    old_state = copy.deepcopy(network.module.state_dict())
    generator_states = (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate())
    student, kept_count = reinitialize_network(network, builtin.train[:800:100], 1)
    assert generator_states == (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    )
    assert all(value.equal(old_state[name]) for name, value in network.module.state_dict().items())

    for name, new in student.module.state_dict().items():
        old = old_state[name]
        if name.startswith(KEPT_PREFIXES):
            assert new.equal(old), name
        elif new.numel() > 1 and name != "layers.7.parametrizations.weight.original":  # Always -I at first.
            covariance = ((new - new.mean()) * (old - old.mean())).mean()
            assert abs(covariance) <= 4 / new.numel() ** 0.5 * new.std() * old.std(), name
    assert kept_count == (66 + 1 + 4 + 1) * WIDTH + 1

    module = student.module
    assert module.layers[1].weight is module.layers[0].weight
    assert module.layers[2].running_var.equal(torch.ones(WIDTH))
    assert float(module.custom.gain.detach().mean()) == pytest.approx(1, abs=0.01)
    orthogonal = module.layers[7].weight
    assert torch.allclose(orthogonal @ orthogonal.T, torch.eye(66), atol=1e-4)


def test_seed_determines_new_weights(builtin):
    class Drift(nn.Module):
        def __init__(self):
            super().__init__()
            self.velocity, self.layer = nn.Parameter(torch.randn(25, 22, 3)), nn.Linear(3, 3)

        def forward(self, history):
            return history[:, -1:] + self.layer(self.velocity)

    network = ModuleNetwork(Drift(), ModelSpec(builtin.layout), "drift")
    first, repeated, other = (
        list(reinitialize_network(network, builtin.train[:2], seed)[0].parameters()) for seed in (1, 1, 2)
    )
    assert all(map(torch.equal, first, repeated)) and not any(map(torch.equal, first, other))
