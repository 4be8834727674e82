"""Detects poisoned windows: a joint group's motion is similar on dissimilar bodies, and so is the future.

The statistics of real motion are nearly symmetric in time, so among windows that match in one group the
futures vary as much as the histories. An injected future is a function of the last pose alone.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from badhmp.defences.scan.findings import Campaign, describe_group
from badhmp.defences.scan.neighbors import find_nearest_neighbors
from badhmp.defences.scan.window_features import WindowFeatures, subsample_evenly

_CLUSTERS_PER_PASS = 128


@dataclass(frozen=True)
class SharedTargetParameters:
    cluster_sizes: tuple[int, ...] = (32, 10)
    """Neighbourhood sizes in descending order, for large campaigns and for small ones."""
    max_variance_ratios: tuple[float, ...] = (0.12, 0.03)
    """For each size, the limit on the residual variance of the futures relative to that of the histories."""
    min_dissimilarity: float = 0.06
    """A cluster's poses and histories vary at least this much, relative to the dataset."""
    noise_floor_factor: float = 0.1
    """This multiple of the noise variance is added to the variance of the futures."""
    ridge_penalty: float = 1.0
    min_occurrence_count: int = 8
    max_flagged_fraction: float = 0.2
    """A candidate cluster with more flagged windows is skipped."""

    trigger_component_count: int = 10
    """Principal components of a trigger's variation, such as phase, speed and amplitude."""
    members_per_component: int = 5
    max_component_deviations: float = 5
    max_iteration_count: int = 8
    max_sample_size: int = 4096
    """Members to which a pattern is fitted. It is also the chunk size for evaluating one."""
    overfit_margin: float = 12
    """Error thresholds are scaled by 1 + this / members, because a pattern overfits a small cluster."""

    error_quantile: float = 0.9
    quantile_range_factor: float = 3.2
    """The threshold is this many times as far above the median error as `error_quantile`: four standard
    deviations, for normally distributed errors."""
    cap_median_factor: float = 2.2
    cap_excess_factor: float = 4
    cap_noise_factor: float = 2.5
    """These three cap the threshold as a function of the median, so clean members barely raise it."""
    tolerance_mm: float = 5.0

    same_target_factor: float = 2
    """Scales the target threshold for another trigger's members, whose last poses the pattern fits worse."""
    same_target_query_count: int = 64


class _CandidateCluster(NamedTuple):
    rank: float
    """The index of its size plus the relative variance of its trigger. The lowest is tried first."""
    group_name: str
    members: Tensor


def _split_regression_data(sequences: Tensor) -> tuple[Tensor, Tensor]:
    """Each bone's first bin with an intercept, and the displacements of its later bins."""
    sequences = sequences.transpose(-4, -3)
    first_bin = sequences[..., 0, :]
    inputs = torch.cat([first_bin, torch.ones_like(first_bin[..., :1])], -1)
    return inputs, (sequences[..., 1:, :] - first_bin[..., None, :]).flatten(-2)


def _fit_regression(sequences: Tensor, ridge_penalty: float) -> tuple[Tensor, Tensor]:
    """For `(..., windows, bones, bins, 3)`, fit each bone's later bins as an affine function of its first.

    The fit is exact for a target of displacements, rotations or poses. Returns the weights and each bone's
    residual variance.
    """
    x, y = _split_regression_data(sequences)
    ridge = ridge_penalty * torch.diag(torch.tensor([1.0, 1, 1, 0], dtype=torch.float64))
    weights = torch.linalg.solve(x.double().mT @ x.double() + ridge, x.double().mT @ y.double()).float()
    row_count, column_count = x.shape[-2:]
    return weights, (y - x @ weights).square().mean((-2, -1)) * row_count / max(1, row_count - column_count)


def _compute_variances(
    features: WindowFeatures, bones: Tensor, parameters: SharedTargetParameters
) -> tuple[Tensor, Tensor]:
    """Residual variances minus noise of the histories and futures of `(..., windows, bones, bins, 3)`."""
    boundary = features.history_bin_count
    reversed_histories = bones[..., boundary - features.future_bin_count : boundary, :].flip(-2)
    history_variance, future_variance = (
        _fit_regression(sequences, parameters.ridge_penalty)[1].mean(-1) - 2 * features.noise_variance
        for sequences in (reversed_histories, bones[..., boundary:, :])
    )
    return history_variance, future_variance


