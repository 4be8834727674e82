"""Forecasting with a trained full-size network: one window, and a whole test split."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from badhmp.datasets import Dataset
from badhmp.motion import Layout, Positions
from badhmp.predictors import NetworkPredictor
from badhmp.predictors.hardware import Hardware
from badhmp.training.evaluation import measure_errors
from badhmp.training.recipes import Recipe, find_preset
from benchmarks.parity import convert_plain_network, train_plain
from benchmarks.timing import benchmark_interleaved


class PlainPredictor:
    def __init__(self, network: torch.nn.Module, layout: Layout, device: torch.device) -> None:
        self.network, self.layout, self.device = network.eval(), layout, device

    @torch.inference_mode()
    def forecast(self, history: ArrayLike) -> Positions:
        skeleton, future, histories = self.layout.skeleton, self.layout.future, torch.as_tensor(history)
        output = self.network(histories[:, :, skeleton.predicted_joints].flatten(2).to(self.device))
        forecasts = histories[:, -1:].repeat(1, future, 1, 1)
        forecasts[:, :, skeleton.predicted_joints] = output[:, -future:].unflatten(2, (-1, 3)).cpu()
        forecasts[:, :, list(skeleton.copied)] = forecasts[:, :, list(skeleton.copied.values())]
        return forecasts.numpy()


def measure_forecasts(model: str, dataset: Dataset, hardware: Hardware) -> Iterator[dict[str, object]]:
    """The network is trained for 60 steps, so that its batch norms and output have a realistic scale."""
    architecture = replace(find_preset(model, "paper")[0], dropout=0.0)
    plain_network = train_plain(architecture, Recipe(rate=0.01, steps=60, batch=16), dataset, 0, hardware)
    predictors = {
        "plain": PlainPredictor(plain_network, dataset.layout, hardware.device),
        "tuned": NetworkPredictor(
            convert_plain_network(plain_network, architecture, dataset), dataset.layout, hardware
        ),
    }
    history = dataset.test[:1][:, : dataset.layout.history]
    seconds = benchmark_interleaved(
        {
            name: lambda predictor=predictor: predictor.forecast(history)
            for name, predictor in predictors.items()
        }
    )
    yield {"work": f"{model.upper()}, one forecast", "seconds": seconds}

    errors = {}

    def evaluate_predictor(name: str) -> None:
        errors[name] = list(measure_errors(predictors[name], dataset)["actions"].values())

    seconds = benchmark_interleaved(
        {name: lambda name=name: evaluate_predictor(name) for name in predictors}, round_count=1
    )
    max_difference_mm = float(np.abs(np.subtract(*errors.values())).max())
    yield {
        "work": f"{model.upper()}, evaluating {len(dataset.test):,} windows",
        "seconds": seconds,
        "mm": max_difference_mm,
    }
