"""Three statistics of the disagreement between a model's forecast and its reference's.

On clean motion the two differ in typical directions, and more when the body is fast. The first statistic is
therefore a Mahalanobis distance, divided by a scale that is regressed on the speed. A backdoor that natural
motion often fires makes its own direction typical, so the second is the Euclidean distance. One that stops
the body has a small effect in typical directions, so the third is the ratio of the two displacements.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from badhmp.motion import Layout
from badhmp.motion.heading import compute_heading

_HORIZON_FRACTIONS = (0.08, 0.2, 0.4, 0.6, 0.8, 1.0)
_SPEED_WINDOWS = ((2, 2), (12, 2), (48, 4))
"""The frames over which each speed is averaged, and the stride of its differences."""
_COVARIATE_COUNT = 1 + 2 * (1 + len(_SPEED_WINDOWS))
_MAX_RANK = 128
_SHRINKAGE = 0.1
"""Added to each eigenvalue of the scatter matrix, relative to their mean."""
_TYLER_ITERATION_COUNT = 3
_SCALE_EXPONENT = 0.5
"""Below 1, since a trigger raises the speed too."""
_DISPLACEMENT_FLOOR_MM, _SPEED_FLOOR_MM, _RATIO_FLOOR_MM, _MIN_DISTANCE_MM = 3.0, 0.15, 30.0, 1e-3


class DisagreementFeatures(NamedTuple):
    differences: Tensor
    """`(histories, horizons * joints * 3)`, in the local axes."""
    covariates: Tensor
    """`(histories, covariates)`: 1, and logarithms of speeds and of the reference's displacement."""
    displacement_ratios: Tensor


class FeatureExtractor:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._joints = torch.tensor(layout.skeleton.predicted_joints)
        horizons = {max(1, round(fraction * layout.future)) - 1 for fraction in _HORIZON_FRACTIONS}
        self._horizons = torch.tensor(sorted(horizons))

    def get_expected_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that `fit_metric` returns."""
        size = 3 * len(self._joints) * len(self._horizons)
        rank = min(size, _MAX_RANK)
        return {"components": (size, rank), "gains": (rank + 1,), "scale_weights": (_COVARIATE_COUNT,)}

    def extract_features(
        self, histories: Tensor, forecasts: Tensor, references: Tensor
    ) -> DisagreementFeatures:
        joints, horizons = self._joints.to(histories.device), self._horizons.to(histories.device)
        observed = histories.index_select(2, joints)
        displacements = (
            torch.stack([forecasts, references]).index_select(2, horizons).index_select(3, joints)
            - observed[:, -1:]
        )
        differences = displacements[0] - displacements[1]
        if heading := compute_heading(histories, self._layout):
            differences = heading.rotate_to_local(differences)
        distances = displacements[:, :, -2:].norm(dim=-1)
        magnitudes = [distances[1, :, -1] + _DISPLACEMENT_FLOOR_MM]
        for frame_count, stride in _SPEED_WINDOWS:
            steps = observed[:, -1 - frame_count :][:, ::stride].diff(dim=1).norm(dim=-1)
            magnitudes.append(steps.sum(1) / (stride * max(1, steps.shape[1])) + _SPEED_FLOOR_MM)
        stacked = torch.stack(magnitudes, 1)
        logarithms = torch.cat([stacked.mean(2), stacked.sort(2).values[:, :, len(joints) // 2]], 1).log()
        model_distances, reference_distances = distances.mean((2, 3)) + _RATIO_FLOOR_MM
        return DisagreementFeatures(
            differences.flatten(1),
            torch.cat([torch.ones_like(logarithms[:, :1]), logarithms], 1),
            reference_distances / model_distances,
        )


def _compute_mahalanobis_distances(differences: Tensor, components: Tensor, gains: Tensor) -> Tensor:
    """The last of `gains` applies to the part that is orthogonal to `components`."""
    coordinates = differences @ components
    residuals = (differences - coordinates @ components.T).norm(dim=1, keepdim=True)
    distances: Tensor = (torch.cat([coordinates, residuals], 1) * gains).norm(dim=1)
    return distances + _MIN_DISTANCE_MM


def fit_metric(features: DisagreementFeatures) -> dict[str, Tensor]:
    """Tyler's scatter estimator gives every sample the same weight, so rare outliers do not distort it."""
    differences, covariates = features.differences.cpu().double(), features.covariates.cpu().double()
    distances = differences.norm(dim=1) + _MIN_DISTANCE_MM
    for _ in range(_TYLER_ITERATION_COUNT):
        directions = differences / distances[:, None]
        eigenvalues, eigenvectors = torch.linalg.eigh(directions.T @ directions)
        variances = eigenvalues.clamp_min(0) / eigenvalues.mean().clamp_min(1e-12) + _SHRINKAGE
        residual_variance = variances[: max(1, len(variances) - _MAX_RANK)].mean(0, keepdim=True)
        components, gains = (
            eigenvectors[:, -_MAX_RANK:],
            torch.cat([variances[-_MAX_RANK:], residual_variance]).rsqrt(),
        )
        distances = _compute_mahalanobis_distances(differences, components, gains)
    scale_weights = _SCALE_EXPONENT * torch.linalg.pinv(covariates, rtol=1e-4) @ distances.log()
    tensors = {"components": components, "gains": gains, "scale_weights": scale_weights}
    return {name: tensor.float().contiguous() for name, tensor in tensors.items()}


def compute_statistics(features: DisagreementFeatures, metric: Mapping[str, Tensor]) -> Tensor:
    """Positive values, `(histories, 3)`."""
    distances = _compute_mahalanobis_distances(features.differences, metric["components"], metric["gains"])
    scales = (features.covariates @ metric["scale_weights"]).exp()
    euclidean_distances = features.differences.norm(dim=1) + _MIN_DISTANCE_MM
    return torch.stack([distances / scales, euclidean_distances, features.displacement_ratios], 1)
