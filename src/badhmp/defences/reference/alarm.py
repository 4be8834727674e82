"""The threshold on the disagreement between a model and its reference, for a false alarm rate."""

from collections.abc import Iterable, Mapping
from statistics import NormalDist
from typing import Self

import numpy as np
import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.defences.reference.disagreement import (
    DisagreementFeatures,
    FeatureExtractor,
    compute_statistics,
    fit_metric,
)
from badhmp.motion import Layout, Positions
from badhmp.predictors import Predictor
from badhmp.predictors.predictor import check_forecast_finite

DEFAULT_FALSE_ALARMS_PER_HOUR = 3.0
_INDEPENDENT_SCORES_PER_HOUR = 5 * 3600
"""Fewer than the frames, since consecutive scores are correlated."""
_UPPER_QUANTILE = 0.9
_MIN_LOG_DEVIATION = 0.05
_MAX_LOG_DEVIATIONS = (0.35, 0.55, 0.35)
"""For each statistic. A wider spread comes from outliers, such as natural motion that fires a backdoor."""
_SUBJECT_MARGIN = 1.45
"""Factor on the thresholds, since an unseen person's motion scores higher than a trusted person's."""
_MAX_HELD_OUT_HISTORY_COUNT = 2000


def extrapolate_thresholds(statistics: Tensor, false_alarms_per_hour: float) -> Tensor:
    """For each column of `statistics`, the value that a log-normal fit exceeds at its share of the rate.

    A minute of motion cannot show a rate of a few per hour, so the tail is extrapolated. The fit uses two
    quantiles, because natural motion in the held-out data may fire the backdoor.
    """
    median, upper = statistics.log().quantile(statistics.new_tensor([0.5, _UPPER_QUANTILE]), 0)
    deviations = ((upper - median) / NormalDist().inv_cdf(_UPPER_QUANTILE)).clamp_min(_MIN_LOG_DEVIATION)
    deviations = deviations.minimum(statistics.new_tensor(_MAX_LOG_DEVIATIONS))
    probability = false_alarms_per_hour / statistics.shape[1] / _INDEPENDENT_SCORES_PER_HOUR
    return torch.exp(median - deviations * NormalDist().inv_cdf(min(max(probability, 1e-300), 0.5)))


def _extract_features(
    predictor: Predictor, reference: Predictor, chunks: Iterable[Positions]
) -> DisagreementFeatures:
    extractor, features = FeatureExtractor(predictor.layout), []
    for histories in chunks:
        forecasts = (
            check_forecast_finite(torch.from_numpy(model.forecast(histories)))
            for model in (predictor, reference)
        )
        features.append(extractor.extract_features(torch.from_numpy(histories), *forecasts))
    return DisagreementFeatures(*map(torch.cat, zip(*features, strict=True)))


class AlarmThreshold:
    """`tensors` are statistics of the two models' forecasts. They contain no trusted frame."""

    def __init__(self, layout: Layout, tensors: Mapping[str, Tensor], false_alarms_per_hour: float) -> None:
        self._extractor, self.false_alarms_per_hour = FeatureExtractor(layout), false_alarms_per_hour
        self.tensors = {name: tensor.float() for name, tensor in tensors.items()}
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        if shapes != (
            expected := self._extractor.get_expected_shapes() | {"thresholds": (len(_MAX_LOG_DEVIATIONS),)}
        ):
            raise ValueError(f"its alarm threshold has the shapes {shapes}; expected {expected}")
        if not ((tensors["thresholds"] > 0).all() and (tensors["gains"] > 0).all()):
            raise ValueError("its alarm threshold and gains must be above 0")

    @classmethod
    def calibrate(
        cls,
        predictor: Predictor,
        reference: Predictor,
        synthesized: Iterable[Tensor],
        held_out: Windows,
        false_alarms_per_hour: float,
    ) -> Self:
        """Fit the metric on chunks of `synthesized` windows, and the thresholds on `held_out` alone."""
        layout = predictor.layout
        chunks = (windows[:, : layout.history].numpy() for windows in synthesized)
        metric = fit_metric(_extract_features(predictor, reference, chunks))
        starts = np.union1d(held_out.starts, held_out.starts + layout.future)
        starts = starts[:: 1 + len(starts) // _MAX_HELD_OUT_HISTORY_COUNT]
        histories = Windows(held_out.blocks, starts, np.zeros_like(starts), layout.history)
        statistics = compute_statistics(_extract_features(predictor, reference, histories.chunks()), metric)
        thresholds = _SUBJECT_MARGIN * extrapolate_thresholds(statistics, false_alarms_per_hour)
        return cls(layout, metric | {"thresholds": thresholds}, false_alarms_per_hour)

    def compute_scores(self, histories: Tensor, forecasts: Tensor, reference_forecasts: Tensor) -> Tensor:
        """One score for each history. Above 1 is an alarm."""
        tensors = {name: tensor.to(histories.device) for name, tensor in self.tensors.items()}
        features = self._extractor.extract_features(histories, forecasts, reference_forecasts)
        return (compute_statistics(features, tensors) / tensors["thresholds"]).amax(1)
