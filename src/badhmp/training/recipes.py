"""Training hyperparameters, and the presets that pair a recipe with an architecture."""

import math
from dataclasses import dataclass, replace
from typing import Self

from badhmp.errors import InputError
from badhmp.predictors import Architecture
from badhmp.predictors.registry import find_network
from badhmp.predictors.validation import (
    BOOLEAN,
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    allow_none,
    check_fields,
    require_choice,
    require_integer,
    require_range,
)

_WARMUP_FRACTION = 0.05
_CONSTRAINTS = {
    "rate": POSITIVE,
    "epochs": allow_none(POSITIVE),
    "steps": allow_none(require_integer(1)),
    "batch": require_integer(2),
    "schedule": require_choice("cosine", "paper", "drop"),
    "clip": allow_none(POSITIVE),
    "weight_decay": NON_NEGATIVE,
    "decoupled": BOOLEAN,
    "recall": BOOLEAN,
    "nearness": FINITE,
    "velocity_weight": NON_NEGATIVE,
    "balance": require_range(0, 1),
    "mirror": require_range(0, 1),
    "reverse": require_range(0, 1),
    "sharpness": NON_NEGATIVE,
    "muon": NON_NEGATIVE,
}


@dataclass(frozen=True)
class Recipe:
    rate: float
    """The peak learning rate."""
    epochs: float | None = None
    steps: int | None = None
    """With `epochs`, whichever is reached first ends the training."""
    batch: int = 256
    schedule: str = "cosine"
    """`cosine` warms up and decays to zero. `paper` multiplies the learning rate by 0.96 every second epoch.
    `drop` divides it by 30 for the last quarter of the steps.
    """
    clip: float | None = 1.0
    weight_decay: float = 0.0
    decoupled: bool = True
    """Whether weight decay is AdamW's. Otherwise it is added to the gradient of the loss in mm."""
    recall: bool = True
    """Whether the loss includes the observed frames, if the network reconstructs them."""
    nearness: float = 0.0
    """Future frame `t` has the loss weight `t ** -nearness`."""
    velocity_weight: float = 0.0
    """Weight of the velocity error in the loss."""
    balance: float = 0.0
    """From 0, which samples windows uniformly, to 1, which samples actions uniformly."""
    mirror: float = 0.0
    """Fraction of windows with left and right swapped."""
    reverse: float = 0.0
    """Fraction of windows that are reversed in time."""
    sharpness: float = 0.0
    """Radius of adaptive sharpness-aware minimization, relative to the weights' magnitudes. 0 disables it."""
    muon: float = 0.0
    """Muon's learning rate for the hidden matrices, as a multiple of `rate`. At 0, Adam trains them."""

    def __post_init__(self) -> None:
        check_fields(self, _CONSTRAINTS)
        if self.epochs is None and self.steps is None:
            raise InputError("Recipe.epochs or Recipe.steps must be set, got None for both.")

    def count_steps(self, window_count: int) -> int:
        epoch_step_count = (
            math.inf if self.epochs is None else math.ceil(self.epochs * window_count / self.batch)
        )
        return int(min(epoch_step_count, self.steps or math.inf))

    def get_learning_rate(self, step: int, window_count: int) -> float:
        if self.schedule == "paper":
            return self.rate * 0.96 ** (step * self.batch // window_count // 2)
        total_steps = self.count_steps(window_count)
        if self.schedule == "drop":
            return self.rate if step <= 0.75 * total_steps else self.rate / 30
        return (
            self.rate
            * min(1, (step + 1) / (_WARMUP_FRACTION * total_steps))
            * (1 + math.cos(math.pi * step / total_steps))
            / 2
        )

    def with_overrides(
        self, epochs: float | None = None, steps: int | None = None, learning_rate: float | None = None
    ) -> Self:
        """A copy with the given duration or learning rate. None keeps the current value."""
        recipe = self if epochs is None and steps is None else replace(self, epochs=epochs, steps=steps)
        return recipe if learning_rate is None else replace(recipe, rate=learning_rate)

    def to_fine_tuning(self) -> Self:
        """The paper's defence: after 50 epochs, 30 more on 30% of the data, at the final learning rate.

        Other presets keep those proportions: 18% of the steps, at 37.5% of the learning rate.
        """
        return replace(
            self,
            rate=self.rate * 0.96**24,
            epochs=self.epochs and self.epochs * 30 / 50,
            steps=self.steps and math.ceil(self.steps * 30 / 50 * FINE_TUNING_FRACTION),
        )


FINE_TUNING_FRACTION = 0.3

_PAPER_RECIPE = Recipe(rate=0.01, epochs=50, schedule="paper")
_QUICK_RECIPE = Recipe(
    rate=0.04, steps=1000, batch=64, weight_decay=0.1, recall=False, balance=0.8, reverse=0.2
)
_BEST_RECIPE = Recipe(
    rate=0.012,
    steps=3000,
    batch=64,
    weight_decay=0.1,
    nearness=1.1,
    velocity_weight=1.0,
    balance=0.7,
    mirror=0.5,
    reverse=0.4,
    muon=1.5,
)
_QUICK_ARCHITECTURE = Architecture("ltd", width=64, blocks=2, dropout=0.0, output_scale=10.0, pose_scale=0.2)
_BEST_ARCHITECTURE = Architecture(
    "ltd",
    width=80,
    blocks=4,
    coefficients=50,
    dropout=0.05,
    output_scale=3.0,
    pose_scale=0.15,
    velocities=True,
)

_SIMLPE_PAPER_ARCHITECTURE = Architecture(
    "simlpe", width=66, blocks=48, coefficients=50, dropout=0.0, step=10, output_scale=1000.0
)
# The authors' loss is in meters, with weight decay 0.0001, and averages over nine velocities.
_SIMLPE_PAPER_RECIPE = Recipe(
    rate=0.0003,
    steps=40_000,
    schedule="drop",
    clip=None,
    weight_decay=0.1,
    decoupled=False,
    velocity_weight=10 / 9,
    reverse=0.5,
)
_SIMLPE_BEST_ARCHITECTURE = replace(
    _SIMLPE_PAPER_ARCHITECTURE,
    blocks=24,
    coefficients=40,
    context=40,
    step=None,
    output_scale=10.0,
    pose_scale=0.2,
    velocities=True,
)
_SIMLPE_BEST_RECIPE = Recipe(
    rate=0.007,
    steps=20_000,
    batch=128,
    weight_decay=0.02,
    nearness=1.2,
    velocity_weight=1.0,
    mirror=0.5,
    reverse=0.5,
)

PRESETS: dict[str, dict[str, tuple[Architecture, Recipe]]] = {
    "quick": {
        "ltd": (_QUICK_ARCHITECTURE, _QUICK_RECIPE),
        "hri": (replace(_QUICK_ARCHITECTURE, model="hri", context=10), _QUICK_RECIPE),
        "simlpe": (
            replace(
                _SIMLPE_PAPER_ARCHITECTURE,
                blocks=8,
                coefficients=24,
                step=None,
                output_scale=100.0,
                pose_scale=0.2,
            ),
            replace(_QUICK_RECIPE, rate=0.015, steps=3000),
        ),
    },
    "paper": {
        "ltd": (Architecture("ltd"), _PAPER_RECIPE),
        "hri": (Architecture("hri", dropout=0.3, context=10), replace(_PAPER_RECIPE, clip=10_000)),
        "simlpe": (_SIMLPE_PAPER_ARCHITECTURE, _SIMLPE_PAPER_RECIPE),
    },
    "best": {
        "ltd": (_BEST_ARCHITECTURE, _BEST_RECIPE),
        "hri": (replace(_BEST_ARCHITECTURE, model="hri", context=10), _BEST_RECIPE),
        "simlpe": (_SIMLPE_BEST_ARCHITECTURE, _SIMLPE_BEST_RECIPE),
    },
}


_QUICK_MODULE_RECIPE = Recipe(rate=0.012, steps=1000, batch=64, weight_decay=0.1, balance=0.8)
MODULE_RECIPES = {
    "quick": _QUICK_MODULE_RECIPE,
    "paper": _PAPER_RECIPE,
    "best": replace(_QUICK_MODULE_RECIPE, rate=0.004, steps=10_000, mirror=0.5, reverse=0.2),
}
"""The presets of a factory's module, whose architecture is the user's."""


def _check_preset(preset: str) -> None:
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}. Choose from {', '.join(PRESETS)}.")


def find_module_recipe(preset: str) -> Recipe:
    _check_preset(preset)
    return MODULE_RECIPES[preset]


def find_preset(model: str, preset: str) -> tuple[Architecture, Recipe]:
    _check_preset(preset)
    if model in PRESETS[preset]:
        return PRESETS[preset][model]
    # A plug-in defines its presets as a class attribute.
    presets: dict[str, tuple[Architecture, Recipe]] = getattr(find_network(model), "presets", {})
    if preset not in presets:
        raise InputError(f"{model} has no preset {preset!r}. It has {', '.join(presets) or 'none'}.")
    return replace(presets[preset][0], model=model), presets[preset][1]
