"""Every predictor has the same tensor interface, which keeps gradients and the device."""

import contextlib
import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import badhmp
from badhmp.api.models import PredictorFactory
from badhmp.datasets import Windows
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.guard.serialization import encode_guard
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.setting import Setting
from badhmp.motion.bones import compute_bone_lengths
from badhmp.predictors import Architecture, ZeroVelocity, build_network
from badhmp.predictors.external.array import ArrayPredictor
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.retarget import retarget_predictor
from tests.conftest import SHORT_DISTILLATION, add_root_motion, build_short_search
from tests.simulated_device import simulate_device


class LinearModule(nn.Module):
    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.temporal = nn.Parameter(0.1 * torch.randn(25, 50, generator=generator))
        self.spatial = nn.Parameter(0.2 * torch.randn(66, 66, generator=generator))
        self.dropout = nn.Dropout(0.5)

    def predict_displacements(self, history):
        return (self.temporal @ (history - history[:, -1:]).flatten(2) @ self.spatial).unflatten(2, (-1, 3))

    def forward(self, history):
        return history[:, -1:] + self.dropout(self.predict_displacements(history))


class DetachedModule(LinearModule):
    def predict_displacements(self, history):
        return super().predict_displacements(history.detach())


class NumpyModule(LinearModule):
    def predict_displacements(self, history):
        return super().predict_displacements(torch.from_numpy(history.numpy()))


@pytest.fixture(scope="module")
def histories(small):
    return small.train[:6][:, :50]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_module_gets_its_units_axes_and_dtype(small, histories, dtype):
    class RisingModule(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("offset", torch.tensor([0, 0, 0.5], dtype=dtype))

        def forward(self, history):
            assert history.dtype == dtype
            return history[:, -25:].add_(self.offset)

    tensor = torch.from_numpy(histories.copy()).unflatten(0, (2, 3)).requires_grad_()
    forecast = ModulePredictor(RisingModule(), ModelSpec(small.layout, 1000, "z"))(tensor)
    assert (forecast.shape, forecast.dtype) == ((2, 3, 25, 22, 3), torch.float32)
    assert np.allclose(forecast.detach().flatten(0, 1), histories[:, -25:] + [0, 500, 0], atol=1e-3)
    (gradient,) = torch.autograd.grad(forecast.sum(), tensor)
    assert np.allclose(gradient[0, 0, :, 0, 0], [0] * 25 + [1] * 25)


def test_audit_leaves_module_unchanged(small):
    module = LinearModule()
    module.temporal.grad, expected = torch.ones(25, 50), copy.deepcopy(module.state_dict())
    assert (
        badhmp.audit(module, small, method=build_short_search(2, 2, 1, start_count=8))["search"] == "gradient"
    )
    assert module.training and module.dropout.training and module.temporal.requires_grad
    assert module.spatial.grad is None and bool((module.temporal.grad == 1).all())
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("module_class", "expected"), [(LinearModule, True), (DetachedModule, False), (NumpyModule, False)]
)
def test_trial_backward_pass_detects_missing_gradient(small, module_class, expected):
    assert ModulePredictor(module_class(), ModelSpec(small.layout)).differentiable == expected


def test_function_that_writes_to_its_input_changes_no_caller_tensor(small, histories):
    def forecast(history):
        history += 1
        return history[:, -25:]

    predictor, tensor = ArrayPredictor(forecast, ModelSpec(small.layout)), torch.from_numpy(histories.copy())
    assert np.array_equal(predictor(tensor), histories[:, -25:] + 1) and np.array_equal(tensor, histories)


def test_object_with_layout_and_forecast_is_predictor(small, histories):
    class Model:
        layout = small.layout

        def forecast(self, history):
            return history[:, :25]

    predictor = PredictorFactory(Model(), "cpu", "auto").create_predictor(small.layout, "data")
    assert np.array_equal(predictor(torch.from_numpy(histories)), histories[:, :25])


def test_retargeted_predictor_keeps_gradient(small):
    dataset = add_root_motion(small)
    predictor = retarget_predictor(ZeroVelocity(small.layout), dataset.layout, "model", "data")
    history = torch.from_numpy(dataset.train[:1][:, :50]).requires_grad_()
    (gradient,) = torch.autograd.grad(predictor(history)[0, 0, 7, 1], history)
    assert predictor.differentiable and float(gradient[0, -1, 7, 1]) == pytest.approx(1)


class UntrainedDistillation(Distillation):
    """The simulated device does not support the optimizer's `foreach` operators."""

    def train_reference(self, teacher, learned, setting):
        return build_network(Architecture("ltd", width=8, blocks=1), teacher.layout)


@pytest.mark.parametrize("use_gradients", [True, False])
@pytest.mark.parametrize("device_name", ["simulated", "cuda"])
def test_audit_and_guard_on_another_device_match_cpu(small, device_name, use_gradients):
    if device_name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    dataset = add_root_motion(small)
    trusted, layout = Windows.from_array(dataset.train[:96]), dataset.layout
    auditor = replace(build_short_search(2, 2, 1, start_count=4), use_gradients=use_gradients, host_count=16)
    setting, method = (
        Setting(groups=("joints:Spine",)),
        ReferenceGuard(distillation=UntrainedDistillation()),
    )

    def run_defences(device):
        predictor = ModulePredictor(LinearModule().to(device), ModelSpec(layout, 1000, "z"))
        audit = replace(auditor, wide_search_limit=100).audit_model(predictor, trusted, setting)
        detector = method.calibrate_detector(predictor, trusted, replace(audit, threshold=-100), setting)
        guard = badhmp.Guard(detector, layout, compute_bone_lengths(trusted[:1][0, 0], layout.skeleton))
        assert audit.untested is None and encode_guard(guard)
        histories = dataset.test[:8][:, :50]
        return audit, detector(histories), detector.attribute_alarms(histories)

    expected_audit, expected, expected_groups = run_defences("cpu")
    with simulate_device() if device_name == "simulated" else contextlib.nullcontext("cuda") as device:
        audit, actual, groups = run_defences(device)
    assert audit.search == ("gradient" if use_gradients else "gradient-free")
    assert audit.summarize()["scores"] == pytest.approx(expected_audit.summarize()["scores"], abs=0.02)
    assert (actual.limbs, groups) == (expected.limbs, expected_groups)
    assert np.allclose(actual.forecasts, expected.forecasts, atol=0.5)


def test_defences_run_external_model_at_recorded_position(small):
    dataset, hip_heights = add_root_motion(small), []

    def move_towards_origin(history):
        hip_heights.append(history[:, -1, 0, 1].min())
        return np.repeat(history[:, -1:] - 0.01 * history[:, -1:, :1], 25, axis=1)

    method = ReferenceGuard(
        auditor=build_short_search(2, 2, 1, start_count=8),
        distillation=SHORT_DISTILLATION,
        max_deviation_mm=1e4,
    )
    guard = badhmp.calibrate_guard(move_towards_origin, dataset, method=method)
    assert min(hip_heights) == pytest.approx(900, abs=1)
    history = dataset.test[:1][:, :50]
    (status,) = guard.classify_histories(history)
    assert status.state == "clear" and np.allclose(
        status.forecast, move_towards_origin(history)[0], atol=0.01
    )
