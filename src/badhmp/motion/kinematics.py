"""Forward kinematics.

The frame axis is last in this module, so that every operation runs over one long contiguous axis.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from badhmp.motion.motion import Positions
from badhmp.motion.skeleton import Skeleton

Matrices = NDArray[np.float32]
"""Rotations of column vectors, `(3, 3, frames)`."""


def compose_rotations(first: Matrices, second: Matrices) -> Matrices:
    product: Matrices = np.einsum("ijf,jkf->ikf", first, second)
    return product


def rotate_about_axis(matrices: Matrices, axis: int, radians: NDArray[np.float32]) -> Matrices:
    """Composes `matrices` with an intrinsic rotation about `axis` (0, 1 or 2)."""
    a, b = (axis + 1) % 3, (axis + 2) % 3
    cosine, sine, rotated = np.cos(radians), np.sin(radians), np.empty_like(matrices)
    rotated[:, axis] = matrices[:, axis]
    rotated[:, a] = matrices[:, a] * cosine + matrices[:, b] * sine
    rotated[:, b] = matrices[:, b] * cosine - matrices[:, a] * sine
    return rotated


def rotvec_to_matrix(vector: NDArray[np.float32]) -> Matrices:
    """Rodrigues' formula: rotation vectors `(3, frames)` to matrices `(3, 3, frames)`."""
    angle = np.sqrt(np.einsum("if,if->f", vector, vector))
    axis = vector / np.maximum(angle, np.float32(1e-12))
    cosine = np.cos(angle)
    matrix: NDArray[np.float32] = (axis * (1 - cosine))[:, None] * axis
    sine_axis = axis * np.sin(angle)
    for i, j, k in ((0, 1, 2), (1, 2, 0), (2, 0, 1)):
        matrix[i, i] += cosine
        matrix[i, j] -= sine_axis[k]
        matrix[j, i] += sine_axis[k]
    return matrix


def propagate_transforms(
    parents: Sequence[int],
    order: Sequence[int],
    offsets: Sequence[NDArray[np.float32]] | NDArray[np.float32],
    rotate_joint: Callable[[int, Matrices], Matrices],
    frame_count: int,
) -> Positions:
    """Positions `(frames, joints, 3)`. An offset is `(3, 1)` or `(3, frames)`, in the parent's axes.

    `rotate_joint` maps a joint and its parent's orientation to the joint's. `order` is topological.
    """
    positions = np.empty((len(parents), 3, frame_count), np.float32)
    orientations = {-1: np.repeat(np.eye(3, dtype=np.float32)[..., None], frame_count, 2)}
    for joint in order:
        parent = parents[joint]
        positions[joint] = np.einsum("ijf,jf->if", orientations[parent], offsets[joint])
        if parent >= 0:
            positions[joint] += positions[parent]
        if joint in parents:
            orientations[joint] = rotate_joint(joint, orientations[parent])
    return np.ascontiguousarray(np.moveaxis(positions, -1, 0))


def compute_forward_kinematics(skeleton: Skeleton, offsets: ArrayLike, angles: ArrayLike) -> Positions:
    """Positions from rest offsets `(joints, 3)` and the benchmarks' exponential maps `(frames, joints, 3)`.

    They act on row vectors, which inverts the rotation. The root stays at its offset and does not rotate.
    """
    vectors = np.negative(np.moveaxis(np.asarray(angles), 0, -1), dtype=np.float32, order="C")

    def rotate_joint(joint: int, parent_orientation: Matrices) -> Matrices:
        return (
            parent_orientation
            if skeleton.parents[joint] < 0
            else compose_rotations(parent_orientation, rotvec_to_matrix(vectors[joint]))
        )

    rest_offsets = np.asarray(offsets, dtype=np.float32)[..., None]
    return propagate_transforms(
        skeleton.parents, skeleton.topological_order, rest_offsets, rotate_joint, vectors.shape[-1]
    )
