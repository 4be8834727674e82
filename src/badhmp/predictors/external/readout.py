"""Finds the last linear layer or convolution of any `torch.nn.Module`, by running it."""

import contextlib
from collections.abc import Callable

from torch import Tensor, nn

from badhmp.errors import InputError

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def find_readout_layer(
    module: nn.Module, run_forecast: Callable[[], object], model_name: str
) -> tuple[str, nn.Module]:
    """The last such layer that `run_forecast` executes, and its name."""
    names = {layer: name for name, layer in module.named_modules()}
    executed: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for layer in names:
            if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: executed.append(layer)))
        run_forecast()
    prefix = f"{model_name}: cannot be pruned, since"
    if not executed:
        raise InputError(f"{prefix} it executes no nn.Linear or convolution. Use another method.")
    layer = executed[-1]
    if isinstance(layer, _CONVOLUTIONS) and layer.groups != 1:
        raise InputError(f"{prefix} its last layer {names[layer]!r} has groups={layer.groups}; expected 1.")
    return names[layer], layer


def get_channel_axes(layer: nn.Module) -> tuple[int, int]:
    """The axis of the input channels in the layer's input, and in its weight."""
    if isinstance(layer, _CONVOLUTIONS):
        return -1 - len(layer.kernel_size), 0 if layer.transposed else 1
    return -1, 1


def record_layer_inputs(layer: nn.Module, run_forecast: Callable[[], object]) -> list[Tensor]:
    """The input of each call of `layer` during `run_forecast`."""
    inputs: list[Tensor] = []
    with layer.register_forward_pre_hook(
        lambda _, args, kwargs: inputs.append((*args, *kwargs.values())[0].clone()), with_kwargs=True
    ):
        run_forecast()
    return inputs
