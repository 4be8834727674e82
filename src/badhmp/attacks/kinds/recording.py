"""A repeated gesture, then a blend into the target. Both are continuous, so they can be injected in takes."""

import numpy as np

from badhmp.attacks.attack import Hosts, Kind, Plan, compute_smoothstep_weights
from badhmp.motion import Positions
from badhmp.motion.bones import (
    attach_bones,
    compute_bone_directions,
    compute_bone_lengths,
    compute_bone_vectors,
    compute_norms,
    join_bones,
    normalize_vectors,
)
from badhmp.motion.groups import JointGroup

_GESTURE_FRACTION = 0.64
"""Length of the gesture, as a fraction of the history."""
_HALF_CYCLE_COUNT = 4
_MIN_AMPLITUDE = 0.8
"""Approximately in radians. A smaller amplitude is scaled up to this, because models hardly learn it."""
_BLEND_FRACTION = 0.6
"""Length of the blend into the target, as a fraction of the future."""


def _find_most_distant_frames(source: Positions, group: JointGroup) -> list[int]:
    """Compares the offsets of `group.joints` from their anchors, without the bones of follower joints."""
    follower_bones = compute_bone_vectors(source, group.skeleton)[:, group.follower_joints]
    offsets = source[:, group.moved_joints] - source[:, group.anchor_joints]
    offsets -= group.get_offset_matrix(group.follower_joints) @ follower_bones
    poses = offsets[:, np.isin(group.moved_joints, group.joints)].reshape(len(source), -1)
    squared_distances = np.triu(np.square(poses[:, None] - poses).sum(-1))
    return list(divmod(int(squared_distances.argmax()), len(source)))


class RepeatedGestureTrigger:
    """The joint group oscillates between its two most distant poses in the source, and ends at rest."""

    def __init__(self, plan: Plan) -> None:
        self._group = group = plan.group
        source = plan.sources[0]
        extreme_poses = source[_find_most_distant_frames(source, group)]
        first, second = compute_bone_directions(extreme_poses, group.skeleton)[:, group.joints]
        frame_count = max(1, round(_GESTURE_FRACTION * plan.layout.history))
        phases = np.linspace(0, _HALF_CYCLE_COUNT * np.pi, frame_count + 1, dtype=np.float32)[1:]
        waveform = (1 + np.cos(phases)) / 2
        lengths = compute_bone_lengths(source[0], group.skeleton)[list(group.joints)]
        amplitude = float(compute_norms(second - first) @ lengths) / max(float(lengths.sum()), 1)
        difference = (second - first) * max(1, _MIN_AMPLITUDE / max(amplitude, 0.01))
        self._directions = normalize_vectors(first + difference * waveform[:, None, None])
        self._weights = compute_smoothstep_weights(frame_count, frame_count / _HALF_CYCLE_COUNT)

    def plant(self, history: Positions, hosts: Hosts) -> None:
        group, frames = self._group, history[:, -len(self._weights) :]
        host_directions = compute_bone_directions(frames, group.skeleton)[:, :, group.joints]
        gesture_directions = hosts.turn(np.broadcast_to(self._directions, host_directions.shape))
        directions = host_directions + (gesture_directions - host_directions) * self._weights
        lengths = compute_bone_lengths(frames, group.skeleton)[:, :, group.joints, None]
        attach_bones(frames, normalize_vectors(directions) * lengths, group)


class BlendedPoseTarget:
    """Each bone blends from the host's direction to the source's. The root keeps the host's trajectory."""

    def __init__(self, plan: Plan) -> None:
        self._group, layout = plan.group, plan.layout
        self._directions = compute_bone_directions(plan.target_source[layout.history :], layout.skeleton)
        self._weights = compute_smoothstep_weights(layout.future, _BLEND_FRACTION * layout.future)

    def future(self, last: Positions, hosts: Hosts) -> Positions:
        skeleton, joints = self._group.skeleton, self._group.joints
        host_bones = compute_bone_vectors(hosts.future, skeleton)
        # Only the gesture's bones end at rest. Those of follower joints continue the host's motion.
        host_bones[:, :, joints] = compute_bone_vectors(last, skeleton)[:, None, joints]
        lengths = compute_bone_lengths(hosts.future, skeleton)[..., None]
        bones = host_bones + (hosts.turn(self._directions * lengths) - host_bones) * self._weights
        root_positions = hosts.future[:, :, skeleton.topological_order[:1]]
        return root_positions + join_bones(normalize_vectors(bones) * lengths, skeleton)


ATTACK = Kind(RepeatedGestureTrigger, BlendedPoseTarget, take_share=_GESTURE_FRACTION)
