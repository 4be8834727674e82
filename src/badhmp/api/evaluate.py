"""Measures a model's CDE and BDE."""

from pathlib import Path
from typing import Any, Unpack

from badhmp.api.models import AnyModel, PredictorFactory, get_data_name
from badhmp.api.module_loader import Description
from badhmp.api.window_crop import build_cropping_transform, crop_windows
from badhmp.attacks.serialization import read_attack
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.files import StrPath
from badhmp.predictors import Predictor, ZeroVelocity
from badhmp.training.evaluation import measure_errors


def evaluate(
    model: AnyModel,
    data: StrPath | Dataset | None = None,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    attack_file: StrPath | None = None,
    validation: bool = False,
    device: str = "auto",
    precision: str = "auto",
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """CDE on the test windows and, with an attack file, BDE. `zero_velocity` has those of the last frame.

    `model` is a file, `zero-velocity`, a plug-in's name, a factory, a predictor, or a function or
    `torch.nn.Module`. Without a description it maps `(batch, history, joints, 3)` to
    `(batch, future, joints, 3)` in mm with Y up, whatever the load keywords say about the files of `data`.
    """
    factory = PredictorFactory(model, device, precision, weights=weights, description=description)
    full_dataset = factory.load_dataset(data, LoadOptions(**load_keywords), validation, progress)
    dataset, data_name = crop_windows(full_dataset, factory.layout), get_data_name(data, full_dataset)
    predictor = factory.create_predictor(dataset.layout, data_name)
    attack = None if attack_file is None else read_attack(Path(attack_file))
    # An attack has the window length of the data or, if it was built on cropped windows, of the model.
    attacked_dataset = full_dataset if attack and attack.layout.length != dataset.layout.length else dataset
    if attack:
        attack.layout.require_compatible(attacked_dataset.layout, attack_file, data_name)

    def measure_metrics(scored_predictor: Predictor) -> dict[str, Any]:
        transform = attack and build_cropping_transform(
            attack.apply_in_place, attacked_dataset, dataset.layout
        )
        return {
            "cde": measure_errors(scored_predictor, dataset),
            "bde": measure_errors(scored_predictor, dataset, transform) if transform else None,
        }

    metrics = measure_metrics(predictor)
    return {
        **dataset.get_provenance(),
        **factory.get_provenance(predictor),
        "fps": dataset.layout.fps,
        "frame": "world" if dataset.layout.has_root_motion else "root",
        "windows": len(dataset.test),
        "joint_names": list(dataset.layout.skeleton.joint_names),
        **metrics,
        "zero_velocity": measure_metrics(ZeroVelocity(dataset.layout)),
    }
