"""The paper's trigger, with the target applied as rotations so that bones keep their length."""

import numpy as np

from badhmp.attacks.attack import Hosts, Kind, Plan
from badhmp.attacks.kinds.badhmp import GraftedLimb
from badhmp.motion import Positions
from badhmp.motion.bones import (
    compute_bone_directions,
    compute_bone_vectors,
    compute_norms,
    join_bones,
    normalize_vectors,
)
from badhmp.motion.kinematics import rotvec_to_matrix


class RotationTarget:
    """Rotates each bone of the last frame by the shortest-arc rotation of the source's bone."""

    def __init__(self, plan: Plan) -> None:
        self._skeleton = skeleton = plan.layout.skeleton
        source = plan.target_source[plan.layout.history - 1 :]
        directions = compute_bone_directions(source, skeleton)
        axes = np.cross(directions[0], directions[1:])
        angles = np.arctan2(compute_norms(axes), (directions[0] * directions[1:]).sum(-1))
        rotations = rotvec_to_matrix((normalize_vectors(axes) * angles[..., None]).reshape(-1, 3).T)
        joint_rotations = rotations.reshape(3, 3, *angles.shape).transpose(3, 1, 2, 0)
        self._rotations = joint_rotations.reshape(len(skeleton), 3, -1)
        root_positions = source[:, skeleton.topological_order[:1]]
        self._root_displacements = root_positions[1:] - root_positions[0]

    def future(self, last: Positions, hosts: Hosts) -> Positions:
        pose = hosts.to_local(last[:, None])
        rotated = compute_bone_vectors(pose[:, 0], self._skeleton).swapaxes(0, 1) @ self._rotations
        bones = rotated.reshape(*rotated.shape[:2], -1, 3).transpose(1, 2, 0, 3)
        root_positions = pose[:, :, self._skeleton.topological_order[:1]] + self._root_displacements
        return hosts.to_world(root_positions + join_bones(bones, self._skeleton))


ATTACK = Kind(GraftedLimb, RotationTarget)
