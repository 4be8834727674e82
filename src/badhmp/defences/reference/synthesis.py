"""Many different windows from a few minutes of trusted motion."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.defences.common.mirror import build_mirror_transform
from badhmp.defences.reference.split import find_segments
from badhmp.motion import Layout
from badhmp.motion.bones import compute_norms
from badhmp.motion.groups import resolve_groups
from badhmp.motion.heading import Heading, compute_heading, to_local_frame

_CHUNK_WINDOW_COUNT = 128
_MAX_SOURCE_WINDOW_COUNT = 50_000


@dataclass(frozen=True, kw_only=True)
class MotionSynthesis:
    """Ranges are sampled log-uniformly. Fractions are of the windows."""

    speed_range: tuple[float, float] = (0.65, 1.5)
    amplitude_range: tuple[float, float] = (0.7, 1.4)
    reversed_fraction: float = 0.2
    mirrored_fraction: float = 0.3
    blended_fraction: float = 0.5
    """Such a window is interpolated in bone space, up to halfway to a second one."""
    swapped_fraction: float = 0.2
    """Such a window takes each arm, both legs and the rest from the second one with `swap_probability`."""
    swap_probability: float = 0.4
    uniform_weight: float = 0.7
    """A source is sampled in proportion to its speed plus this fraction of the mean speed."""

    def generate_windows(
        self, trusted: Windows, layout: Layout, window_count: int, rng: np.random.RandomState
    ) -> Iterator[Tensor]:
        """Chunks `(windows, frames, joints, 3)` on the CPU, each window at its source's world position."""
        generator = _WindowGenerator(self, trusted, layout, rng)
        for start in range(0, window_count, _CHUNK_WINDOW_COUNT):
            yield generator.generate_chunk(min(_CHUNK_WINDOW_COUNT, window_count - start))


