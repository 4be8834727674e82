"""Every table and figure of the paper."""

import contextlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from badhmp import files
from badhmp.datasets import Dataset, load_dataset
from badhmp.errors import InputError
from badhmp.experiments import cluster, paper
from badhmp.experiments.estimate import estimate_seconds
from badhmp.experiments.reproduction import Reproduction, get_model_keys
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.files import StrPath
from badhmp.predictors.hardware import Hardware
from badhmp.progress import format_duration, print_text
from badhmp.report.reproduction import OUTPUTS, render_reproduction
from badhmp.seeds import get_seed_range

_MISSING_H36M_MESSAGE = (
    "Omitted because they need Human3.6M: Tables I and II, and its half of Tables IV, V and VI. "
    "Pass your own copy with --h36m."
)


def _load_benchmark(name: str, data: StrPath | Dataset, progress: bool) -> Dataset:
    dataset = load_dataset(data, progress=progress)
    if dataset.name != name or dataset.scored_on != "test" or dataset.has_replaced_windows:
        raise InputError(
            f"{data}: contains {dataset.name}; the paper's tables need a complete, unmodified copy of {name}."
        )
    return dataset


def _format_plan(
    jobs: Sequence[ScheduledJob], pending: Sequence[ScheduledJob], seconds: float, location: str
) -> str:
    remaining_steps = {job: job.count_remaining_steps() for job in pending}
    lines = [
        f"  {job.name:<46} {f'{remaining_steps[job]:,} steps' if job in pending else 'done':>13}"
        for job in jobs
    ]
    total = f"{len(pending)} of {len(jobs)} jobs to run, {sum(remaining_steps.values()):,} steps"
    return "\n".join(["Plan:", *lines, f"{total}: about {format_duration(seconds)} {location}."])


def reproduce(
    *,
    out: StrPath,
    h36m: StrPath | Dataset | None = None,
    cmu: StrPath | Dataset = "cmu",
    preset: str = "quick",
    tables: Iterable[str] = tuple(paper.TABLES),
    seeds: int = 1,
    seed: int = 0,
    steps: int | None = None,
    ray: str | None = None,
    plan_only: bool = False,
    report_only: bool = False,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Train the models that have no record in `out`, then write the tables from its records of `preset`.

    `seeds` counts up from `seed`. `plan_only` trains and writes nothing. `report_only` trains nothing and
    needs no data.
    """
    reproduction, model_keys = Reproduction(Path(out), preset), get_model_keys(tables)
    data_by_name = {} if report_only else {"h36m": h36m, "cmu": cmu}
    required_names = {key.dataset for key in model_keys}
    datasets = {
        name: _load_benchmark(name, data, progress)
        for name, data in data_by_name.items()
        if data and name in required_names
    }
    jobs = reproduction.plan_jobs(datasets, model_keys, get_seed_range(seed, seeds), steps)
    if not jobs and not report_only:
        raise InputError("these tables need Human3.6M. Pass your own copy with --h36m.")
    omissions = [] if report_only or required_names <= set(datasets) else [_MISSING_H36M_MESSAGE]
    outputs = {name: reproduction.directory / name for name in OUTPUTS}

    with contextlib.ExitStack() as stack:
        if not plan_only:
            stack.enter_context(files.lock_output(reproduction.directory, is_directory=True))
        if report_only and not reproduction.load_records():
            raise InputError(f"{reproduction.directory}: contains no records of the preset {preset}.")
        # If the directory has records, an earlier call wrote its reports.
        files.check_output_available(
            *outputs.values(), overwrite=overwrite or bool(reproduction.load_records())
        )
        pending = reproduction.find_pending_jobs(jobs, overwrite=overwrite)
        hardware = Hardware.resolve_all("auto" if ray else device, precision)
        executor = stack.enter_context(
            cluster.create_executor(ray if pending else None, device if pending else "auto", precision)
        )
        seconds, location = estimate_seconds(pending, hardware), f"on {hardware[0].describe()['name']}"
        if isinstance(executor, cluster.RayExecutor):
            seconds *= len(hardware) / executor.slot_count
            location = f"on {executor.slot_count} workers, if each is like this machine"
        if progress and jobs:
            print_text("\n".join([_format_plan(jobs, pending, seconds, location), *omissions]), sys.stderr)
        result = {
            "preset": preset,
            "jobs": [job.name for job in jobs],
            "pending" if plan_only else "trained": [job.name for job in pending],
            "estimated_seconds": round(seconds),
            "left_out": omissions,
        }
        if plan_only:
            return result
        staged = stack.enter_context(files.replace_outputs(reproduction.directory, OUTPUTS))
        reproduction.train_models(pending, executor, show_progress=progress)
        rendered, claims = render_reproduction(preset, reproduction.load_records(), reproduction.load_clips())
        for name, content in rendered.items():
            staged.write(name, content)
    return result | {"claims": claims, "files": [str(outputs[name]) for name in rendered]}
