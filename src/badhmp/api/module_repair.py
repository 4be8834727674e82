"""Moves a caller's module into and out of a repair, which trains only a copy of it."""

import contextlib
import copy
from collections.abc import Iterator

import torch
from torch import nn

from badhmp.datasets import Windows
from badhmp.errors import InputError, prefix_errors
from badhmp.predictors import Network, NetworkPredictor
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.module_network import ModuleNetwork, copy_module, get_dtype
from badhmp.predictors.external.weights import copy_weights
from badhmp.predictors.hardware import Hardware
from badhmp.training.checkpoint import Checkpoint

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_TRIAL_WINDOW_COUNT = 8


@contextlib.contextmanager
def suggest_replacement() -> Iterator[None]:
    """Add the alternative to an error that says why a module cannot be trained."""
    try:
        yield
    except InputError as error:
        raise InputError(
            f"{str(error).rstrip('.')}. To replace it with a built-in network, repair it as a function: "
            "badhmp.wrap(lambda history: module.eval()(torch.from_numpy(history)), description)."
        ) from error


def copy_as_network(predictor: ModulePredictor, name: str) -> NetworkPredictor:
    """A copy of the module, on its device and in its data type."""
    with prefix_errors(name):
        copy_weights(predictor.module)  # Raises now if the result could not be saved.
        module = copy_module(predictor.module)
    network = ModuleNetwork(module, predictor.spec, name)
    return NetworkPredictor(network, predictor.layout, Hardware(predictor.device, get_dtype(module)))


def create_training_checkpoint(predictor: NetworkPredictor) -> Checkpoint:
    """A module in half precision trains in float32, since its data type would round small updates to 0."""
    network = predictor.network
    if isinstance(network, ModuleNetwork) and get_dtype(network) in _HALF_DTYPES:
        network = copy.deepcopy(network).float()
    return Checkpoint(network, predictor.layout, predictor.record)


def check_gradients(checkpoint: Checkpoint, original: nn.Module, trusted: Windows) -> None:
    """Raise `InputError` unless a training step would change the copy, and would not reach `original`."""
    network, name = (
        copy.deepcopy(checkpoint.network).requires_grad_(True),
        checkpoint.network.architecture.model,
    )
    parameters, original_parameters = (
        [parameter for parameter in module.parameters() if parameter.requires_grad]
        for module in (network, original)
    )
    stride = max(1, len(trusted) // _TRIAL_WINDOW_COUNT)
    windows = torch.tensor(trusted[::stride][:_TRIAL_WINDOW_COUNT], device=parameters[0].device)
    with network.enter_training_step(seed=0, step=0):
        loss = network.residuals(windows.flatten(2)).square().mean()
        try:
            gradients = torch.autograd.grad(loss, parameters + original_parameters, allow_unused=True)
        except RuntimeError as error:
            raise InputError(f"{name}: cannot be trained, since its backward pass fails: {error}") from error
    if any(gradient is not None for gradient in gradients[len(parameters) :]):
        raise InputError(
            f"{name}: cannot be trained on a copy, since copy.deepcopy of it still uses the original's "
            "parameters. Replace the lambda or closure that refers to them with a method."
        )
    if not any(gradient is not None and bool((gradient != 0).any()) for gradient in gradients):
        raise InputError(f"{name}: cannot be trained, since the gradient of every trainable parameter is 0.")


def reload_network(original: Network, trained: Network) -> Network:
    """`trained` as the caller will load it: only its state dictionary, in the data types of `original`."""
    network = copy.deepcopy(original)
    network.load_state_dict(trained.state_dict())
    return network
