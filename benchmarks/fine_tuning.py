"""The paper's fine-tuning defence over a range of learning rates, because the paper states none.

    python -m benchmarks.fine_tuning DIR --h36m path/to/h3.6m

DIR is the output directory of `badhmp reproduce` with the same preset. Missing victims are trained there.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

from badhmp import files, load_dataset
from badhmp.experiments import paper
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.reproduction import Reproduction
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.predictors.hardware import Hardware

LEARNING_RATES = (3.75e-3, 1e-3, 5e-4, 2.5e-4, 1e-4, 3e-5, 1e-5)


def set_learning_rate(scheduled: ScheduledJob, learning_rate: float) -> ScheduledJob:
    job = replace(scheduled.job, recipe=scheduled.job.recipe.with_overrides(learning_rate=learning_rate))
    return replace(
        scheduled,
        job=job,
        path=scheduled.path.with_stem(f"{scheduled.name}-rate{learning_rate * 1e6:04.0f}e-6"),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cmu")
    parser.add_argument("--h36m")
    parser.add_argument("--preset", default="paper")
    parser.add_argument(
        "--models", nargs="+", help="by default, the model that Table VI has for each dataset"
    )
    parser.add_argument("--out", type=Path, default=Path("results/fine-tuning"))
    options = parser.parse_args()
    datasets = {name: load_dataset(data) for name in paper.DATASETS if (data := getattr(options, name))}
    pairs = product(datasets, options.models) if options.models else paper.ABLATION_SETTINGS
    model_keys = [
        paper.PaperModelKey(*pair, paper.RATIO, defence)
        for pair in pairs
        for defence in (None, "fine-tuning")
    ]
    planned = Reproduction(options.directory, options.preset).plan_jobs(datasets, model_keys, [0])
    victims = [scheduled for scheduled in planned if not scheduled.dependencies]
    sweep = [
        set_learning_rate(scheduled, learning_rate)
        for scheduled in planned
        if scheduled.dependencies
        for learning_rate in LEARNING_RATES
    ]
    for scheduled, record in run_jobs([*victims, *sweep], LocalExecutor(Hardware.resolve_all())):
        if scheduled.dependencies:
            files.write_json(options.out / f"{scheduled.name}.json", record)
        print(scheduled.name, record["cde"]["average"][-1], record["bde"]["average"][-1], flush=True)


if __name__ == "__main__":
    main()
