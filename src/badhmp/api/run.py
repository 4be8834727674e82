"""The main job: poison, train a benign and a victim model, measure and report."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from badhmp import attacks, files
from badhmp.api.module_loader import Description
from badhmp.api.poison import build_attack
from badhmp.api.trainable_model import TrainableModel
from badhmp.attacks.serialization import write_attack
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.experiments.clips import make_clips
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.factory_model import decode_model
from badhmp.experiments.job_spec import RecordFields
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.files import StrPath
from badhmp.predictors import ZeroVelocity
from badhmp.predictors.external.factory import ModuleFactory
from badhmp.predictors.hardware import Hardware
from badhmp.report.run import OUTPUTS, render_run
from badhmp.training.evaluation import measure_errors


def run(
    data: StrPath | Dataset = "builtin",
    *,
    out: StrPath,
    model: str | ModuleFactory = "ltd",
    description: Description | None = None,
    preset: str = "quick",
    attack: str = "badhmp",
    source: StrPath | None = None,
    target_source: StrPath | None = None,
    limb: str = "left_arm",
    ratio: float = 0.1,
    epochs: float | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    validation: bool = False,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Write both models, `attack.npz`, `result.json`, `report.html` and `figures` to the directory `out`.

    The same call resumes an interrupted run, and reuses a model that is already trained.
    `model` is a name, or a factory of modules whose input and output `description` describes.
    """
    attacks.check_ratio(ratio)
    trainable = TrainableModel(model, description, preset)
    recipe = trainable.recipe.with_overrides(epochs, steps, learning_rate)
    hardware = Hardware.resolve_all(device, precision)
    dataset = trainable.load_dataset(data, validation, progress, load_keywords)
    dataset.require_split()
    training_job = trainable.create_job(dataset, recipe, seed, precision)
    attack_instance = build_attack(
        dataset, attack, limb, source, target_source, seed, LoadOptions(**load_keywords)
    )
    directory, poisoned_indices = (
        Path(out),
        attacks.poison_dataset(dataset, attack_instance, ratio, seed).window_indices,
    )
    benign, victim = jobs = [
        ScheduledJob(
            replace(training_job, attack=attack_instance, ratio=job_ratio),
            dataset,
            directory / f"{name}.safetensors",
        )
        for name, job_ratio in (("benign", 0.0), ("victim", ratio))
    ]
    output_names = ("result.json", "attack.npz", *OUTPUTS)

    with files.lock_output(directory, is_directory=True):
        for job in jobs:
            job.check_output_available(overwrite=overwrite)
        # If the victim has this fingerprint, an identical call wrote the other files.
        files.check_output_available(
            *(directory / name for name in output_names),
            overwrite=overwrite or victim.read_record() is not None,
        )
        with files.replace_outputs(directory, output_names) as staged:
            records = dict(run_jobs(jobs, LocalExecutor(hardware), show_progress=progress))
            checkpoint = decode_model(victim.path.read_bytes(), str(victim.path), training_job.factory_model)
            predictor, baseline = checkpoint.model(hardware[0]), ZeroVelocity(dataset.layout)
            result = _merge_records(records[benign], records[victim]) | {
                "model_input": predictor.describe_input(),
                "zero_velocity": {
                    "cde": measure_errors(baseline, dataset),
                    "bde": measure_errors(baseline, dataset, attack_instance.apply_in_place),
                },
            }
            clips = make_clips(dataset, attack_instance, predictor)
            with staged.open("attack.npz") as stream:
                write_attack(stream, attack_instance, poisoned_indices)
            for name, content in (render_run(result, clips) | {"result.json": files.to_json(result)}).items():
                staged.write(name, content)
    return result


def _merge_records(benign: RecordFields, victim: RecordFields) -> RecordFields:
    """The settings that both records have in common, then each model's metrics."""
    model_keys = ("cde", "bde", "loss", "fingerprint", "model_hash", "device", "windows_per_second")
    shared = {key: value for key, value in victim.items() if key not in model_keys}
    models = {
        name: {key: record[key] for key in model_keys}
        for name, record in (("benign", benign), ("victim", victim))
    }
    return shared | {"stealth": victim.get("stealth")} | models
