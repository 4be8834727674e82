"""Running jobs in dependency order, and the executor for the local machine."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from badhmp import progress
from badhmp.experiments.job_spec import JobGenerator, JobOutput, RecordFields
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.predictors.hardware import Hardware

SNAPSHOT_SECONDS = 10.0
MODELS_PER_GPU = 3
"""A training step is a sequence of short kernels, so models on separate CUDA streams can overlap."""


class Executor(Protocol):
    def try_submit(self, scheduled: ScheduledJob) -> bool:
        """Start the job, or return False if no worker slot is available."""

    def poll(self) -> Iterator[tuple[ScheduledJob, int | JobOutput]]:
        """Run or wait briefly, then yield the current step or the output of each job that progressed."""


@dataclass
class _WorkerSlot:
    hardware: Hardware
    stream: torch.cuda.Stream | None
    running: tuple[ScheduledJob, JobGenerator] | None = None
    last_snapshot_time: float = 0.0

    def advance_job(self, scheduled: ScheduledJob, generator: JobGenerator) -> int | JobOutput:
        try:
            trainer = next(generator)
        except StopIteration as stop:
            self.running = None
            output: JobOutput = stop.value
            return output
        if time.monotonic() - self.last_snapshot_time >= SNAPSHOT_SECONDS:
            scheduled.save_snapshot(trainer.serialize_state())
            self.last_snapshot_time = time.monotonic()
        return trainer.step


class LocalExecutor:
    """One thread advances the worker slots round-robin. CUDA is asynchronous, so a GPU's slots overlap."""

    def __init__(self, hardware: Sequence[Hardware], models_per_gpu: int = MODELS_PER_GPU) -> None:
        gpus = [processor for processor in hardware if processor.device.type == "cuda"]
        self._worker_slots = [
            _WorkerSlot(gpu, torch.cuda.Stream(gpu.device)) for gpu in gpus * models_per_gpu
        ]
        self._worker_slots += [_WorkerSlot(cpu, None) for cpu in hardware if cpu not in gpus]

    def try_submit(self, scheduled: ScheduledJob) -> bool:
        slot = next((slot for slot in self._worker_slots if slot.running is None), None)
        if slot:
            generator = scheduled.job.run_job(scheduled.dataset, slot.hardware, *scheduled.read_inputs())
            slot.running, slot.last_snapshot_time = (scheduled, generator), time.monotonic()
        return slot is not None

    def poll(self) -> Iterator[tuple[ScheduledJob, int | JobOutput]]:
        for slot in self._worker_slots:
            if slot.running:
                scheduled, generator = slot.running
                with torch.cuda.stream(slot.stream) if slot.stream else contextlib.nullcontext():
                    state = slot.advance_job(scheduled, generator)
                yield scheduled, state


def run_jobs(
    jobs: Sequence[ScheduledJob], executor: Executor, *, show_progress: bool = False
) -> Iterator[tuple[ScheduledJob, RecordFields]]:
    """Yield each job with its record, in order of completion. A job with a valid output is not rerun."""
    completed_steps: dict[ScheduledJob, int] = {}
    for job in jobs:
        if record := job.read_record():
            yield job, record | {"windows_per_second": None}
        else:
            completed_steps[job] = 0
    queued, unfinished = list(completed_steps), set(completed_steps)
    total_steps = sum(job.step_count for job in queued)
    with progress.track_progress(total_steps, show=show_progress and bool(queued)) as report_progress:
        while unfinished:
            queued = [
                job
                for job in queued
                if unfinished.intersection(job.dependencies) or not executor.try_submit(job)
            ]
            for job, state in executor.poll():
                completed_steps[job] = state if isinstance(state, int) else job.step_count
                report_progress(sum(completed_steps.values()), f"working on {job.name}")
                if isinstance(state, JobOutput):
                    unfinished.remove(job)
                    yield job, job.save_output(state)
