"""A copy of a user's module that retains nothing of its training, except for what cannot be trained."""

import contextlib
import copy
import inspect
import math

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from badhmp.motion import Positions
from badhmp.predictors.external.module_network import ModuleNetwork
from badhmp.predictors.external.sampling import seed_global_generators

_RESET_METHODS = ("reset_parameters", "_reset_parameters")
_GAIN_NOISE_RATIO = 0.02
"""Standard deviation of a new gain, relative to its mean. It breaks the symmetry between channels."""


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Tied tensors appear once, under their first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _find_learned_names(network: ModuleNetwork, windows: Positions) -> set[str]:
    """The trainable parameters, their parametrizations' buffers, and the buffers that training updates."""
    trial = copy.deepcopy(network).requires_grad_(True)
    names = {name for name, parameter in trial.module.named_parameters() if parameter.requires_grad}
    for prefix, submodule in trial.module.named_modules():
        if isinstance(submodule, parametrize.ParametrizationList) and any(
            parameter.requires_grad for parameter in submodule.parameters(recurse=False)
        ):
            names.update(name for name, _ in submodule.named_buffers(prefix))
    with trial.enter_training_step(seed=0, step=0):
        trial.residuals(torch.tensor(windows, device=next(trial.parameters()).device).flatten(2))
    updated_buffers = dict(trial.module.named_buffers(remove_duplicate=False))
    return names | {
        name
        for name, buffer in network.module.named_buffers()
        if buffer.shape == updated_buffers[name].shape
        and not torch.allclose(buffer, updated_buffers[name], rtol=0, atol=0, equal_nan=True)
    }


def _sample_values(tensor: Tensor) -> Tensor:
    """Values that depend on `tensor` only through its shape, its sign and its scale."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
        return torch.zeros_like(tensor)
    noise = torch.randn_like(tensor)
    mean = float(tensor.real.double().mean())
    root_mean_square = float(tensor.abs().double().square().mean().sqrt())
    if 2 * mean**2 > root_mean_square**2 or float(tensor.real.min()) > 0:
        # A gain, a variance or a scalar. A mean from 0.5 to 5 becomes 1.
        gain = math.copysign(10.0 ** math.floor(math.log10(2 * abs(mean))), mean)
        return gain * (1 + _GAIN_NOISE_RATIO * noise)
    # It is unknown which axis is the output, so this is the largest possible fan-in.
    sizes = [size for size in tensor.shape if size > 1]
    fan_in = tensor.numel() / (min(sizes[:2]) if len(sizes) > 1 else 1)
    return min(root_mean_square, 1 / math.sqrt(fan_in)) * noise


def _reset_submodule(module: nn.Module) -> None:
    names = list(getattr(module, "parametrizations", ())) if parametrize.is_parametrized(module) else []
    # The cache retains what a method writes to a parametrized tensor, which is otherwise a temporary.
    with parametrize.cached():
        for method in (getattr(module, name, None) for name in _RESET_METHODS):
            if callable(method) and not _has_required_argument(method):
                method()
        values = {name: getattr(module, name) for name in names}
    for name, value in values.items():
        with contextlib.suppress(RuntimeError, NotImplementedError):  # It has no `right_inverse`.
            setattr(module, name, value)


def _has_required_argument(method: object) -> bool:
    try:
        inspect.signature(method).bind()  # type: ignore[arg-type]
    except TypeError:
        return True
    return False


def reinitialize_network(network: ModuleNetwork, windows: Positions, seed: int) -> tuple[ModuleNetwork, int]:
    """The copy, and the number of values in its state dictionary that it kept from `network`.

    Frozen parameters and constant buffers are kept. One training pass on `windows` shows which buffers are
    running statistics. The global random generators are left unchanged.
    """
    learned_names = _find_learned_names(network, windows)
    # A reset method may also overwrite frozen tensors or untie parameters, so it runs on a separate copy.
    scratch_module = copy.deepcopy(network).module.cpu()
    with torch.no_grad(), seed_global_generators(seed, torch.device("cpu")):
        # Every learned tensor is overwritten first, since a reset method may skip, or only rescale, a tensor.
        for name, tensor in _get_tensors(scratch_module).items():
            if name in learned_names:
                tensor.copy_(_sample_values(tensor))
        scratch_module.apply(_reset_submodule)
        student, new_tensors = copy.deepcopy(network), _get_tensors(scratch_module)
        stored_names, kept_count = student.module.state_dict().keys(), 0
        for name, tensor in _get_tensors(student.module).items():
            if name in learned_names:
                tensor.copy_(new_tensors[name])
            elif name in stored_names:
                kept_count += tensor.numel()
    return student, kept_count
