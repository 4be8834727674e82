"""Low-dimensional window features: the longest bones' vectors, averaged over bins of consecutive frames."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.motion import Layout, Positions, Skeleton
from badhmp.motion.bones import compute_bone_lengths, compute_norms
from badhmp.motion.groups import JointGroup
from badhmp.motion.heading import Heading

MIN_FRAME_COUNT = 4
"""Of the history and of the future. The noise estimate takes third differences."""
_CHUNK_SIZE = 128


@dataclass(frozen=True)
class FeatureParameters:
    future_bin_count: int = 5
    history_bin_factor: int = 2
    """The history has up to this many times the future's bins."""
    group_bone_count: int = 3
    trunk_bone_count: int = 4
    min_bone_length_mm: float = 20
    """The direction of a shorter bone is mostly noise."""
    heading_noise_threshold: float = 20
    """The `noise_variance` in mm² above which the heading is averaged. Joint noise of 7 mm gives 20."""
    heading_frame_offsets: tuple[int, ...] = (-2, -1, 0)
    """The frames of that average, relative to the first future frame."""
    calibration_window_count: int = 256
    """The sample that estimates the bone lengths and the noise."""
    calibration_frame_stride: int = 5
    variance_window_count: int = 2048
    min_bone_variance: float = 1
    stretch_rank: int = 3
    """A window's `stretch` is that of the bone with this rank, in descending order."""
    dissimilarity_bin_count: int = 2
    dissimilarity_neighbor_rank: int = 2


def _select_bones(
    skeleton: Skeleton, lengths: Positions, group: JointGroup | None, parameters: FeatureParameters
) -> tuple[dict[str, list[int]], list[int]]:
    """The longest bones of each group to examine, and of the rest of the body. None examines the limbs."""
    candidates = [
        joint
        for joint in np.argsort(-lengths).tolist()
        if joint in skeleton.predicted_joints and lengths[joint] > parameters.min_bone_length_mm
    ]

    def select_longest(joints: Container[int], count: int = parameters.group_bone_count) -> list[int]:
        return sorted([joint for joint in candidates if joint in joints][:count])

    limbs = {name: skeleton.get_descendants(anchor) for name, anchor in skeleton.anchors.items()}
    available = set(group.other_joints if group else candidates)
    trunk_bones = select_longest(available.difference(*limbs.values()), parameters.trunk_bone_count)
    limb_bones = {name: select_longest(available.intersection(joints)) for name, joints in limbs.items()}
    if group is None:
        return limb_bones, trunk_bones
    return {group.name: select_longest(group.joints)}, sorted(set(trunk_bones).union(*limb_bones.values()))


def subsample_evenly(rows: Tensor, max_count: int) -> Tensor:
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), max_count), dtype=torch.float64).long()]


def _compute_running_mean(values: Positions, width: int) -> Positions:
    count = len(values) - width + 1
    total: Positions = sum((values[offset : offset + count] for offset in range(1, width)), values[:count])
    return total / np.float32(width)


