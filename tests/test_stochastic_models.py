"""A stochastic model is scored by its mean over seeded samples."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import badhmp
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.guard.serialization import encode_guard
from badhmp.predictors.external.model_spec import ModelSpec
from tests.conftest import SHORT_DISTILLATION
from tests.test_descriptions import DESCRIPTION, generate_positions

NOISE_SOURCES = {
    "torch": torch.randn,
    "numpy": lambda shape: torch.from_numpy(np.random.normal(size=shape)).float(),
    "python": lambda shape: torch.full(shape, random.gauss()),
}


class NoisyModule(nn.Module):
    def __init__(self, sample_noise, scale=0.1, offset=0.0, future=5):
        super().__init__()
        self.sample_noise, self.scale, self.offset, self.future = sample_noise, scale, offset, future
        self.call_count = 0

    def forward(self, history):
        self.call_count += 1
        next_frames = (2 * history[:, -1:] - history[:, -2:-1]).expand(-1, self.future, -1, -1)
        return next_frames + self.offset + self.scale * self.sample_noise(next_frames.shape)


def seed_generators(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def draw_from_generators():
    return [sample_noise((1,)).item() for sample_noise in NOISE_SOURCES.values()]


@pytest.mark.parametrize("source", NOISE_SOURCES)
def test_mean_is_repeatable_and_keeps_random_state_and_gradient(source):
    seed_generators(1)
    expected_draws, history = draw_from_generators(), generate_positions(2, 6, 17).requires_grad_()
    predictor = badhmp.wrap(NoisyModule(NOISE_SOURCES[source]), DESCRIPTION | {"samples": 100})
    seed_generators(1)
    forecast = predictor(history)
    assert draw_from_generators() == expected_draws
    assert torch.equal(predictor(history), forecast)
    # One sample has a standard deviation of 100 mm, and a mean of 100 has 10 mm.
    assert 0 < (forecast - 2 * history[:, -1:] + history[:, -2:-1]).square().mean().sqrt() < 25
    (gradient,) = torch.autograd.grad(forecast.sum(), history)
    assert np.allclose(gradient[:, -1], 10, atol=1e-3) and predictor.differentiable


@pytest.mark.parametrize(
    ("sample_noise", "scale", "expected_counts"),
    [(torch.zeros, 1, [1, 2]), (torch.randn, 0, [16, 17]), (torch.randn, 1, [16, 32])],
    ids=["deterministic", "unused draws", "stochastic"],
)
def test_only_stochastic_model_is_called_repeatedly(sample_noise, scale, expected_counts):
    predictor = badhmp.wrap(module := NoisyModule(sample_noise, scale), DESCRIPTION)
    for expected_count in expected_counts:
        predictor(generate_positions(2, 6, 17))
        assert module.call_count == expected_count


def test_static_first_input_does_not_hide_noise_that_scales_with_velocity():
    def perturb_velocity(history):
        return history[:, 1:] + np.diff(history, axis=1) * random.gauss()

    predictor, history = badhmp.wrap(perturb_velocity, DESCRIPTION), generate_positions(6, 17)
    predictor.forecast(np.zeros((6, 17, 3)))
    assert np.array_equal(
        predictor.forecast(history), badhmp.wrap(perturb_velocity, DESCRIPTION).forecast(history)
    )


def test_saved_guard_loads_with_other_samples_but_not_with_another_model(small, tmp_path):
    def wrap_module(sample_noise, offset=0.0):
        return badhmp.wrap(NoisyModule(sample_noise, 40, offset, 25), ModelSpec(small.layout, samples=2))

    method = ReferenceGuard(distillation=SHORT_DISTILLATION)
    guard = badhmp.calibrate_guard(wrap_module(torch.randn), small, method=method)
    (path := tmp_path / "guard.safetensors").write_bytes(encode_guard(guard))
    for sample_noise in NOISE_SOURCES.values():  # Other samples, as another device draws.
        assert badhmp.load_guard(path, wrap_module(sample_noise)).layout == small.layout
    with pytest.raises(badhmp.InputError, match="calibrated for another model"):
        badhmp.load_guard(path, wrap_module(torch.randn, offset=40))