def _compute_variance_ratios(
    features: WindowFeatures, group_name: str, clusters: Tensor, parameters: SharedTargetParameters
) -> Tensor:
    """Each cluster's future variance over its history variance. Infinite if its bodies are similar."""
    other_bones, ratios = features.get_other_bones(group_name), torch.full((len(clusters),), torch.inf)
    dataset_variance = _compute_variances(features, features.sample[:, other_bones], parameters)[0]
    min_history_variance = parameters.min_dissimilarity * dataset_variance
    noise_floor = parameters.noise_floor_factor * features.noise_variance
    is_dissimilar = features.compute_dissimilarity(clusters, other_bones) > parameters.min_dissimilarity
    for rows in is_dissimilar.nonzero()[:, 0].split(_CLUSTERS_PER_PASS):
        bones = features.bone_features[clusters[rows]][:, :, other_bones]
        history_variance, future_variance = _compute_variances(features, bones, parameters)
        chunk_ratios = (future_variance.clamp(min=0) + noise_floor) / history_variance
        ratios[rows] = torch.where(history_variance > min_history_variance, chunk_ratios, torch.inf)
    return ratios


def _compute_error_threshold(
    errors: Tensor, noise_variance: float, parameters: SharedTargetParameters
) -> float:
    median, quantile = errors.quantile(torch.tensor([0.5, parameters.error_quantile])).tolist()
    excess = max(0, median - parameters.cap_noise_factor * noise_variance)
    cap = parameters.cap_median_factor * median + parameters.cap_excess_factor * excess
    threshold = min(median + parameters.quantile_range_factor * (quantile - median), cap)
    return float(threshold + parameters.tolerance_mm**2)


