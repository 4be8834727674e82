"""The experiments for the docs' tables on scans. They resume, and processes can share one directory.

    python -m benchmarks.defences scans baselines --h36m DIR [--part 0/2]

No setting was chosen on these seeds, or on their sources.
"""

import argparse
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from badhmp import load_dataset
from badhmp.experiments.benchmark import NO_ATTACK, BenchmarkPlanner
from badhmp.experiments.defence_spec import resolve_defence_specs
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.training_job import TrainingJob
from badhmp.motion import LIMBS
from badhmp.predictors.hardware import Hardware
from badhmp.training.recipes import find_preset

RunSpec = tuple[str, TrainingJob, dict[str, Any]]
"""The name of the dataset, the benign job, and keywords of `badhmp.benchmark`."""

_ATTACKS = ("badhmp", "rigid", "varied", "recording", "still")


def build_job(seed: int, model: str = "ltd") -> TrainingJob:
    return TrainingJob("quick", *find_preset(model, "quick"), seed)


def plan_scans() -> Iterator[RunSpec]:
    seed = 1000
    for data, ratios in (("cmu", (0.005, 0.02, 0.05, 0.15)), ("h36m", (0.005, 0.15))):
        for noise in (0.0, 15.0):
            yield data, build_job(seed), {"attacks": [NO_ATTACK], "defences": ["campaigns"], "noise": noise}
            for attack, ratio in product(_ATTACKS, ratios):
                seed += 1
                limb = LIMBS[(seed + seed // 4) % 4]
                settings = {"attacks": [attack], "limb": limb, "ratio": ratio, "noise": noise}
                yield data, build_job(seed), settings | {"defences": ["campaigns"]}


def plan_baselines() -> Iterator[RunSpec]:
    for data, job, settings in plan_scans():
        if data == "cmu" and not settings["noise"] and settings.get("ratio", 0.05) == 0.05:
            yield data, job, settings | {"defences": ["spectral", "clustering"]}


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--h36m", required=True)
    parser.add_argument("--cmu", default="cmu")
    parser.add_argument("--out", type=Path, default=Path("results/defences"))
    return parser


def main() -> None:
    groups = {"scans": plan_scans, "baselines": plan_baselines}
    parser = create_parser(__doc__)
    parser.add_argument("groups", nargs="+", choices=groups)
    parser.add_argument("--part", default="0/1", help="INDEX/COUNT of this process.")
    options = parser.parse_args()
    process_index, process_count = map(int, options.part.split("/"))
    get_dataset = cache(lambda name: load_dataset(getattr(options, name)))
    for data, job, settings in (run for name in options.groups for run in groups[name]()):
        if job.seed // 2 % process_count != process_index:
            continue
        limb, ratio, noise_mm = (
            settings.get("limb", LIMBS[0]),
            settings.get("ratio", 0.1),
            settings.get("noise", 0),
        )
        planner = BenchmarkPlanner(options.out, get_dataset(data))
        specs = resolve_defence_specs(settings["defences"])
        jobs = planner.plan_jobs(job, settings["attacks"], specs, limb, ratio, noise_mm)
        for scheduled, _ in run_jobs(jobs, LocalExecutor(Hardware.resolve_all())):
            print(job.seed, scheduled.name, flush=True)


if __name__ == "__main__":
    main()
