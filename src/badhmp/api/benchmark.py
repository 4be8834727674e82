"""Every attack against every defence."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from badhmp import files
from badhmp.api.module_loader import Description
from badhmp.api.trainable_model import TrainableModel
from badhmp.attacks import ATTACKS, check_ratio
from badhmp.datasets import Dataset, LoadKeywords
from badhmp.datasets.trusted import DEFAULT_TRUSTED_SECONDS
from badhmp.defences.base import Defence
from badhmp.defences.kinds import DEFENCES
from badhmp.errors import InputError
from badhmp.experiments import cluster
from badhmp.experiments.benchmark import NO_ATTACK, BenchmarkPlanner, invalidate_outputs
from badhmp.experiments.defence_spec import resolve_defence_specs
from badhmp.experiments.executor import run_jobs
from badhmp.experiments.record_selection import select_current_records
from badhmp.experiments.records import read_defence_records
from badhmp.files import StrPath
from badhmp.predictors.external.factory import ModuleFactory
from badhmp.report.benchmark import OUTPUTS, build_benchmark_tables, render_benchmark
from badhmp.seeds import get_seed_range


def benchmark(
    data: StrPath | Dataset = "builtin",
    *,
    out: StrPath,
    model: str | ModuleFactory = "ltd",
    description: Description | None = None,
    preset: str = "quick",
    attacks: Iterable[str] | None = None,
    defences: Iterable[str | Defence] | None = None,
    limb: str = "left_arm",
    ratio: float = 0.1,
    noise: float = 0.0,
    trusted_seconds: float = DEFAULT_TRUSTED_SECONDS,
    steps: int | None = None,
    seeds: int = 1,
    seed: int = 0,
    validation: bool = False,
    ray: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Run the cells that have no current record in `out`, then write the tables from its current records.

    `model` is a name, or a factory of modules whose input and output `description` describes.
    `defences` are names or instances. Records of a defence with different parameters get separate rows. A
    record is superseded by a higher version of its defence, or by an edit of a plug-in that it used.
    `overwrite` recomputes the requested cells, with their models and audits.
    The attack `none` is clean data and a benign model. `noise` is in mm, and is added to a scanner's input.
    A defence of a model gets `trusted_seconds` of motion from takes that no model is trained or scored on.
    """
    check_ratio(ratio)
    if not 0 <= noise < float("inf"):
        raise InputError(f"--noise must be finite and at least 0 mm, got {noise}.")
    trainable = TrainableModel(model, description, preset)
    recipe, job_seeds = trainable.recipe.with_overrides(steps=steps), get_seed_range(seed, seeds)
    attack_names = list(dict.fromkeys(attacks or [NO_ATTACK, *ATTACKS.names]))
    specs, directory = resolve_defence_specs(defences or DEFENCES.names), Path(out)
    dataset = trainable.load_dataset(data, validation, progress, load_keywords)
    dataset.require_split()
    first_job = trainable.create_job(dataset, recipe, seed, precision)
    if ray and first_job.factory_model:
        first_job = replace(first_job, factory_model=cluster.serialize_factory(first_job.factory_model))
    benign_jobs = [replace(first_job, seed=job_seed) for job_seed in job_seeds]
    output_paths = [directory / name for name in OUTPUTS]
    with files.lock_output(directory, is_directory=True):
        planner = BenchmarkPlanner(directory, dataset, trusted_seconds)
        # If the directory has records, an earlier call wrote its tables.
        files.check_output_available(*output_paths, overwrite=overwrite or bool(planner.records))
        planned_jobs = [
            job
            for benign_job in benign_jobs
            for job in planner.plan_jobs(
                benign_job, attack_names, specs, limb, ratio, noise, overwrite=overwrite
            )
        ]
        with (
            cluster.create_executor(ray if planned_jobs else None, device, precision) as executor,
            files.replace_outputs(directory, OUTPUTS) as staged,
        ):
            pending_jobs = invalidate_outputs(planned_jobs, overwrite=overwrite)
            completed_names = [
                job.name for job, _ in run_jobs(pending_jobs, executor, show_progress=progress)
            ]
            all_records = read_defence_records(directory / "records")
            records = select_current_records(all_records)
            for name, content in render_benchmark(records).items():
                staged.write(name, content)
    return {
        "ran": completed_names,
        "records": len(records),
        "superseded": len(all_records) - len(records),
        "tables": {table.title: table.rows for table in build_benchmark_tables(records)},
        "files": list(map(str, output_paths)),
    }
