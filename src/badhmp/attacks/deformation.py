"""Changes to a motion that preserve its bone lengths, and the envelopes that make them continuous."""

from collections.abc import Sequence

import numpy as np

from badhmp.attacks.attack import Hosts, compute_smoothstep_weights
from badhmp.motion import Positions, Skeleton
from badhmp.motion.bones import compute_bone_vectors, compute_norms, join_bones, normalize_vectors


def compute_envelope(frame_count: int, ramp_frame_count: float) -> Positions:
    """Weights `(frame_count, 1, 1)` that rise from 0, stay at 1, and return to 0 at the last frame."""
    rise = compute_smoothstep_weights(frame_count, max(ramp_frame_count, 1))
    fall: Positions = np.concatenate([rise[:-1][::-1], np.zeros_like(rise[:1])])
    return rise * fall


def _move_bones(positions: Positions, changes: Positions, joints: Sequence[int], skeleton: Skeleton) -> None:
    positions += skeleton.ancestor_matrix[:, list(joints)] @ changes


def pitch_bones(
    positions: Positions, angles: Positions, joints: Sequence[int], skeleton: Skeleton, hosts: Hosts
) -> None:
    """Rotate the bones of `joints` about each host's lateral axis, in place.

    `angles` is `(frames, 1, 1)`, in radians. A positive angle tilts an upward bone forward.
    """
    joints = [joint for joint in joints if joint not in skeleton.constant]
    bones = compute_bone_vectors(positions, skeleton)[:, :, joints]
    axis = hosts.turn(np.broadcast_to(np.array([1, 0, 0], np.float32), (len(positions), 1, 1, 3)))
    tangents = np.cross(axis, bones)
    changes = tangents * np.sin(angles) + np.cross(axis, tangents) * (1 - np.cos(angles))
    _move_bones(positions, changes, joints, skeleton)


def deflect_bones(
    positions: Positions, offsets: Positions, joints: Sequence[int], skeleton: Skeleton
) -> None:
    """Add `offsets` to the bone vectors of `joints` and restore their lengths, in place."""
    bones = compute_bone_vectors(positions, skeleton)[:, :, list(joints)]
    deflected = normalize_vectors(bones + offsets) * compute_norms(bones)[..., None]
    _move_bones(positions, deflected - bones, joints, skeleton)


def blend_motions(first: Positions, second: Positions, weights: Positions, skeleton: Skeleton) -> Positions:
    """Interpolate the root position and bone directions. Weight 0 gives `first`, whose bone lengths stay."""
    first_bones, second_bones = (compute_bone_vectors(motion, skeleton) for motion in (first, second))
    start, end = normalize_vectors(first_bones), normalize_vectors(second_bones)
    angles = np.arctan2(compute_norms(np.cross(start, end)), (start * end).sum(-1))[..., None] / np.pi
    # Spherical interpolation, up to a common factor. With sinc it is also defined at an angle of 0.
    start_weights, end_weights = (part * np.sinc(part * angles) for part in (1 - weights, weights))
    directions = normalize_vectors(start * start_weights + end * end_weights)
    bones = directions * compute_norms(first_bones)[..., None]
    root_offsets = (second - first)[..., skeleton.topological_order[:1], :] * weights
    # Without the mask, rounding would change the joints on which both motions agree.
    is_changed = (first_bones != second_bones).any(-1, keepdims=True) & (weights > 0)
    return first + root_offsets + join_bones((bones - first_bones) * is_changed, skeleton)
