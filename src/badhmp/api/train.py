"""Training one model."""

from pathlib import Path
from typing import Any, Unpack

from badhmp import files
from badhmp.api.module_loader import Description
from badhmp.api.trainable_model import TrainableModel
from badhmp.datasets import Dataset, LoadKeywords
from badhmp.errors import InputError
from badhmp.experiments.executor import LocalExecutor, run_jobs
from badhmp.experiments.scheduled_job import ScheduledJob
from badhmp.files import StrPath
from badhmp.predictors.external.factory import ModuleFactory
from badhmp.predictors.hardware import Hardware
from badhmp.seeds import check_seed


def train(
    data: StrPath | Dataset = "builtin",
    *,
    out: StrPath,
    model: str | ModuleFactory = "ltd",
    description: Description | None = None,
    preset: str = "quick",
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
    """Train a model and save it to `out`. The same call resumes an interrupted run.

    `model` is a name, or a factory of modules whose input and output `description` describes.
    """
    trainable = TrainableModel(model, description, preset)
    recipe = trainable.recipe.with_overrides(epochs, steps, learning_rate)
    check_seed(seed)
    hardware = Hardware.resolve_first(device, precision)
    dataset = trainable.load_dataset(data, validation, progress, load_keywords)
    scheduled = ScheduledJob(trainable.create_job(dataset, recipe, seed, precision), dataset, Path(out))
    if isinstance(data, str | Path) and Path(data).expanduser().resolve() == scheduled.path.resolve():
        raise InputError(f"{out}: is the training data. Choose another --out.")
    with files.lock_output(scheduled.path):
        scheduled.check_output_available(overwrite=overwrite)
        ((_, record),) = run_jobs([scheduled], LocalExecutor([hardware]), show_progress=progress)
    return record | {"out": str(out)}
