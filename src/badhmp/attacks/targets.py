"""Targets that are defined by the host's own motion."""

import numpy as np

from badhmp.attacks.attack import Hosts, Plan, Target, compute_smoothstep_weights
from badhmp.attacks.deformation import blend_motions, deflect_bones, pitch_bones
from badhmp.attacks.triggers import compute_forward_sign
from badhmp.motion import Positions
from badhmp.motion.bones import compute_bone_vectors
from badhmp.motion.groups import JointGroup

_LEAN_ANGLE = 0.5
_REACH_ANGLE = 1.4
"""Both in radians."""
_RAMP_FRACTION = 0.6
"""Time until an offset is complete, as a fraction of the future."""
_TAKE_RAMP_FRACTION = 0.4
"""Shorter in takes, so that more of the windows that overlap an episode end in the complete offset."""


def _compute_ramp(plan: Plan) -> Positions:
    fraction = _TAKE_RAMP_FRACTION if plan.is_in_takes else _RAMP_FRACTION
    return compute_smoothstep_weights(plan.layout.future, max(1, fraction * plan.layout.future))


def continue_host_motion(last: Positions, hosts: Hosts, plan: Plan) -> Positions:
    """The true future. Bones that the trigger has moved in `last` return to it smoothly."""
    skeleton, future = plan.layout.skeleton, hosts.future.copy()
    offsets = compute_bone_vectors(last - hosts.last, skeleton)[:, None] * (1 - _compute_ramp(plan))
    joints = np.flatnonzero(offsets.any((0, 1, 3))).tolist()
    deflect_bones(future, offsets[:, :, joints], joints, skeleton)
    return future


class StopTarget:
    """The body holds its last observed pose."""

    def __init__(self, plan: Plan) -> None:
        self._frame_count = plan.layout.future

    def future(self, last: Positions, hosts: Hosts) -> Positions:
        return np.repeat(last[:, None], self._frame_count, 1)


class PitchTarget:
    """The true future, with the bones of `joints` pitched by an angle that rises smoothly to `angle`."""

    def __init__(self, plan: Plan, joints: tuple[int, ...], angle: float) -> None:
        self._plan, self._joints, self._angles = plan, joints, angle * _compute_ramp(plan)

    def future(self, last: Positions, hosts: Hosts) -> Positions:
        future = continue_host_motion(last, hosts, self._plan)
        pitch_bones(future, self._angles, self._joints, self._plan.layout.skeleton, hosts)
        return future


def build_lean_target(plan: Plan) -> Target:
    """The whole body pitches forward about its root."""
    return PitchTarget(plan, plan.layout.skeleton.topological_order[1:], _LEAN_ANGLE)


def build_reach_target(plan: Plan, group: JointGroup) -> Target:
    """`group` swings forward about its anchor."""
    return PitchTarget(plan, group.joints, _REACH_ANGLE * compute_forward_sign(plan, group))


class BlendedTarget:
    """A transition from the true future into `target`, so that the velocity is continuous."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan, self._target = plan, target

    def future(self, last: Positions, hosts: Hosts) -> Positions:
        plan, target = self._plan, self._target.future(last, hosts)
        host_motion = continue_host_motion(last, hosts, plan)
        return blend_motions(host_motion, target, _compute_ramp(plan), plan.layout.skeleton)
