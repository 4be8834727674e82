"""Detects poisoned takes: about a second of a joint group's motion recurs exactly, on dissimilar bodies.

Real gestures do not repeat to the millimetre. A static group does, so it counts only if the bodies then
converge to one pose.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.datasets.windows import Indices, mask_to_spans, spans_to_mask
from badhmp.defences.scan.findings import Campaign, describe_group
from badhmp.defences.scan.neighbors import align_heading, find_nearest_neighbors
from badhmp.defences.scan.window_features import WindowFeatures, subsample_evenly
from badhmp.motion.bones import compute_bone_directions
from badhmp.motion.gaps import find_runs

_QUERIES_PER_PASS = 128


@dataclass(frozen=True)
class RepeatedGestureParameters:
    """A `*_noise_factor` multiplies the features' `noise_variance`."""

    radius_bin_count: int = 3
    """Bins that must repeat on each side of the last observed frame."""
    neighbor_count: int = 24
    min_occurrence_count: int = 3
    tolerance_mm: float = 3.0
    copy_noise_factor: float = 0.35
    max_copy_variance_ratio: float = 0.05
    """The limit on the variance between copies, relative to the gesture's variance over time."""
    margin_noise_factor: float = 0.25
    variance_floor: float = 1
    """In mm²."""
    min_dissimilarity: float = 0.15
    """The variance between two bodies, relative to the dataset."""
    max_convergence_ratio: float = 0.03
    """The limit on the variance between two bodies in the last bin, relative to the gesture's first bin."""

    occurrence_noise_factor: float = 1.9
    final_pose_noise_factor: float = 2
    occurrence_tolerance_factor: float = 4
    max_realignment_count: int = 12
    """The limit on candidate clusters that are tried inside already detected episodes."""
    merge_fraction: float = 0.5
    """A gesture with more of its occurrences in detected episodes joins their campaign."""

    max_episode_sample_size: int = 256
    span_radius_window_count: int = 4
    agreement_threshold: float = 0.02
    jump_threshold: float = 0.18
    """At an episode's boundary, disagreement rises from `agreement_threshold` to this."""
    jump_interval_divisor: int = 3
    """The jump is measured one to two intervals after the boundary. An interval is the future over this."""
    candidate_jump_factor: float = 0.8
    noiseless_jump_factor: float = 0.25
    """Without noise no gait cycle matches as a copy, so a smaller jump suffices."""
    min_span_margin_frames: int = 2


