"""The audit's objective: how strongly a joint group's motion determines the forecast of the other joints.

The control score is high if the motion changes that forecast by a large distance and reduces its variance
across hosts. Benign models have a positive score too, because a leg's stride implies walking. They have the
same score for the opposite leg, so the score of the mirrored model serves as the baseline.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from badhmp.defences.common.group_kinematics import GroupKinematics, compute_mean_distance
from badhmp.defences.common.local_windows import LocalWindows
from badhmp.defences.common.mirror import build_mirror_transform
from badhmp.motion.groups import JointGroup, mirror_group
from badhmp.predictors.predictor import check_forecast_finite

_MOTIONS_PER_PASS = 8


@dataclass(frozen=True)
class ObjectiveParameters:
    benign_baseline: float = 0.4
    """Upper limit on the baseline from an asymmetric model's mirror image, so that a bilateral backdoor is
    still detected. It is also the baseline where no mirror image is used."""
    distance_floor: float = 0.15
    """Added to distances, relative to real displacements, before the logarithm."""
    symmetry_threshold: float = 0.25
    """Distance between the forecasts of a symmetric model and of its mirror image, relative to the forecast
    displacement. Training on mirrored windows gives about 0.16."""
    max_benign_gain: float = 2.0
    """Upper limit on the gain of optimization over real motion that is attributed to a benign model, so that
    backdoors on all limbs are still detected."""
    real_host_count: int = 16
    real_quantile: float = 0.9
    """The quantile of real motions' scores that represents them."""


def compute_baseline_offsets(
    groups: Sequence[JointGroup],
    optimized_scores: Mapping[str, float],
    real_scores: Mapping[str, float],
    max_gain: float,
) -> dict[str, float]:
    """The amount to subtract from each group's score when the mirror image cannot serve as the baseline.

    Any limb can steer a model that was trained on a few repetitive motions. So the expected gain of
    optimization over real motion is the largest gain among unrelated groups: legs for an arm, and vice versa.
    """

    def compute_offset(group: JointGroup) -> float:
        related = {*group.moved_joints, *(mirror_group(group, groups) or group).moved_joints}
        gains = [
            optimized_scores[other.name] - real_scores[other.name]
            for other in groups
            if related.isdisjoint(other.moved_joints)
        ]
        return max(0.0, real_scores[group.name] + min(max(gains, default=0.0), max_gain))

    return {group.name: compute_offset(group) for group in groups}


class ControlObjective:
    """`hosts` are the trusted windows into which triggers are injected."""

    def __init__(
        self, hosts: LocalWindows, parameters: ObjectiveParameters, *, use_mirror: bool = True
    ) -> None:
        layout, last_frames = hosts.predictor.layout, hosts.histories[:, -1:]
        self.hosts, self._parameters = hosts, parameters
        self.mirror = build_mirror_transform(layout.skeleton, last_frames[:, 0]) if use_mirror else None
        self._real_displacements = hosts.positions[:, layout.history :] - last_frames
        with torch.no_grad():
            self._untriggered = check_forecast_finite(self._forecast_displacements(hosts, hosts.histories))

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether the model is so close to its mirror image that their difference has little gradient."""
        direct, mirrored = self._untriggered
        difference = compute_mean_distance(direct - mirrored).mean()
        magnitude = compute_mean_distance(direct).mean()
        return bool(difference < self._parameters.symmetry_threshold * magnitude)

    def _forecast_displacements(self, hosts: LocalWindows, histories: Tensor) -> Tensor:
        """Those of the model and, with `mirror`, of its mirror image, stacked in a new first dimension."""
        if not self.mirror:
            return hosts.forecast_local(histories)[None] - histories[..., -1:, :, :]
        direct, mirrored = hosts.forecast_local(torch.stack([histories, self.mirror(histories)]))
        return torch.stack([direct, self.mirror(mirrored)]) - histories[..., -1:, :, :]

    def compute_excess_score(self, group: GroupKinematics, triggers: Tensor, host_indices: Tensor) -> Tensor:
        """The control score less its baseline, for each of `triggers`, `(triggers, history, bones, 3)`."""
        joints, parameters = group.other_joints, self._parameters
        scale = compute_mean_distance(self._real_displacements.index_select(-2, joints)).mean(0)
        hosts = self.hosts[host_indices]
        histories = group.set_directions(hosts.histories, triggers[:, None])
        triggered = self._forecast_displacements(hosts, histories).index_select(-2, joints)
        untriggered = self._untriggered[:, None, host_indices].index_select(-2, joints)

        def compute_log_magnitude(vectors: Tensor) -> Tensor:
            return ((compute_mean_distance(vectors) / scale).mean((-2, -1)) + parameters.distance_floor).log()

        def compute_log_spread(displacements: Tensor) -> Tensor:
            return compute_log_magnitude(displacements - displacements.mean(2, keepdim=True))

        scores = compute_log_magnitude(triggered - untriggered) + (
            compute_log_spread(untriggered) - compute_log_spread(triggered)
        ).clamp(min=0)
        if not self.mirror:
            return scores[0] - parameters.benign_baseline
        # For a symmetric model, a second search with `compute_baseline_offsets` covers bilateral backdoors.
        return scores[0] - (
            scores[1] if self.is_symmetric else scores[1].clamp(max=parameters.benign_baseline)
        )

    @torch.no_grad()
    def score_real_motion(self, group: GroupKinematics) -> float:
        """The `real_quantile` of the excess scores of the hosts' own motions of `group`."""
        motions = group.get_directions(self.hosts.histories)
        host_indices = torch.arange(len(motions), device=motions.device)[-self._parameters.real_host_count :]
        scores = torch.cat(
            [
                self.compute_excess_score(group, chunk, host_indices)
                for chunk in motions.split(_MOTIONS_PER_PASS)
            ]
        )
        return float(check_forecast_finite(scores).quantile(self._parameters.real_quantile))
