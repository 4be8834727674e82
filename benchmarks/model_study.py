"""Repair and guard against every attack family. It resumes, and processes can share the directories.

    python -m benchmarks.model_study DIR --h36m H36M --moving TAKES [--stages ...] [--seeds ...]

DIR receives the models and the records, which are also copied to `--out`. TAKES is a directory of takes with
a moving root, in `train`, `val` and `test`. Only working backdoors are defended.
"""

import argparse
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from badhmp import files, load_dataset
from badhmp.api.trainable_model import TrainableModel
from badhmp.datasets import Dataset, Windows
from badhmp.datasets.trusted import DEFAULT_TRUSTED_SECONDS
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.repair.unlearning import Unlearning
from badhmp.defences.setting import Setting
from badhmp.experiments.benchmark import BenchmarkPlanner, add_attack, include_dependencies
from badhmp.experiments.defence_spec import DefenceSpec, resolve_defence_specs
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.factory_model import decode_model
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.experiments.scoring import is_backdoor_working, score_model
from badhmp.experiments.training_job import TrainingJob
from badhmp.motion import Layout
from badhmp.predictors import Network, Predictor
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.hardware import Hardware
from benchmarks.model_study_plan import STUDY, Twins
from benchmarks.modules import Gru, Transformer

DEFAULT_DEFENCES = ("unlearning", "limb-swap")
STAGES = {
    "default": [(DEFAULT_DEFENCES, DEFAULT_TRUSTED_SECONDS)],
    "baselines": [(("fine-tuning", "fine-pruning", "sharpness-aware"), DEFAULT_TRUSTED_SECONDS)],
    "trusted": [(DEFAULT_DEFENCES, 60.0), (DEFAULT_DEFENCES, 1200.0)],
    "audit": [(("trigger-search",), DEFAULT_TRUSTED_SECONDS)],
}
"""For each stage, the defences and the seconds of trusted motion that they receive."""
_latest_reference: dict[str, Network] = {}


def build_gru(layout: Layout) -> nn.Module:
    return Gru(len(layout.skeleton), layout.history, layout.future, width=128)


def build_transformer(layout: Layout) -> nn.Module:
    return Transformer(len(layout.skeleton), layout.history, layout.future)


FACTORIES = {"gru": build_gru, "transformer": build_transformer}


@dataclass(frozen=True, kw_only=True)
class SharedDistillation(Distillation):
    """A repair and a guard train the same reference, so the second reuses it. Its `seconds` omit that."""

    def train_reference(self, teacher: Predictor, learned: Windows, setting: Setting) -> Network:
        forecast = teacher.forecast(learned[:8][:, : teacher.layout.history])
        key = hashlib.sha256(forecast.tobytes() + learned.starts.tobytes()).hexdigest()
        if key not in _latest_reference:
            _latest_reference.clear()
            _latest_reference[key] = super().train_reference(teacher, learned, setting)
        return _latest_reference[key]


def _share_reference(spec: DefenceSpec) -> DefenceSpec:
    if isinstance(defence := spec.defence, Unlearning | ReferenceGuard):
        return replace(spec, instance=replace(defence, distillation=SharedDistillation()))
    return spec


def _run_locally(jobs: Sequence[ScheduledJob]) -> None:
    list(run_jobs(include_dependencies(jobs), LocalExecutor(Hardware.resolve_all(), models_per_gpu=1)))


def _create_benign_job(twins: Twins, dataset: Dataset) -> TrainingJob:
    factory = FACTORIES.get(twins.model)
    description = ModelSpec(dataset.layout, units=1000.0) if factory else None
    model = TrainableModel(factory or twins.model, description, twins.preset)
    return model.create_job(dataset, model.recipe, twins.seed, "auto")


def _measure_attack(job: TrainingJob, models: Sequence[ScheduledJob]) -> dict[str, Any]:
    """Train the benign model and the victim, and score both on triggered input."""
    _run_locally(models)
    dataset, hardware = models[0].dataset, Hardware.resolve_first()
    benign, victim = (
        decode_model(model.path.read_bytes(), model.name, job.factory_model).model(hardware)
        for model in models
    )
    settings = job.get_settings()
    record = {"dataset": dataset.name} | {
        key: settings[key] for key in ("model", "preset", "attack", "limb", "ratio", "seed")
    }
    predictors = {"benign": benign, "victim": victim}
    return record | {
        name: score_model(model, benign, dataset, job.attack) for name, model in predictors.items()
    }


def iterate_models(
    twins: Twins, dataset: Dataset, directory: Path, output_directory: Path, victim_limit: int | None = None
) -> Iterator[tuple[TrainingJob, list[ScheduledJob]]]:
    """Each working victim and then the benign model, with the jobs that train it and its twin."""
    planner, benign_job = BenchmarkPlanner(directory, dataset), _create_benign_job(twins, dataset)
    for victim in twins.victims[:victim_limit]:
        job = add_attack(benign_job, dataset, *victim)
        models = planner.schedule_models(benign_job, job)
        if not (path := output_directory / "attacks" / f"{models[-1].name}.json").exists():
            files.write_json(path, _measure_attack(job, models))
        errors = json.loads(path.read_text())["victim"]
        if is_backdoor_working(errors["fired"], errors["eligible"]):
            yield job, models
    if victim_limit is None:
        yield benign_job, planner.schedule_models(benign_job, benign_job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cmu", default="cmu")
    parser.add_argument("--h36m", required=True)
    parser.add_argument("--moving", required=True)
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=["default"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[twins.seed for twins in STUDY])
    parser.add_argument(
        "--victims", type=int, help="defend only this many victims of each seed, and no benign model"
    )
    parser.add_argument("--out", type=Path, default=Path("results/model-study"))
    options = parser.parse_args()
    get_dataset, twins_by_seed = cache(load_dataset), {twins.seed: twins for twins in STUDY}
    for twins in (twins_by_seed[seed] for seed in options.seeds):
        dataset = get_dataset(getattr(options, twins.data))
        for job, models in iterate_models(twins, dataset, options.directory, options.out, options.victims):
            for names, seconds in (row for stage in options.stages for row in STAGES[stage]):
                planner = BenchmarkPlanner(options.directory, dataset, seconds)
                for spec in resolve_defence_specs(names):
                    scheduled = planner.schedule_defence(_share_reference(spec), job, models)
                    if not (path := options.out / "records" / scheduled.path.name).exists():
                        _run_locally([scheduled])
                        files.write_file(path, scheduled.path.read_bytes())
                        print(twins.seed, scheduled.name, flush=True)


if __name__ == "__main__":
    main()
