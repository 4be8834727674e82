"""Any `torch.nn.Module` as a `Predictor`."""

import contextlib
import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from badhmp.errors import InputError
from badhmp.predictors.external.base import ExternalPredictor
from badhmp.predictors.external.model_spec import ModelSpec

_TRIAL_BATCH_SIZE = 8
_TRIAL_STEP_MM = 0.5
_MAX_GRADIENT_ERROR = 0.25
"""Largest difference between autograd and finite differences, relative to the latter."""


@contextlib.contextmanager
def _use_evaluation_mode(module: nn.Module) -> Iterator[None]:
    modes = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        if any(mode for _, mode in modes):
            module.eval()
        yield
    finally:
        for submodule, mode in modes:
            if submodule.training != mode:
                submodule.training = mode


class ModulePredictor(ExternalPredictor):
    """Runs `module` in evaluation mode, on its own device and dtype.

    Its mode, its parameters and their `.grad` are left unchanged.
    """

    def __init__(self, module: nn.Module, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.module = module

    def _get_reference_tensor(self) -> Tensor:
        """A tensor with the module's current device and dtype."""
        tensors = itertools.chain(self.module.parameters(), self.module.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))

    @property
    def device(self) -> torch.device:
        return self._get_reference_tensor().device

    def _run_model(self, model_input: Tensor) -> object:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_use_evaluation_mode(self.module))
            stack.enter_context(torch.set_grad_enabled(model_input.requires_grad))
            if model_input.requires_grad and model_input.is_cuda:
                # cuDNN's recurrent layers have no backward pass in evaluation mode.
                stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            output = self.module(model_input.to(self._get_reference_tensor().dtype))
        if isinstance(output, Tensor | np.ndarray):
            return torch.as_tensor(output, device=model_input.device)
        return output

    @cached_property
    def differentiable(self) -> bool:
        """True if one backward pass agrees with finite differences, which a detached branch prevents."""
        generator, layout = torch.Generator().manual_seed(0), self.layout

        def sample_normal(frame_count: int) -> Tensor:
            shape = (_TRIAL_BATCH_SIZE, frame_count, len(layout.skeleton), 3)
            return torch.randn(shape, generator=generator).to(self.device)

        def project_displacement(history: Tensor) -> Tensor:
            return ((self(history) - history[:, -1:]) * projection).sum((1, 2, 3))

        history = 300 * sample_normal(1) + 3 * sample_normal(layout.history).cumsum(1)
        step, projection = _TRIAL_STEP_MM * sample_normal(layout.history), sample_normal(layout.future)
        with torch.no_grad():
            expected = (project_displacement(history + step) - project_displacement(history - step)) / 2
        try:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(
                    project_displacement(history.requires_grad_()).sum(), history
                )
        except (InputError, RuntimeError):
            # Such as a conversion to NumPy, or an operator without a derivative.
            return False
        error = (gradient * step).sum((1, 2, 3)) - expected
        return bool(error.norm() <= _MAX_GRADIENT_ERROR * expected.norm())