@dataclass(frozen=True, eq=False)
class WindowFeatures:
    windows: Windows
    layout: Layout
    parameters: FeatureParameters
    joints: list[int]
    """The end joint of each selected bone."""
    group_slices: dict[str, slice]
    """For each joint group to examine, its slice of `joints`."""
    bone_features: Tensor
    """`(windows, bones, bins, 3)`, in each window's local frame and scaled to the median bone lengths."""
    history_bin_count: int
    bin_width: int
    """In frames."""
    noise_variance: float
    """The variance that sensor noise adds to one element of `bone_features`."""
    stretch: Tensor
    """`(windows, 2)`: the change in bone length from the late history to the future, and to the early
    history."""

    @classmethod
    def from_windows(
        cls, windows: Windows, layout: Layout, parameters: FeatureParameters, group: JointGroup | None = None
    ) -> Self | None:
        """Features for examining `group`, or the limbs. None if no bone is selected inside or outside it."""
        sample_indices = np.linspace(0, len(windows) - 1, parameters.calibration_window_count)
        histories = windows[sample_indices.astype(np.int64)][:, : layout.history]
        poses = histories[:, :: parameters.calibration_frame_stride]
        median_lengths = np.median(compute_bone_lengths(poses, layout.skeleton), axis=(0, 1))
        group_bones, other_bones = _select_bones(layout.skeleton, median_lengths, group, parameters)
        joints: list[int] = []
        group_slices = {}
        for name, bones in group_bones.items():
            if bones:
                group_slices[name] = slice(len(joints), len(joints) + len(bones))
                joints += bones
        if not group_slices or (len(group_slices) == 1 and not other_bones):
            return None
        joints += other_bones
        parents = [layout.skeleton.parents[joint] for joint in joints]

        frame_count = min(layout.history, layout.future)
        future_bin_count = min(parameters.future_bin_count, frame_count)
        bin_width = frame_count // future_bin_count
        # The third difference of white noise has 20 times its variance, and that of motion is negligible.
        jerks = np.abs(np.diff(histories[:, :, joints] - histories[:, :, parents], 3, axis=1))
        noise_variance = float((1.4826 * np.median(jerks)) ** 2 / 20 / bin_width)
        # Averaging reduces the heading's noise, but lags when the body rotates quickly.
        is_noisy = noise_variance > parameters.heading_noise_threshold
        heading_offsets = layout.history + (np.array(parameters.heading_frame_offsets if is_noisy else [-1]))
        history_bin_count = min(parameters.history_bin_factor * future_bin_count, layout.history // bin_width)
        bin_offsets = layout.history + bin_width * np.arange(-history_bin_count, future_bin_count)
        bone_features = np.empty((len(windows), len(joints), len(bin_offsets), 3), np.float32)
        stretch = np.empty((len(windows), 2), np.float32)
        for indices, frames, starts in windows.iterate_segments():
            vectors = frames.take(joints, 1) - frames.take(parents, 1)
            lengths, binned = (
                _compute_running_mean(values, bin_width)[starts[:, None] + bin_offsets]
                for values in (compute_norms(vectors), vectors)
            )
            if layout.has_root_motion:
                poses = frames[starts[:, None] + heading_offsets].mean(1, keepdims=True)
                binned = Heading.from_poses(poses, layout.skeleton).rotate_to_local(binned)
            history_lengths = np.median(lengths[:, :history_bin_count], 1)
            scale = median_lengths[joints] / np.maximum(history_lengths, parameters.min_bone_length_mm)
            bone_features[indices] = (binned * scale[:, None, :, None]).swapaxes(1, 2)
            periods = np.split(lengths, [history_bin_count // 2, history_bin_count], axis=1)
            early, late, future = (period.mean(1) for period in periods)
            changes = np.sort(np.abs([future - late, early - late]))
            stretch[indices] = changes[..., -min(parameters.stretch_rank, len(joints))].T
        return cls(
            windows,
            layout,
            parameters,
            joints,
            group_slices,
            torch.from_numpy(bone_features),
            history_bin_count,
            bin_width,
            noise_variance,
            torch.from_numpy(stretch),
        )

    @property
    def future_bin_count(self) -> int:
        return self.bone_features.shape[2] - self.history_bin_count

    def get_other_bones(self, group_name: str) -> Tensor:
        """The indices into `joints` of the bones outside the group."""
        indices, group_slice = torch.arange(len(self.joints)), self.group_slices[group_name]
        return indices[(indices < group_slice.start) | (indices >= group_slice.stop)]

    @cached_property
    def sample(self) -> Tensor:
        return subsample_evenly(self.bone_features, self.parameters.variance_window_count)

    @cached_property
    def bone_variances(self) -> Tensor:
        """Each bone's variance over the dataset, minus `noise_variance`."""
        variances = self.sample[:, :, 0].var(0).mean(1) - self.noise_variance
        return variances.clamp(min=self.parameters.min_bone_variance)

    def compute_dissimilarity(self, clusters: Tensor, bones: Tensor) -> Tensor:
        """For each row of window indices, the median squared distance from a history to a near neighbour.

        It is normalized to 1 for two random windows, and is near 0 for overlapping windows.
        """
        first_bin = self.history_bin_count - self.parameters.dissimilarity_bin_count
        recent = self.bone_features[:, :, first_bin : self.history_bin_count]
        rank = self.parameters.dissimilarity_neighbor_rank + 1  # The nearest is the window itself.
        dissimilarities = []
        for chunk in clusters.split(_CHUNK_SIZE):
            histories = recent[chunk][:, :, bones].flatten(2)
            distances = torch.cdist(histories, histories).topk(rank, largest=False).values[..., -1]
            variances = distances.median(1).values.square() / histories.shape[2] / 2 - self.noise_variance
            dissimilarities.append(variances / self.bone_variances[bones].mean())
        return torch.cat(dissimilarities)
