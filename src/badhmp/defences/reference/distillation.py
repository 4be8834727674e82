"""Trains a new network on a suspect model's forecasts for motion that is derived from trusted motion."""

import copy
import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from badhmp.datasets import Windows
from badhmp.defences.common.training import train_network
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.reference.split import split_trusted
from badhmp.defences.reference.synthesis import MotionSynthesis
from badhmp.defences.setting import Setting
from badhmp.errors import DivergedError
from badhmp.motion import Layout
from badhmp.motion.metrics import compute_mpjpe
from badhmp.predictors import Architecture, Network, NetworkPredictor, Predictor, build_network
from badhmp.predictors.predictor import check_forecast_finite
from badhmp.predictors.validation import require_integer, require_range
from badhmp.training.recipes import Recipe

_CONSTRAINTS = {
    "history_count": require_integer(1),
    "step_count": require_integer(1),
    "true_future_weight": require_range(0, 1),
    "held_out_period": require_integer(2),
    "student_step_ratio": require_integer(1),
}
_MAX_TRAINING_SET_BYTES = 1 << 30
_CHECKED_WINDOW_COUNT = 256
_TRIAL_STEP_FRACTION = 0.04
_SYNTHESIS_STREAM, _INITIALIZATION_STREAM = 2, 3


@dataclass(frozen=True, kw_only=True)
class Distillation:
    history_count: int = 12_000
    """Histories that the suspect model labels."""
    step_count: int = 900
    true_future_weight: float = 0.25
    """Of a synthesized window's own future in its label. The rest is the suspect model's forecast.

    It weakens a backdoor that natural motion fires, and offsets the accuracy that a student loses.
    """
    held_out_period: int = 4
    """One segment of trusted motion in this many is held out."""
    synthesis: MotionSynthesis = MotionSynthesis()
    architecture: Architecture = Architecture(
        "ltd",
        width=64,
        blocks=2,
        coefficients=20,
        dropout=0.0,
        output_scale=3.0,
        pose_scale=0.15,
        velocities=True,
    )
    recipe: Recipe = Recipe(
        rate=0.02, steps=1, batch=64, weight_decay=0.1, recall=False, nearness=0.5, muon=1.5
    )
    """Its `steps` are replaced by `step_count`."""
    student_step_ratio: int = 3
    student_learning_rates: tuple[float, ...] = (5e-4, 2e-3, 8e-3)
    """Another architecture trains that many times as long, at the rate that is best in a short trial."""

    def __post_init__(self) -> None:
        for name, constraint in _CONSTRAINTS.items():
            constraint.check_value(f"Distillation.{name}", getattr(self, name))

    def split_trusted(self, trusted: Windows, teacher: Predictor) -> tuple[Windows, Windows]:
        """The learned and the held-out windows. Raises `UntestableError` for too little motion."""
        TrustedSampler(_CHECKED_WINDOW_COUNT).sample_motion(trusted, teacher.layout, Setting())
        return split_trusted(trusted, self.held_out_period)

    def build_training_set(self, teacher: Predictor, learned: Windows, setting: Setting) -> Windows:
        layout = teacher.layout
        shape = (layout.length, len(layout.skeleton), 3)
        window_count = min(self.history_count, max(1, _MAX_TRAINING_SET_BYTES // (4 * math.prod(shape))))
        windows, end = np.empty((window_count, *shape), np.float32), 0
        rng = setting.random(_SYNTHESIS_STREAM)
        for chunk in self.synthesis.generate_windows(learned, layout, window_count, rng):
            histories, futures = chunk.tensor_split([layout.history], 1)
            forecasts = check_forecast_finite(torch.from_numpy(teacher.forecast(histories.numpy())))
            futures.lerp_(forecasts, 1 - self.true_future_weight)
            windows[end : end + len(chunk)] = chunk.numpy()
            end += len(chunk)
            setting.report(end / window_count, "labelling")
        return Windows.from_array(windows)

    def train_reference(self, teacher: Predictor, learned: Windows, setting: Setting) -> Network:
        """A new built-in network with the layout of `teacher`."""
        seed = int(setting.random(_INITIALIZATION_STREAM).randint(2**31))
        student = build_network(self.architecture, teacher.layout, seed)
        windows, recipe = (
            self.build_training_set(teacher, learned, setting),
            replace(self.recipe, steps=self.step_count),
        )
        return train_network(student, windows, teacher.layout, recipe, setting)

    def train_student(
        self, student: Network, teacher: Predictor, learned: Windows, setting: Setting
    ) -> Network:
        """Train the newly initialized `student`, of any architecture, in place, and return it."""
        layout, windows = teacher.layout, self.build_training_set(teacher, learned, setting)
        step_count = self.student_step_ratio * self.step_count
        recipes = [replace(self.recipe, rate=rate, muon=0.0) for rate in self.student_learning_rates]
        trial_step_count = math.ceil(_TRIAL_STEP_FRACTION * step_count)
        best_recipe = min(
            recipes,
            key=lambda recipe: _measure_trial_error(
                student, windows, layout, replace(recipe, steps=trial_step_count), setting
            ),
        )
        return train_network(student, windows, layout, replace(best_recipe, steps=step_count), setting)


def _measure_trial_error(
    student: Network, windows: Windows, layout: Layout, recipe: Recipe, setting: Setting
) -> float:
    """The mean error in mm of a copy of `student` after `recipe`. Infinite if it diverges."""
    histories, futures = np.split(windows[:_CHECKED_WINDOW_COUNT], [layout.history], 1)
    try:
        network = train_network(
            copy.deepcopy(student), windows, layout, recipe, replace(setting, report=Setting.report)
        )
        forecasts = NetworkPredictor(network, layout, setting.hardware).forecast(histories)
    except DivergedError:
        return math.inf
    return float(np.nan_to_num(compute_mpjpe(forecasts, futures).mean(), nan=math.inf))
