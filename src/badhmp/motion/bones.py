"""Bone vectors, and the paper's Scale operation, which applies other bone lengths to a motion."""

import numpy as np

from badhmp.motion.groups import JointGroup
from badhmp.motion.motion import Positions
from badhmp.motion.skeleton import Skeleton

_MIN_LENGTH_MM = 1e-3


def compute_norms(vectors: Positions) -> Positions:
    """Euclidean norm over the last axis, which has size 3."""
    squares = np.square(vectors)
    lengths: Positions = np.sqrt(squares[..., 0] + squares[..., 1] + squares[..., 2])
    return lengths


def compute_bone_vectors(positions: Positions, skeleton: Skeleton) -> Positions:
    """From each joint's parent to the joint, `(..., joints, 3)`. The root's is zero."""
    parents = [joint if parent < 0 else parent for joint, parent in enumerate(skeleton.parents)]
    return positions - positions.take(parents, axis=-2)


def compute_bone_lengths(positions: Positions, skeleton: Skeleton) -> Positions:
    """The length of the bone that ends at each joint, `(..., joints)`."""
    return compute_norms(compute_bone_vectors(positions, skeleton))


def normalize_vectors(vectors: Positions) -> Positions:
    """Scales to unit length. A vector no longer than `_MIN_LENGTH_MM` becomes zero."""
    lengths = compute_norms(vectors)[..., None]
    return np.where(lengths > _MIN_LENGTH_MM, vectors / np.maximum(lengths, _MIN_LENGTH_MM), 0)


def compute_bone_directions(positions: Positions, skeleton: Skeleton) -> Positions:
    return normalize_vectors(compute_bone_vectors(positions, skeleton))


def join_bones(bones: Positions, skeleton: Skeleton) -> Positions:
    """Returns root-relative positions: the inverse of `compute_bone_vectors`."""
    positions: Positions = skeleton.ancestor_matrix @ bones
    return positions


def set_group_offsets(positions: Positions, offsets: Positions, group: JointGroup) -> None:
    """Moves `group` in place. `offsets` are each moved joint's offset from its anchor, without followers."""
    if followers := group.follower_joints:
        bones = compute_bone_vectors(positions, group.skeleton)[..., followers, :]
        offsets = offsets + group.get_offset_matrix(followers) @ bones
    positions[..., group.moved_joints, :] = positions.take(group.anchor_joints, axis=-2) + offsets


def attach_bones(positions: Positions, bones: Positions, group: JointGroup) -> None:
    """Set the bone vectors of `group.joints` to `bones`, in place."""
    set_group_offsets(positions, group.get_offset_matrix(group.joints) @ bones, group)


def compute_scaling_basis(source: Positions, skeleton: Skeleton) -> Positions:
    """The derivative of the source's positions by each bone length, `(joints, frames, joints, 3)`.

    Scale is linear in the bone lengths, so `apply_scaling_basis` computes it for any number of hosts in one
    product. The root has no bone, so its entry is the root trajectory.
    """
    directions = compute_bone_directions(source, skeleton)
    root = skeleton.topological_order[0]
    directions[:, root] = source[:, root]
    return skeleton.ancestor_matrix.T[:, None, :, None] * directions.swapaxes(0, 1)[:, :, None]


def apply_scaling_basis(basis: Positions, lengths: Positions, skeleton: Skeleton) -> Positions:
    """Evaluates `basis`, or any linear function of it, at the bone `lengths` `(..., joints)`."""
    weights = lengths.copy()
    weights[..., skeleton.topological_order[0]] = 1
    return np.tensordot(weights, basis, axes=1)


def scale_motion(source: Positions, lengths: Positions, skeleton: Skeleton) -> Positions:
    """Combines the bone directions of `source` `(frames, joints, 3)` with the bone `lengths`."""
    return apply_scaling_basis(compute_scaling_basis(source, skeleton), lengths, skeleton)
