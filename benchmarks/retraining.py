"""Poison, scan and retrain on the cleaned copy, for each attack.

python -m benchmarks.retraining --h36m DIR
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import badhmp
from badhmp import files
from badhmp.attacks import poison_dataset
from badhmp.experiments.benchmark import add_attack
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.experiments.scoring import score_model
from badhmp.motion import LIMBS
from badhmp.predictors.hardware import Hardware
from benchmarks.defences import build_job, create_parser

_RUNS = {
    "recording": ("cmu", "ltd", 1, LIMBS[0], 0.15, None),
    "rigid": ("cmu", "hri", 5, LIMBS[2], 0.15, None),
    "still": ("h36m", "simlpe", 6, LIMBS[2], 0.1, 1500),
    "varied": ("cmu", "simlpe", 9, LIMBS[1], 0.15, None),
    "badhmp": ("h36m", "ltd", 10, LIMBS[1], 0.03, None),
}
"""For each attack: the data, model, seed, joint group, ratio and step count of a working backdoor."""


def main() -> None:
    options, rows = create_parser(__doc__).parse_args(), {}
    for name, (data, model, seed, limb, ratio, step_count) in _RUNS.items():
        dataset, job = badhmp.load_dataset(getattr(options, data)), build_job(seed, model)
        job = replace(job, recipe=job.recipe.with_overrides(steps=step_count))
        victim_job = add_attack(job, dataset, name, limb, ratio)
        with tempfile.TemporaryDirectory() as directory:
            poisoned = poison_dataset(dataset, victim_job.attack, ratio, seed).dataset
            cleaned = badhmp.load_dataset(badhmp.scan(poisoned, out=directory)["cleaned"])
            jobs = [
                ScheduledJob(*arguments, Path(directory) / f"{stage}.safetensors")
                for stage, *arguments in (
                    ("benign", job, dataset),
                    ("victim", victim_job, dataset),
                    ("retrained", job, cleaned),
                )
            ]
            list(run_jobs(jobs, LocalExecutor(Hardware.resolve_all())))
            predictors = {scheduled.name: badhmp.load_model(scheduled.path) for scheduled in jobs}
        rows[name] = {"dataset": data, "model": model, "seed": seed, "ratio": ratio} | {
            stage: score_model(predictor, predictors["benign"], dataset, victim_job.attack)
            for stage, predictor in predictors.items()
        }
        files.write_json(options.out / "retraining.json", rows)


if __name__ == "__main__":
    main()
