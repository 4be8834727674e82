"""Defences on the pairs of Table II. Without options, the default ones on the LTD pair.

    python -m benchmarks.paper_defences DIR --data H36M_DIR

DIR is the output directory of `badhmp reproduce` with the same preset. Missing models are trained there.
The trusted motion is from S11. CMU is rejected, because `reproduce` trains on its trusted takes.
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

from badhmp import load_dataset
from badhmp.datasets.trusted import hold_out_trusted
from badhmp.experiments import paper
from badhmp.experiments.benchmark import BenchmarkPlanner, include_dependencies
from badhmp.experiments.defence_spec import resolve_defence_specs
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.reproduction import Reproduction
from badhmp.predictors.hardware import Hardware

DEFAULT_DEFENCES = ["trigger-search", "limb-swap", "unlearning"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--data", required=True, help="a copy of Human3.6M that has S11")
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--models", nargs="+", default=["ltd"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument(
        "--defences", nargs="+", default=DEFAULT_DEFENCES, help="for the victims; benign models are audited"
    )
    parser.add_argument("--out", type=Path, default=Path("results/defences"))
    options = parser.parse_args()
    dataset, reproduction = load_dataset(options.data), Reproduction(options.directory, options.preset)
    if hold_out_trusted(dataset) is not dataset:
        parser.error(
            f"{dataset.name}: reproduce trains on the trusted takes. Use badhmp benchmark for this data."
        )
    planner, specs = BenchmarkPlanner(options.out, dataset), resolve_defence_specs(options.defences)
    (auditor,) = resolve_defence_specs(DEFAULT_DEFENCES[:1])
    defence_jobs = []
    for seed, model in product(options.seeds, options.models):
        models = benign, victim = reproduction.plan_jobs(
            {dataset.name: dataset}, paper.get_model_pair(dataset.name, model), [seed]
        )
        defence_jobs += [planner.schedule_defence(spec, victim.job, models) for spec in specs]
        defence_jobs.append(planner.schedule_defence(auditor, replace(benign.job, attack=None), [benign]))
    executor = LocalExecutor(Hardware.resolve_all(), models_per_gpu=1)
    for job, _ in run_jobs(include_dependencies(defence_jobs), executor):
        print(job.name, flush=True)


if __name__ == "__main__":
    main()