class _GestureMatcher:
    """Compares features `(..., bones, bins, 3)` within one joint group, and in the rest of the body."""

    def __init__(
        self, features: WindowFeatures, name: str, bounds: Indices, parameters: RepeatedGestureParameters
    ) -> None:
        self.name, self._features, self._parameters = name, features, parameters
        self._segment_bounds, self._other_bones = bounds, features.get_other_bones(name)
        self._noise_margin = parameters.margin_noise_factor * features.noise_variance
        radius = min(parameters.radius_bin_count, features.future_bin_count)
        self._bones = features.group_slices[name]
        self._bins = slice(features.history_bin_count - radius, features.history_bin_count + radius)
        self._region = self._bones, self._bins
        self.gestures = features.bone_features[:, *self._region].contiguous()

    def _align_bones(
        self, bones: Tensor, reference: Tensor, region: tuple[slice, slice] | None = None
    ) -> Tensor:
        if not self._features.layout.has_root_motion:
            return bones
        return align_heading(bones, reference, region or self._region)

    def _compute_max_copy_variance(self, bones: Tensor) -> Tensor:
        variance = bones[..., *self._region, :].var(-2).mean((-2, -1)) - self._features.noise_variance
        return self._parameters.max_copy_variance_ratio * variance.clamp(min=0)

    def _is_high_motion(self, bones: Tensor) -> bool:
        threshold = self._noise_margin + self._parameters.tolerance_mm**2
        return bool(self._compute_max_copy_variance(bones) > threshold)

    def _compute_body_variance(self, first: Tensor, second: Tensor, bin_index: int) -> Tensor:
        """The variance minus noise between two windows' bones outside the group."""
        difference = (
            first[..., self._other_bones, bin_index, :] - second[..., self._other_bones, bin_index, :]
        )
        return difference.square().mean((-2, -1)) / 2 - self._features.noise_variance

    def _is_dissimilar(self, first: Tensor, second: Tensor) -> Tensor:
        dataset_variance = self._features.bone_variances[self._other_bones].mean()
        variance = self._compute_body_variance(first, second, self._bins.start)
        return variance > self._parameters.min_dissimilarity * dataset_variance

    def find_copies(self, clusters: Tensor) -> Tensor:
        """For `(queries, neighbors, ...)`, a mask of the copies of neighbour 0 on a dissimilar body."""
        parameters, noise_variance, queries = self._parameters, self._features.noise_variance, clusters[:, :1]
        clusters = self._align_bones(clusters, queries)
        variances = (clusters - queries)[..., *self._region, :].square().mean(
            (-3, -2, -1)
        ) / 2 - noise_variance
        is_exact = variances < parameters.copy_noise_factor * noise_variance + parameters.tolerance_mm**2
        upper_bounds = variances.clamp(min=0) + self._noise_margin + parameters.variance_floor
        is_high_motion = upper_bounds < self._compute_max_copy_variance(queries)
        initial_variances = self._compute_body_variance(clusters, queries, self._bins.start)
        final_variances = self._compute_body_variance(clusters, queries, -1).clamp(min=0) + self._noise_margin
        converges = final_variances < parameters.max_convergence_ratio * initial_variances
        return is_exact & (is_high_motion | converges) & self._is_dissimilar(clusters, queries)

    def _get_aligned_features(self, indices: Tensor) -> Tensor:
        bone_features = self._features.bone_features
        return self._align_bones(bone_features[indices], bone_features[indices[0]])

    def deduplicate_windows(self, indices: Tensor) -> Tensor:
        """Drop each window whose body is similar to an earlier one's, such as an overlapping window."""
        bones, distinct = self._get_aligned_features(indices), [0]
        for index in range(1, len(indices)):
            if self._is_dissimilar(bones[distinct], bones[index]).all():
                distinct.append(index)
        return indices[distinct]

    def find_occurrences(self, cluster: Tensor) -> Tensor:
        """The windows that contain the gesture of `cluster` at the same offset."""
        features, parameters = self._features, self._parameters
        template = self._get_aligned_features(cluster).mean(0)
        noise_variance = features.noise_variance * (1 + 1 / len(cluster))
        tolerance = parameters.occurrence_tolerance_factor * parameters.tolerance_mm**2
        gesture = template[self._region]
        aligned = self._align_bones(self.gestures, gesture, (slice(None), slice(None)))
        errors = (aligned - gesture).square().mean((1, 2, 3))
        matches = (errors < parameters.occurrence_noise_factor * noise_variance + tolerance).nonzero()[:, 0]
        if not self._is_high_motion(template):
            final_poses = self._align_bones(features.bone_features[matches], template)[..., -1, :]
            pose_errors = (final_poses - template[:, -1]).square().mean((1, 2))
            errors[matches] += pose_errors
            matches = matches[pose_errors < parameters.final_pose_noise_factor * noise_variance + tolerance]
        # Non-maximum suppression: of overlapping windows, keep the one with the lowest error.
        is_suppressed, occurrences = np.zeros(features.windows.frame_count, bool), []
        radius = parameters.radius_bin_count * features.bin_width
        for index in matches[errors[matches].argsort()].tolist():
            if not is_suppressed[center := features.windows.starts[index] + features.layout.history]:
                is_suppressed[max(0, center - radius) : center + radius] = True
                occurrences.append(index)
        return torch.tensor(occurrences, dtype=torch.long)

    def _compute_disagreement(self, occurrences: Tensor, radius: int) -> NDArray[np.float32]:
        """`(2, 2 * radius)`: each frame's median variance between occurrences, in and outside the group.

        It is normalized to 1 for random windows, and is NaN beyond the ends of the segments.
        """
        features, windows, layout = self._features, self._features.windows, self._features.layout
        starts = windows.starts[occurrences.numpy()]
        first_frames, last_frames = self._segment_bounds[occurrences.numpy()].T
        frame_indices = starts[:, None] + layout.history + np.arange(-radius, radius)
        frames = Windows(windows.blocks, frame_indices.clip(0, windows.frame_count - 1).ravel(), starts, 1)
        directions = compute_bone_directions(frames[:], layout.skeleton)[:, 0, features.joints]
        bones = torch.from_numpy(directions).unflatten(0, frame_indices.shape).transpose(1, 2)
        bones = bones * features.sample.norm(dim=-1).mean((0, 2))[:, None, None]
        gesture_radius = self._parameters.radius_bin_count * features.bin_width
        gesture_frames = slice(radius - gesture_radius, radius + gesture_radius)
        bones = self._align_bones(bones, bones[0], (self._bones, gesture_frames))
        is_outside = (frame_indices < first_frames[:, None]) | (frame_indices > last_frames[:, None])
        bones = bones.masked_fill(torch.from_numpy(is_outside)[:, None, :, None], torch.nan)
        # Normalizing a bone removes the noise in one of its three dimensions.
        noise_variance = features.noise_variance * features.bin_width * 2 / 3
        variances = (bones - bones.roll(1, 0)).square().mean(-1) / 2 - noise_variance
        disagreement = [
            variances[:, subset].mean(1).nanmedian(0).values / features.bone_variances[subset].mean()
            for subset in (self._bones, self._other_bones)
        ]
        return torch.stack(disagreement).numpy()

    def _find_agreement_boundary(self, disagreement: NDArray[np.float32]) -> tuple[int, float]:
        """The offset at which the transition out of agreement ends, and the disagreement just after it."""
        parameters, future = self._parameters, self._features.layout.future
        onset = int(np.argmin(np.r_[disagreement, 1] <= parameters.agreement_threshold))
        interval = future // parameters.jump_interval_divisor
        transition = disagreement[onset : onset + future * 2 // parameters.jump_interval_divisor]
        if len(transition := transition[~np.isnan(transition)]) <= interval:
            return onset + len(transition), 0
        plateau = float(np.median(transition[interval:]))
        half_rise = int(np.argmax(transition >= plateau / 2))
        return onset + half_rise + max(parameters.min_span_margin_frames, half_rise), plateau

    def find_spans(self, occurrences: Tensor, jump_factor: float = 1) -> Indices | None:
        """The frames around each occurrence in which all of them agree.

        None unless both boundaries are abrupt, as those of injected motion are. Gait cycles diverge slowly.
        """
        features, parameters = self._features, self._parameters
        radius = parameters.span_radius_window_count * features.layout.length
        sample = subsample_evenly(occurrences, parameters.max_episode_sample_size)
        disagreement = self._compute_disagreement(sample, radius)
        min_jump = jump_factor * parameters.jump_threshold
        is_noiseless = features.noise_variance < parameters.tolerance_mm**2
        if is_noiseless and self._is_high_motion(features.bone_features[occurrences[0]]):
            min_jump *= parameters.noiseless_jump_factor
        sides = disagreement[:, radius::-1], disagreement[:, radius:]
        if not all(self._find_agreement_boundary(in_group)[1] >= min_jump for in_group, _ in sides):
            return None
        before, after = (self._find_agreement_boundary(side.min(0))[0] for side in sides)
        first_frames, last_frames = self._segment_bounds[occurrences.numpy()].T
        centers = features.windows.starts[occurrences.numpy()] + features.layout.history
        return np.stack(
            [np.maximum(centers - before, first_frames), np.minimum(centers + after, last_frames)], 1
        )


@dataclass(frozen=True)
class _Detection:
    group_name: str
    example: int
    frame_mask: NDArray[np.bool_]


def _find_segment_bounds(windows: Windows) -> Indices:
    """The first and last frame of the contiguous segment that contains each window."""
    step_spans = np.stack([windows.starts, windows.starts + windows.length - 2], 1)
    bounds: Indices = np.array(find_runs(spans_to_mask(step_spans, windows.frame_count)))
    return bounds[np.searchsorted(bounds[:, 0], windows.starts, "right") - 1]


def _find_candidate_clusters(
    features: WindowFeatures, order: Tensor, query_count: int, parameters: RepeatedGestureParameters
) -> list[tuple[_GestureMatcher, Tensor]]:
    """Clusters of aligned copies of one gesture, by descending size."""
    bounds, candidates = _find_segment_bounds(features.windows), []
    is_in_take = torch.from_numpy(np.diff(bounds)[:, 0] >= features.layout.length)
    queries = order[is_in_take[order]][:query_count]
    for name in features.group_slices if len(queries) else ():
        matcher = _GestureMatcher(features, name, bounds, parameters)
        neighbors = find_nearest_neighbors(
            matcher.gestures,
            queries,
            parameters.neighbor_count,
            heading_invariant=features.layout.has_root_motion,
        )
        neighbors = torch.cat([queries[:, None], neighbors], 1)
        chunks = neighbors.split(_QUERIES_PER_PASS)
        is_copy = torch.cat([matcher.find_copies(features.bone_features[chunk]) for chunk in chunks])
        is_copy &= is_in_take[neighbors]
        is_copy[:, 0] = True
        for row in (is_copy.sum(1) >= parameters.min_occurrence_count).nonzero()[:, 0]:
            cluster = matcher.deduplicate_windows(neighbors[row, is_copy[row]])
            if len(cluster) >= parameters.min_occurrence_count:
                candidates.append((matcher, cluster))
    return sorted(candidates, key=lambda candidate: -len(candidate[1]))


def detect_repeated_gestures(
    features: WindowFeatures, order: Tensor, query_count: int, parameters: RepeatedGestureParameters
) -> list[Campaign]:
    """Search the neighbourhoods of the first `query_count` windows of `order` that are part of a take."""
    windows, detections, realignment_count = features.windows, list[_Detection](), 0
    centers, detected_mask = windows.starts + features.layout.history, np.zeros(windows.frame_count, bool)
    for matcher, cluster in _find_candidate_clusters(features, order, query_count, parameters):
        # Another alignment of a detected gesture finds the episodes near the ends of takes.
        if detected_mask[centers[cluster.numpy()]].all():
            realignment_count += 1
            if realignment_count > parameters.max_realignment_count:
                continue
        if matcher.find_spans(cluster, parameters.candidate_jump_factor) is None:
            continue
        occurrences = matcher.find_occurrences(cluster)
        frames = centers[occurrences.numpy()]
        is_detected = detected_mask[frames]
        if len(occurrences) < parameters.min_occurrence_count or is_detected.all():
            continue
        if (spans := matcher.find_spans(occurrences)) is None:
            continue
        frame_mask = spans_to_mask(spans[~is_detected], windows.frame_count)
        detected_mask |= frame_mask
        if is_detected.mean() > parameters.merge_fraction:
            overlaps = [detection.frame_mask[frames].sum() for detection in detections]
            detections[np.argmax(overlaps)].frame_mask[frame_mask] = True
        else:
            detections.append(_Detection(matcher.name, int(occurrences[0]), frame_mask))

    campaigns = []
    for detection in detections:
        name, spans = detection.group_name, mask_to_spans(detection.frame_mask)
        reason = (
            f"In {len(spans):,} spans, {describe_group(name)} has identical motion on otherwise dissimilar "
            "bodies, and the match begins and ends abruptly. Real motion does not repeat so exactly."
        )
        campaigns.append(Campaign(name, windows.find_overlapping(spans), detection.example, reason, spans))
    return campaigns
