"""95% confidence intervals of rates, and the area under the ROC curve."""

import math
from statistics import NormalDist

import numpy as np
import torch
from numpy.typing import ArrayLike

_TAIL_PROBABILITY = 0.025
_BISECTION_STEP_COUNT = 50


def compute_wilson_interval(count: int, total: int) -> tuple[float, float]:
    """Of the probability of an event that occurred `count` times in `total` independent trials."""
    z = NormalDist().inv_cdf(1 - _TAIL_PROBABILITY)
    center = count + z**2 / 2
    radius = z * math.sqrt(count * (total - count) / total + z**2 / 4)
    return max(0.0, (center - radius) / (total + z**2)), min(1.0, (center + radius) / (total + z**2))


def _compute_gamma_quantile(shape: int, probability: float) -> float:
    lower, upper = 0.0, 2.0 * shape + 10
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (lower + upper) / 2
        if torch.special.gammainc(*torch.tensor([shape, middle], dtype=torch.float64)) < probability:
            lower = middle
        else:
            upper = middle
    return upper


def compute_poisson_interval(count: int, hours: float) -> tuple[float, float]:
    """The exact (Garwood) interval of the events per hour."""
    lower = _compute_gamma_quantile(count, _TAIL_PROBABILITY) if count else 0.0
    return lower / hours, _compute_gamma_quantile(count + 1, 1 - _TAIL_PROBABILITY) / hours


def compute_auroc(positive_scores: ArrayLike, negative_scores: ArrayLike) -> float:
    """The probability that a positive sample scores higher than a negative one. A tie counts as a half."""
    positives, negatives = np.asarray(positive_scores), np.sort(np.asarray(negative_scores))
    ranks = np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")
    return float(ranks.mean() / (2 * len(negatives)))