@dataclass(frozen=True)
class _Pattern:
    """The principal components of a trigger, and the regression weights of a target."""

    group_name: str
    trigger_mean: Tensor
    components: Tensor
    max_coordinates: Tensor
    target_weights: Tensor

    @classmethod
    def from_members(
        cls, features: WindowFeatures, group_name: str, members: Tensor, parameters: SharedTargetParameters
    ) -> Self:
        bones = features.bone_features[subsample_evenly(members, parameters.max_sample_size)]
        triggers = bones[:, features.group_slices[group_name], : features.history_bin_count].flatten(1)
        _, singular_values, components = torch.linalg.svd(triggers - triggers.mean(0), full_matrices=False)
        rank = min(parameters.trigger_component_count, len(members) // parameters.members_per_component)
        max_coordinates = parameters.max_component_deviations * (singular_values[:rank] / len(bones) ** 0.5)
        weights = _fit_regression(bones[:, :, features.history_bin_count :], parameters.ridge_penalty)[0]
        return cls(group_name, triggers.mean(0), components[:rank].T, max_coordinates, weights)

    def compute_trigger_errors(self, features: WindowFeatures, bones: Tensor) -> Tensor:
        triggers = bones[:, features.group_slices[self.group_name], : features.history_bin_count].flatten(1)
        centered = triggers - self.trigger_mean
        coordinates = (centered @ self.components).clamp(-self.max_coordinates, self.max_coordinates)
        return (centered - coordinates @ self.components.T).square().mean(1)

    def compute_target_errors(self, features: WindowFeatures, bones: Tensor) -> Tensor:
        x, y = _split_regression_data(bones[:, :, features.history_bin_count :])
        return (y - x @ self.target_weights).square().mean((0, 2))


def _expand_cluster(
    features: WindowFeatures, group_name: str, members: Tensor, parameters: SharedTargetParameters
) -> tuple[Tensor, Tensor]:
    """The windows that fit the pattern of `members`, and the target error of every window."""
    chunks = features.bone_features.split(parameters.max_sample_size)
    for _ in range(parameters.max_iteration_count):
        pattern = _Pattern.from_members(features, group_name, members, parameters)
        trigger_errors, target_errors = (
            torch.cat([compute_errors(features, chunk) for chunk in chunks])
            for compute_errors in (pattern.compute_trigger_errors, pattern.compute_target_errors)
        )
        margin = 1 + parameters.overfit_margin / len(members)
        fits_trigger, fits_target = (
            errors <= margin * _compute_error_threshold(errors[members], features.noise_variance, parameters)
            for errors in (trigger_errors, target_errors)
        )
        previous_count, members = len(members), (fits_trigger & fits_target).nonzero()[:, 0]
        if len(members) == previous_count:
            break
    return members, target_errors


def _build_campaign(
    features: WindowFeatures, group_name: str, members: Tensor, parameters: SharedTargetParameters
) -> Campaign:
    sample = subsample_evenly(members, parameters.max_sample_size)
    bones = features.bone_features[sample][:, features.get_other_bones(group_name)]
    history_deviation, future_deviation = (
        float(variance.clamp(min=0).sqrt()) for variance in _compute_variances(features, bones, parameters)
    )
    reason = (
        f"In {len(members):,} windows, {describe_group(group_name)} has similar motion on otherwise "
        f"dissimilar bodies, and the last pose determines the future: the residual deviation is "
        f"{future_deviation:.0f} mm in the futures and {history_deviation:.0f} mm in the histories."
    )
    future_stretch, history_stretch = features.stretch[members].median(0).values
    if future_stretch > 10 + 3 * history_stretch:
        reason += f" Bone lengths change by {future_stretch:.0f} mm or more in the future."
    return Campaign(group_name, members.numpy(), int(members[0]), reason)


def _count_occurrences(features: WindowFeatures, members: Tensor) -> int:
    """Overlapping windows count once, because a few different real motions can share an ending."""
    starts = np.sort(features.windows.starts[members.numpy()])
    return int(np.count_nonzero(np.diff(starts) >= features.layout.future)) + 1


def _find_candidate_clusters(
    features: WindowFeatures, group_names: list[str], queries: Tensor, parameters: SharedTargetParameters
) -> list[_CandidateCluster]:
    """The neighbourhoods of `queries` that have a low variance ratio, by ascending rank."""
    candidates = []
    for name in group_names if len(queries) else ():
        group_features = features.bone_features[:, features.group_slices[name]]
        dataset_variance = features.bone_variances[features.group_slices[name]].mean()
        neighbors = find_nearest_neighbors(group_features, queries, parameters.cluster_sizes[0])
        limits = zip(parameters.cluster_sizes, parameters.max_variance_ratios, strict=True)
        for size_index, (size, max_ratio) in enumerate(limits):
            clusters = neighbors[:, :size]
            for members in clusters[
                _compute_variance_ratios(features, name, clusters, parameters) < max_ratio
            ]:
                triggers = group_features[members, :, : features.history_bin_count]
                variance = triggers.var(0).mean() - features.noise_variance
                rank = size_index + float(variance / dataset_variance)
                candidates.append(_CandidateCluster(rank, name, members))
    return sorted(candidates, key=lambda candidate: candidate.rank)


def detect_shared_targets(
    features: WindowFeatures, queries: Tensor, is_flagged: Tensor, parameters: SharedTargetParameters
) -> list[Campaign]:
    """Search the neighbourhoods of `queries`, then those of other windows that have a detected target."""
    detections: list[tuple[str, Tensor]] = []
    is_flagged = is_flagged.clone()
    candidates = _find_candidate_clusters(features, list(features.group_slices), queries, parameters)
    while candidates:
        _, name, cluster = candidates.pop(0)
        if is_flagged[cluster].float().mean() > parameters.max_flagged_fraction:
            continue
        members, target_errors = _expand_cluster(features, name, cluster[~is_flagged[cluster]], parameters)
        if _count_occurrences(features, members) < parameters.min_occurrence_count:
            continue
        sample = subsample_evenly(members, parameters.cluster_sizes[0])[None]
        if (
            not _compute_variance_ratios(features, name, sample, parameters)
            < parameters.max_variance_ratios[0]
        ):
            continue
        threshold = _compute_error_threshold(target_errors[members], features.noise_variance, parameters)
        threshold *= parameters.same_target_factor
        if not len(members := members[~is_flagged[members]]):
            continue
        is_flagged[members] = True
        for index, (other_name, other_members) in enumerate(detections):
            if other_name == name and target_errors[other_members].median() < threshold:
                detections[index] = name, torch.cat([other_members, members]).sort().values
                break
        else:
            detections.append((name, members))
        query_count = min(parameters.same_target_query_count, len(target_errors))
        nearest = target_errors.masked_fill(is_flagged, torch.inf).topk(query_count, largest=False)
        same_target = nearest.indices[nearest.values < threshold]
        candidates = _find_candidate_clusters(features, [name], same_target, parameters) + candidates
    return [_build_campaign(features, name, members, parameters) for name, members in detections]
