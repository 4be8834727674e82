"""The cost of `wrap`: a wrapped module's forecast against a direct call of the module."""

from collections.abc import Iterator

import torch
from torch import nn

import badhmp
from benchmarks.modules import Gru, Transformer
from benchmarks.timing import benchmark_interleaved

BATCH_SIZE = 256
DESCRIPTION = {
    "skeleton": "h36m17",
    "history": 30,
    "future": 15,
    "fps": 30,
    "units": "m",
    "up": "z",
    "root": "world",
}


def _measure_module(module: nn.Module, name: str, device: torch.device) -> Iterator[dict[str, object]]:
    """Compares tensors on `device`, and NumPy arrays, which both variants copy to `device` and back."""
    predictor = badhmp.wrap(module.eval().to(device), DESCRIPTION)
    history = 300 * torch.randn(BATCH_SIZE, 30, 17, 3, device=device)
    model_input = predictor.converter.encode_history(history)
    history_array, input_array = history.cpu().numpy(), model_input.cpu().numpy()
    variants = {
        "tensors": {"direct": lambda: module(model_input), "wrapped": lambda: predictor(history)},
        "arrays": {
            "direct": lambda: module(torch.from_numpy(input_array).to(device)).cpu().numpy(),
            "wrapped": lambda: predictor.forecast(history_array),
        },
    }
    for kind, functions in variants.items():
        with torch.no_grad():
            for function in functions.values():
                function()
            seconds = benchmark_interleaved(functions, round_count=15, min_seconds=0.1)
        yield {
            "work": f"{name}, batch {BATCH_SIZE}, {kind}",
            "seconds": seconds,
            "overhead": seconds["wrapped"] / seconds["direct"] - 1,
        }


def measure_wrapping(device: torch.device) -> Iterator[dict[str, object]]:
    # Until a process has freed one large block, as loading a dataset does, glibc trims its heap between
    # calls. The page faults that follow fall on either variant, and vary from run to run.
    torch.empty(30 << 20, dtype=torch.uint8)
    for module_class, width in ((Gru, 64), (Gru, 256), (Transformer, 64)):
        torch.manual_seed(0)
        yield from _measure_module(
            module_class(width=width), f"{module_class.__name__} of width {width}", device
        )
