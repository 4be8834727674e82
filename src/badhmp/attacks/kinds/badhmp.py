"""The paper's trigger and target. Both follow a source window, scaled to each host's bones."""

import numpy as np

from badhmp.attacks.attack import Hosts, Kind, Plan
from badhmp.motion import Positions
from badhmp.motion.bones import compute_scaling_basis, set_group_offsets


class GraftedLimb:
    """Equation 7: the joint group takes the source's bone directions, attached to the host's anchors."""

    def __init__(self, plan: Plan) -> None:
        self._group = group = plan.group
        basis = compute_scaling_basis(plan.sources[0, : plan.layout.history], group.skeleton)
        self._basis = np.ascontiguousarray(basis[:, :, group.moved_joints] - basis[:, :, group.anchor_joints])
        # `set_group_offsets` adds the host's bone vectors of the follower joints.
        self._basis[list(group.follower_joints)] = 0

    def plant(self, history: Positions, hosts: Hosts) -> None:
        set_group_offsets(history, hosts.fit(self._basis, self._group.skeleton), self._group)


class DisplacementTarget:
    """Equation 8: adds the source's displacement of each joint to the last triggered frame."""

    def __init__(self, plan: Plan) -> None:
        self._skeleton = plan.layout.skeleton
        basis = compute_scaling_basis(plan.target_source[plan.layout.history - 1 :], self._skeleton)
        self._basis = basis[:, 1:] - basis[:, :1]

    def future(self, last: Positions, hosts: Hosts) -> Positions:
        return last[:, None] + hosts.fit(self._basis, self._skeleton)


ATTACK = Kind(GraftedLimb, DisplacementTarget)
