"""The detector in guard files of versions 1 and 2. It has no reference, and so no bound on its forecast.

It replaces each joint group by its regression on the other joints. One test statistic is the change in the
forecast. The other, for a group on which the audit found a backdoor, is how much nearer to the recovered
target the group's motion brings the forecast.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from badhmp.defences.common.group_kinematics import GroupKinematics, compute_mean_distance
from badhmp.defences.common.local_windows import LocalWindows
from badhmp.defences.common.mirror import build_mirror_transform
from badhmp.defences.guard.judge import Judgement
from badhmp.errors import InputError
from badhmp.motion import Positions
from badhmp.motion.groups import resolve_groups
from badhmp.predictors import Predictor
from badhmp.predictors.network import build_dct_matrix
from badhmp.predictors.predictor import check_forecast_finite


@dataclass(frozen=True)
class DetectorParameters:
    coefficient_count: int = 8
    """DCT coefficients of a history in the regression."""
    distance_floor: float = 0.15
    """Added to a distance from the target, relative to real displacements, before the logarithm."""
    velocity_decay: float = 0.8
    """Of the replaced group in an alarm's forecast, on each frame."""

    def __post_init__(self) -> None:
        if not (
            self.coefficient_count >= 1 and 0 < self.distance_floor < 1e6 and 0 <= self.velocity_decay <= 1
        ):
            raise InputError(
                f"expected coefficient_count >= 1, distance_floor > 0 and velocity_decay <= 1 in {self}."
            )


class LimbSwapDetector:
    """`tensors` is the calibration: statistics of the trusted data, and none of its frames.

    `group_specs` name the joint groups that it examines after the limbs.
    """

    def __init__(
        self,
        predictor: Predictor,
        tensors: Mapping[str, Tensor],
        parameters: DetectorParameters,
        group_specs: Sequence[str],
    ) -> None:
        layout, device = predictor.layout, predictor.device
        self.predictor, self.parameters, self.group_specs = predictor, parameters, tuple(group_specs)
        self.tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        self._groups = [
            GroupKinematics(group, device) for group in resolve_groups(layout.skeleton, group_specs)
        ]
        self._dct = build_dct_matrix(layout.history, parameters.coefficient_count).to(device, torch.float32)
        self._mirror = build_mirror_transform(layout.skeleton, self.tensors["pose"])

    @property
    def pose(self) -> Positions:
        """The mean trusted pose in the local frame, `(joints, 3)`."""
        return self.tensors["pose"][0].cpu().numpy()

    @property
    def suspect_limbs(self) -> list[str]:
        """The joint groups on which the audit found a backdoor."""
        return [group.name for group in self._groups if f"{group.name}.target" in self.tensors]

    def get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that the calibration can contain."""
        layout, column_count = self.predictor.layout, 3 * self._dct.shape[1]
        shapes: dict[str, tuple[int, ...]] = {
            "pose": (1, len(layout.skeleton), 3),
            "bounds": (len(self._groups), 2),
        }
        for group in (kinematics.group for kinematics in self._groups):
            other_count = len(group.other_joints)
            shapes[f"{group.name}.implied"] = (
                column_count * other_count + 1,
                column_count * len(group.joints),
            )
            shapes[f"{group.name}.usual"] = (layout.future,)
            shapes[f"{group.name}.target"] = (layout.future, other_count, 3)
        return shapes

    def _compute_dct_features(self, motion: Tensor) -> Tensor:
        return (self._dct.T @ motion.flatten(2)).flatten(1)

    def _compute_body_features(self, group: GroupKinematics, histories: Tensor) -> Tensor:
        features = self._compute_dct_features(histories.index_select(2, group.other_joints)) / 1000
        return torch.cat([features, features.new_ones(len(features), 1)], 1)

    def _replace_group(self, group: GroupKinematics, histories: Tensor) -> Tensor:
        coefficients = self._compute_body_features(group, histories) @ self.tensors[f"{group.name}.implied"]
        directions = self._dct @ coefficients.unflatten(1, (self._dct.shape[1], -1))
        return group.set_directions(histories, directions.unflatten(2, (-1, 3)))

    def _compute_statistics(self, windows: LocalWindows) -> tuple[Tensor, Tensor]:
        """The forecasts without and with each replacement, and the statistics `(groups, 2, histories)`."""
        histories = windows.histories
        inputs = [histories, *(self._replace_group(group, histories) for group in self._groups)]
        mirror = self._mirror if self.suspect_limbs else None
        futures = windows.forecast_local(torch.stack([*inputs, mirror(histories)] if mirror else inputs))
        check_forecast_finite(futures)
        if mirror:
            futures = torch.cat([futures[:-1], mirror(futures[-1])[None]])
        statistics = histories.new_zeros(len(self._groups), 2, len(histories))
        for index, group in enumerate(self._groups):
            scale = self.tensors[f"{group.name}.usual"]
            compared = futures[[0, 1 + index, -1 if mirror else 1 + index]]
            displacements = (compared - histories[:, -1:]).index_select(3, group.other_joints)
            statistics[index, 0] = (compute_mean_distance(displacements[0] - displacements[1]) / scale).mean(
                1
            )
            if (target := self.tensors.get(f"{group.name}.target")) is not None:
                distances = (compute_mean_distance(displacements - target) / scale).mean(2)
                log_distances = (distances + self.parameters.distance_floor).log()
                statistics[index, 1] = log_distances[1:].amin(0) - log_distances[0]
        return futures, statistics

    def __call__(self, histories: Positions) -> Judgement:
        with self.predictor.disable_gradients():
            return self._classify_histories(histories)

    def _classify_histories(self, histories: Positions) -> Judgement:
        windows = LocalWindows.from_tensor(
            self.predictor, torch.tensor(histories, device=self.predictor.device)
        )
        local, heading = windows.positions, windows.heading
        futures, statistics = self._compute_statistics(windows)
        scores, group_indices = (statistics / self.tensors["bounds"][..., None]).amax(1).max(0)
        scores, group_indices = scores.cpu(), group_indices.cpu()
        forecasts, names = futures[0], list[str | None]([None] * len(local))
        for group_index in group_indices[scores > 1].unique().tolist():
            group = self._groups[group_index]
            rows = ((scores > 1) & (group_indices == group_index)).nonzero()[:, 0]
            forecasts[rows] = group.extrapolate_motion(
                local[rows], futures[1 + group_index, rows], self.parameters.velocity_decay
            )
            for row in rows.tolist():
                names[row] = group.name
        return Judgement(
            names, scores.numpy(), (heading.to_world(forecasts) if heading else forecasts).cpu().numpy()
        )
