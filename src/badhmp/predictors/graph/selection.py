"""Selects the kernels that a training job runs."""

import functools

import torch

from badhmp.predictors.graph.kernels import CompiledKernels, Kernels
from badhmp.predictors.hardware import is_triton_enabled

_MIN_ACTIVATIONS_TO_COMPILE = 4e9
"""Activation count of a whole job above which compilation saves more time than it costs."""

_get_compiled_kernels = functools.cache(CompiledKernels)


def choose_kernels(device: torch.device, batch_size: int, activation_count: float) -> Kernels:
    """The fastest kernels for a job that computes `activation_count` activations in total."""
    if is_triton_enabled(device):
        from badhmp.predictors.graph.triton_kernels import MAX_BATCH_SIZE, TritonKernels

        if batch_size <= MAX_BATCH_SIZE:
            return TritonKernels()
    return _get_compiled_kernels() if activation_count >= _MIN_ACTIVATIONS_TO_COMPILE else Kernels()
