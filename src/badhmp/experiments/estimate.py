"""Estimating the run time of jobs from the measured time of one layer's matrix products."""

import functools
import time
from collections.abc import Sequence

import torch

from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.experiments.training_job import TrainingJob
from badhmp.predictors.graph.network import aggregate_nodes
from badhmp.predictors.hardware import Hardware

_STEP_TIME_FACTORS = {("cpu", torch.float32): 3.2, ("cpu", torch.bfloat16): 6.0}
"""The time of a layer's training step divided by that of its two forward products."""
_DEFAULT_STEP_TIME_FACTOR = 3.0
_REPEAT_COUNT = 5


@functools.cache
def _time_matrix_products(hardware: Hardware, node_count: int, batch_size: int, width: int) -> float:
    shapes = ((node_count, node_count), (node_count, batch_size, width), (width, width))
    adjacency, features, weight = (
        torch.ones(shape, dtype=hardware.dtype, device=hardware.device) for shape in shapes
    )
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        for _ in range(_REPEAT_COUNT):
            result = aggregate_nodes(adjacency, features) @ weight
        result[0, 0, 0].item()  # Synchronizes with the device.
        durations.append((time.perf_counter() - start_time) / _REPEAT_COUNT)
    return min(durations)


def estimate_seconds(jobs: Sequence[ScheduledJob], hardware: Sequence[Hardware]) -> float:
    factor = _STEP_TIME_FACTORS.get((hardware[0].device.type, hardware[0].dtype), _DEFAULT_STEP_TIME_FACTOR)

    def estimate_job_seconds(scheduled: ScheduledJob) -> float:
        if not isinstance(job := scheduled.job, TrainingJob):
            return 0
        node_count = 3 * len(scheduled.dataset.layout.skeleton.predicted_joints)
        layer_seconds = _time_matrix_products(
            hardware[0], node_count, job.recipe.batch, job.architecture.width
        )
        # The input and output layers, the loss and the optimizer cost about as much as three hidden layers.
        return scheduled.count_remaining_steps() * (2 * job.architecture.blocks + 4) * layer_seconds * factor

    return sum(map(estimate_job_seconds, jobs)) / len(hardware)
