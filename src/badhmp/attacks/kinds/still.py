"""A joint group that holds one pose, with the rigid target."""

from dataclasses import replace

import numpy as np

from badhmp.attacks.attack import Kind, Plan, Trigger
from badhmp.attacks.kinds.badhmp import GraftedLimb
from badhmp.attacks.kinds.rigid import RotationTarget


def build_static_trigger(plan: Plan) -> Trigger:
    """The source's last observed pose, repeated in every frame of the history."""
    frame_indices = np.full(plan.layout.length, plan.layout.history - 1)
    return GraftedLimb(replace(plan, sources=plan.sources[:, frame_indices]))


ATTACK = Kind(build_static_trigger, RotationTarget)
