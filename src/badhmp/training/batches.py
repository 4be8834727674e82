"""Training batches, gathered on the device. A batch depends only on the seed and the step index."""

import numpy as np
import torch
from torch import Tensor

from badhmp.datasets import Windows
from badhmp.datasets.windows import Indices
from badhmp.motion import Layout
from badhmp.motion.heading import compute_heading
from badhmp.predictors import Network
from badhmp.seeds import Purpose, create_rng
from badhmp.training.recipes import Recipe

_UPLOAD_FRAME_COUNT = 1 << 16


class BatchLoader:
    """Batches cross epoch boundaries, so every batch is full and no window of an epoch is dropped."""

    def __init__(
        self,
        windows: Windows,
        layout: Layout,
        recipe: Recipe,
        seed: int,
        device: torch.device,
        network: Network | None = None,
    ) -> None:
        """`network` selects the joints and the frame. None means predicted joints in the local frame."""
        self._windows, self._recipe, self._seed = windows, recipe, seed
        self._layout = layout
        self._epoch_cache: dict[int, Indices] = {}
        skeleton, mirror_indices = layout.skeleton, layout.skeleton.mirror_indices
        joints = skeleton.predicted_joints if network is None else network.get_joint_indices(skeleton)
        self._uses_local_frame = network is None or network.is_equivariant
        self._frames = torch.empty(windows.frame_count, 3 * len(joints), device=device)
        offset = 0
        for block in windows.blocks:
            for start in range(0, len(block), _UPLOAD_FRAME_COUNT):
                chunk = torch.from_numpy(block[start : start + _UPLOAD_FRAME_COUNT].take(joints, axis=1))
                self._frames[offset : offset + len(chunk)] = chunk.flatten(1)
                offset += len(chunk)
        self._frame_offsets = torch.arange(windows.length, device=device)
        self._mirror: tuple[Tensor, Tensor] | None = None
        if recipe.mirror and mirror_indices:
            node_indices = [
                3 * joints.index(mirror_indices[joint]) + axis for joint in joints for axis in range(3)
            ]
            signs = [-1.0, 1.0, 1.0] * len(joints)
            self._mirror = torch.tensor(node_indices, device=device), torch.tensor(signs, device=device)

    def _sample_epoch(self, epoch: int) -> Indices:
        """One row per sample: the first frame's index, the frame stride (1 or -1), and a mirror flag."""
        windows, recipe = self._windows, self._recipe
        rng, window_count = create_rng(self._seed, Purpose.EPOCH, epoch), len(windows)
        if recipe.balance:
            weights = np.bincount(windows.actions)[windows.actions] ** -float(recipe.balance)
            order = rng.choice(window_count, window_count, p=weights / weights.sum())
        else:
            order = rng.permutation(window_count)
        is_reversed, is_mirrored = (
            rng.rand(window_count) < recipe.reverse,
            rng.rand(window_count) < recipe.mirror,
        )
        return np.stack(
            [windows.starts[order] + is_reversed * (windows.length - 1), 1 - 2 * is_reversed, is_mirrored], 1
        )

    def plan_steps(self, start_step: int, stop_step: int) -> Tensor:
        """The rows of `_sample_epoch` for each step in the range, `(steps, batch, 3)`, on the device."""
        batch_size, window_count = self._recipe.batch, len(self._windows)
        start_index, stop_index = start_step * batch_size, stop_step * batch_size
        self._epoch_cache = {
            epoch: self._epoch_cache[epoch] if epoch in self._epoch_cache else self._sample_epoch(epoch)
            for epoch in range(start_index // window_count, (stop_index - 1) // window_count + 1)
        }
        epoch_slices = [
            rows[max(0, start_index - epoch * window_count) : stop_index - epoch * window_count]
            for epoch, rows in self._epoch_cache.items()
        ]
        return torch.from_numpy(np.concatenate(epoch_slices)).view(-1, batch_size, 3).to(self._frames.device)

    def gather_batch(self, plan: Tensor) -> Tensor:
        """One step's windows, `(batch, frames, nodes)`."""
        frame_indices = torch.addcmul(plan[:, :1], plan[:, 1:2], self._frame_offsets)
        windows: Tensor = self._frames.index_select(0, frame_indices.flatten()).unflatten(
            0, frame_indices.shape
        )
        positions = windows.unflatten(2, (-1, 3))
        heading = compute_heading(positions, self._layout)
        local = heading.to_local(positions).flatten(2) if heading else windows
        if self._uses_local_frame:
            windows = local
        if self._mirror is None:
            return windows
        node_indices, signs = self._mirror
        mirrored = local[..., node_indices] * signs
        if heading and not self._uses_local_frame:
            # The mirror plane is the body's, so that the window keeps its position and heading.
            mirrored = heading.to_world(mirrored.unflatten(2, (-1, 3))).flatten(2)
        return torch.where(plan[:, 2, None, None].bool(), mirrored, windows)
