"""Timing of competing implementations."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Mean seconds per call, including the GPU kernels that it launches."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    synchronize()
    return (time.perf_counter() - start_time) / repeat_count


def benchmark_interleaved(
    variants: Mapping[str, Callable[[], object]], round_count: int = 5, min_seconds: float = 0.3
) -> dict[str, float]:
    """Median seconds per call. The variants alternate, so that background load affects them equally."""
    repeat_counts = {
        name: max(1, int(min_seconds / measure_seconds(function))) for name, function in variants.items()
    }
    round_seconds = [
        {name: measure_seconds(function, repeat_counts[name]) for name, function in variants.items()}
        for _ in range(round_count)
    ]
    return {name: statistics.median(row[name] for row in round_seconds) for name in variants}
