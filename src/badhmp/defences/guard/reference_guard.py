"""The default guard: compares the model's forecast with that of a reference distilled from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import GuardMethod
from badhmp.defences.guard.attribution import GroupAttribution
from badhmp.defences.guard.bound import bound_forecasts
from badhmp.defences.guard.judge import Judgement
from badhmp.defences.reference.alarm import DEFAULT_FALSE_ALARMS_PER_HOUR, AlarmThreshold
from badhmp.defences.reference.distillation import Distillation
from badhmp.defences.setting import Setting
from badhmp.motion import Positions
from badhmp.motion.groups import resolve_groups
from badhmp.motion.heading import to_local_frame
from badhmp.predictors import NetworkPredictor, Predictor
from badhmp.predictors.validation import NON_NEGATIVE, POSITIVE

DEFAULT_MAX_DEVIATION_MM = 100.0
_POSE_WINDOW_COUNT = 1000
_MAX_METRIC_HISTORY_COUNT = 2000
_METRIC_STREAM = 4


class Comparison(NamedTuple):
    scores: NDArray[np.float32]
    """Above 1 is an alarm. Infinite if the model's forecast is not finite."""
    forecasts: Positions
    reference_forecasts: Positions


@dataclass(frozen=True, eq=False, kw_only=True)
class ReferenceDetector:
    """Takes histories `(histories, frames, joints, 3)` in the layout of `predictor`."""

    predictor: Predictor
    reference: NetworkPredictor
    threshold: AlarmThreshold
    pose: Positions
    """The mean trusted pose in the local frame, `(joints, 3)`."""
    max_deviation_mm: float = DEFAULT_MAX_DEVIATION_MM
    held_out_seconds: float = 0.0
    """Duration of the trusted motion that `threshold` was calibrated on."""
    group_specs: Sequence[str] = ()
    """The joint groups that an alarm can name, in addition to the limbs and the head and torso."""
    suspect_limbs: Sequence[str] = ()
    """The joint groups on which the audit found a backdoor."""
    audit_untested: str | None = None
    """Reason that the audit was inconclusive, or None."""

    def __post_init__(self) -> None:
        NON_NEGATIVE.check_value("max_deviation_mm", self.max_deviation_mm)
        resolve_groups(self.predictor.layout.skeleton, self.group_specs)

    @cached_property
    def _attribution(self) -> GroupAttribution:
        pose = torch.tensor(self.pose, device=self.reference.device)
        return GroupAttribution(self.predictor.layout, pose, self.group_specs)

    def _run_models(self, histories: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with self.predictor.disable_gradients():
            forecasts = self.predictor(histories).to(histories.device)
        with self.reference.disable_gradients():
            reference_forecasts = self.reference(histories)
            scores = self.threshold.compute_scores(histories, forecasts, reference_forecasts)
            # A score need not depend on every coordinate, so it can be finite although a forecast is not.
            is_valid = forecasts.flatten(1).sum(1).isfinite() & ~scores.isnan()
            return scores.where(is_valid, math.inf), forecasts, reference_forecasts

    def forecast_unbounded(self, histories: Positions) -> Comparison:
        """One pass of each model. `forecasts` are the model's own."""
        results = self._run_models(torch.tensor(histories, device=self.reference.device))
        scores, forecasts, reference_forecasts = (tensor.cpu().numpy() for tensor in results)
        return Comparison(scores, forecasts, reference_forecasts)

    def compare_forecasts(self, histories: Positions) -> Comparison:
        """One pass of each model. `forecasts` are within `max_deviation_mm` of the reference's."""
        scores, forecasts, reference_forecasts = self.forecast_unbounded(histories)
        bounded = bound_forecasts(forecasts, reference_forecasts, scores > 1, self.max_deviation_mm)
        return Comparison(scores, bounded, reference_forecasts)

    def attribute_alarms(self, histories: Positions) -> list[str]:
        """The joint group that causes each history's disagreement. It costs one pass for each group."""
        return self._attribution.find_groups(
            torch.tensor(histories, device=self.reference.device),
            lambda variants: self._run_models(variants)[0],
        )

    def __call__(self, histories: Positions) -> Judgement:
        scores, forecasts, _ = self.compare_forecasts(histories)
        alarms = scores > 1
        names = iter(self.attribute_alarms(histories[alarms]) if alarms.any() else ())
        return Judgement([next(names) if is_alarm else None for is_alarm in alarms], scores, forecasts)


@dataclass(frozen=True, kw_only=True)
class ReferenceGuard(GuardMethod):
    version: int = 2
    distillation: Distillation = Distillation()
    false_alarms_per_hour: float = DEFAULT_FALSE_ALARMS_PER_HOUR
    """Target rate of alarm episodes on motion like the trusted data."""
    max_deviation_mm: float = DEFAULT_MAX_DEVIATION_MM
    """Limit on the distance of each returned joint position from the reference's."""

    def __post_init__(self) -> None:
        POSITIVE.check_value("false_alarms_per_hour", self.false_alarms_per_hour)
        NON_NEGATIVE.check_value("max_deviation_mm", self.max_deviation_mm)

    def calibrate_detector(
        self, predictor: Predictor, trusted: Windows, audit: Audit, setting: Setting
    ) -> ReferenceDetector:
        layout = predictor.layout
        learned, held_out = self.distillation.split_trusted(trusted, predictor)
        network = self.distillation.train_reference(predictor, learned, setting)
        reference = NetworkPredictor(network, layout, setting.hardware)
        windows = to_local_frame(trusted[:: 1 + len(trusted) // _POSE_WINDOW_COUNT], layout)
        history_count = min(_MAX_METRIC_HISTORY_COUNT, self.distillation.history_count)
        synthesized = self.distillation.synthesis.generate_windows(
            learned, layout, history_count, setting.random(_METRIC_STREAM)
        )
        return ReferenceDetector(
            predictor=predictor,
            reference=reference,
            threshold=AlarmThreshold.calibrate(
                predictor, reference, synthesized, held_out, float(self.false_alarms_per_hour)
            ),
            pose=windows[:, layout.history - 1].mean(0),
            max_deviation_mm=float(self.max_deviation_mm),
            held_out_seconds=int(np.count_nonzero(held_out.get_coverage_mask())) / layout.true_fps,
            group_specs=tuple(setting.groups),
            suspect_limbs=tuple(suspect.limb for suspect in audit.backdoors),
            audit_untested=audit.untested,
        )