class _WindowGenerator:
    def __init__(
        self, parameters: MotionSynthesis, trusted: Windows, layout: Layout, rng: np.random.RandomState
    ) -> None:
        self._parameters, self._layout, self._rng = parameters, layout, rng
        frames = trusted.blocks[0] if len(trusted.blocks) == 1 else np.concatenate(trusted.blocks)
        self._frames = torch.from_numpy(np.require(frames, requirements=["C", "WRITEABLE"]))
        segments = [trusted.starts[indices] for indices in find_segments(trusted)]
        bounds = np.array([(starts[0], starts[-1] + trusted.length - 1) for starts in segments])
        stride = 1 + len(trusted) // _MAX_SOURCE_WINDOW_COUNT
        self._starts = np.concatenate(segments)[::stride]
        self._bounds = bounds.repeat([len(starts) for starts in segments], 0)[::stride]

        # Fast motion is rare and has the largest errors, and a short segment may be a rare action.
        last_frames, offset = (
            self._starts + layout.history - 1,
            max(1, min(layout.history, layout.future) // 5),
        )
        distances = compute_norms(
            frames[last_frames + offset] - frames[np.maximum(last_frames - offset, self._starts)]
        )
        speeds = distances.mean(1, dtype=np.float64) + 1e-6
        weights = (speeds + parameters.uniform_weight * speeds.mean()) / np.diff(self._bounds)[:, 0]
        self._cumulative_weights = weights.cumsum()

        skeleton = layout.skeleton
        self._root = skeleton.topological_order[0]
        poses = to_local_frame(trusted[:: 1 + len(trusted) // _CHUNK_WINDOW_COUNT], layout)[
            :, layout.history - 1
        ]
        self._mirror = build_mirror_transform(skeleton, torch.from_numpy(poses))
        self._parents = torch.tensor([self._root if parent < 0 else parent for parent in skeleton.parents])
        self._ancestors = torch.tensor(skeleton.ancestor_matrix, dtype=torch.float32)
        self._ancestors[:, self._root] = 1
        self._part_indices = torch.zeros(len(skeleton), dtype=torch.long)
        for index, limb in enumerate(resolve_groups(skeleton)):
            self._part_indices[list(limb.moved_joints)] = 1 if limb.name.endswith("leg") else 2 + index

    def _sample_mask(self, probability: float, *shape: int) -> Tensor:
        return torch.from_numpy(self._rng.rand(*shape) < probability)

    def _sample_log_uniform(self, bounds: tuple[float, float], count: int) -> Tensor:
        low, high = np.log(bounds)
        return torch.from_numpy(self._rng.uniform(low, high, (count, 1))).exp()

    def _sample_windows(self, count: int) -> Tensor:
        """At random offsets, speeds and directions in time, each within one segment."""
        parameters, length, rng = self._parameters, self._layout.length, self._rng
        indices = np.searchsorted(self._cumulative_weights, rng.rand(count) * self._cumulative_weights[-1])
        first_frames, last_frames = torch.from_numpy(self._bounds[indices]).split(1, 1)
        spans = (self._sample_log_uniform(parameters.speed_range, count) * (length - 1)).minimum(
            last_frames - first_frames
        )
        centers = torch.from_numpy(self._starts[indices] + rng.uniform(0, length, count))[:, None]
        starts = (centers - spans / 2).minimum(last_frames - spans).maximum(first_frames)
        phases = torch.linspace(0, 1, length, dtype=torch.float64)
        times = starts + spans * phases.where(
            ~self._sample_mask(parameters.reversed_fraction, count, 1), 1 - phases
        )
        frame_indices = times.long().minimum(last_frames - 1)
        before, after = (
            self._frames.index_select(0, (frame_indices + offset).flatten()).unflatten(0, times.shape)
            for offset in (0, 1)
        )
        return torch.lerp(before, after, (times - frame_indices).float()[..., None, None])

    def _compute_bones(self, windows: Tensor, heading: Heading[Tensor] | None) -> Tensor:
        """Bone vectors in the local frame, some of them mirrored. The root's entry is its position."""
        local = heading.to_local(windows) if heading else windows.clone()
        if self._mirror:
            is_mirrored = self._sample_mask(self._parameters.mirrored_fraction, len(local))
            local[is_mirrored] = self._mirror(local[is_mirrored])
        bones = local - local.index_select(2, self._parents)
        bones[:, :, self._root] = local[:, :, self._root]
        return bones

    def _sample_blend_weights(self, count: int) -> Tensor:
        """The weight of the second window in each bone, `(count, joints)`."""
        parameters, part_count = self._parameters, int(self._part_indices.max()) + 1
        weights = torch.from_numpy(self._rng.uniform(0, 0.5, (count, 1))).float()
        weights *= self._sample_mask(parameters.blended_fraction, count, 1)
        is_swapped = self._sample_mask(parameters.swap_probability, count, part_count)[:, self._part_indices]
        is_swapped &= self._sample_mask(parameters.swapped_fraction, count, 1)
        return torch.where(is_swapped, 1 - weights, weights)

    def generate_chunk(self, count: int) -> Tensor:
        layout, hosts, donors = self._layout, self._sample_windows(count), self._sample_windows(count)
        heading = compute_heading(hosts, layout)
        host_bones = self._compute_bones(hosts, heading)
        donor_bones = self._compute_bones(donors, compute_heading(donors, layout))
        bones = host_bones.lerp(donor_bones, self._sample_blend_weights(count)[:, None, :, None])
        amplitudes = self._sample_log_uniform(self._parameters.amplitude_range, count).float()
        bones = bones[:, : layout.history].mean(1, keepdim=True).lerp(bones, amplitudes[..., None, None])
        scales = host_bones.norm(dim=-1, keepdim=True) / bones.norm(dim=-1, keepdim=True).clamp_min(1e-6)
        scales[:, :, self._root] = 1
        windows = torch.einsum("jb,wfbc->wfjc", self._ancestors, bones * scales).contiguous()
        if heading and (blended_heading := compute_heading(windows, layout)):
            windows = heading.to_world(blended_heading.to_local(windows))
        constant_joints = torch.tensor(layout.skeleton.constant, dtype=torch.long)
        windows[:, :, constant_joints] = hosts[:, :, constant_joints]
        return windows
