"""Skeletons and motion. Positions are float32 `(..., frames, joints, 3)`, in mm, Y up. No I/O."""

from badhmp.motion.groups import JointGroup, resolve_group
from badhmp.motion.motion import Convention, Layout, Motion, Positions
from badhmp.motion.skeleton import LIMBS, Skeleton

__all__ = ["LIMBS", "Convention", "JointGroup", "Layout", "Motion", "Positions", "Skeleton", "resolve_group"]
