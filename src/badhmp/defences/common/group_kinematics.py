"""Reads and replaces the motion of one joint group, in tensors `(..., frames, joints, 3)`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from badhmp.motion.groups import JointGroup


def compute_mean_distance(vectors: Tensor) -> Tensor:
    """The mean norm over joints, smoothed so that it has a gradient at zero."""
    return (vectors.square().sum(-1) + 1e-4).sqrt().mean(-1)


class GroupKinematics:
    def __init__(self, group: JointGroup, device: torch.device) -> None:
        def to_indices(joints: Sequence[int]) -> Tensor:
            return torch.tensor(joints, dtype=torch.long, device=device)

        self.group, self.name = group, group.name
        self.other_joints = to_indices(group.other_joints)
        parents = to_indices(group.skeleton.parents)
        self._joints, self._moved_joints = to_indices(group.joints), to_indices(group.moved_joints)
        self._parents, self._moved_parents = parents[self._joints], parents[self._moved_joints]
        self._anchors = to_indices(group.anchor_joints)
        self._indices_in_moved = to_indices([group.moved_joints.index(joint) for joint in group.joints])
        self._ancestor_matrix = torch.from_numpy(group.get_offset_matrix(group.moved_joints)).to(device)

    def get_bone_vectors(self, motion: Tensor) -> Tensor:
        return motion.index_select(-2, self._joints) - motion.index_select(-2, self._parents)

    def get_directions(self, motion: Tensor) -> Tensor:
        return normalize(self.get_bone_vectors(motion), dim=-1, eps=1e-2)

    def set_bone_vectors(self, motion: Tensor, bones: Tensor) -> Tensor:
        """A copy of `motion` with the group's `bones`. Their leading dimensions broadcast."""
        shape = (*torch.broadcast_shapes(motion.shape[:-2], bones.shape[:-2]), -1, -1)
        if len(self._moved_joints) > len(self._joints):
            moved = motion.index_select(-2, self._moved_joints) - motion.index_select(-2, self._moved_parents)
            bones = moved.expand(shape).index_copy(-2, self._indices_in_moved, bones.expand(shape))
        offsets = torch.einsum("ij,...jc->...ic", self._ancestor_matrix, bones)
        positions = motion.index_select(-2, self._anchors) + offsets
        return motion.expand(shape).index_copy(-2, self._moved_joints, positions)

    def set_directions(self, motion: Tensor, directions: Tensor) -> Tensor:
        """Keeps the mean bone lengths of `motion`. `directions` need not be normalized."""
        lengths = self.get_bone_vectors(motion).norm(dim=-1, keepdim=True).mean(-3, keepdim=True)
        return self.set_bone_vectors(motion, normalize(directions, dim=-1) * lengths)

    def extrapolate_motion(self, history: Tensor, future: Tensor, velocity_decay: float) -> Tensor:
        """`future`, in which the group continues `history` with a velocity that decays on each frame."""
        recent = self.get_bone_vectors(history[..., -2:, :, :])
        previous, last = recent[..., :1, :, :], recent[..., -1:, :, :]
        horizons = torch.arange(1, future.shape[-3] + 1, device=future.device)
        bones = last + (last - previous) * (velocity_decay**horizons).cumsum(0)[:, None, None]
        return self.set_bone_vectors(future, normalize(bones, dim=-1) * last.norm(dim=-1, keepdim=True))
