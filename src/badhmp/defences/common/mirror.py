"""Reflection of motion in the body's sagittal plane."""

from collections.abc import Callable

import torch
from torch import Tensor

from badhmp.motion import Skeleton

Transform = Callable[[Tensor], Tensor]


def build_mirror_transform(skeleton: Skeleton, poses: Tensor) -> Transform | None:
    """Swaps left and right in motion with the heading of `poses`, `(poses, joints, 3)`.

    None if `skeleton` has no mirror map.
    """
    if not skeleton.mirror_indices:
        return None
    left, right = (poses[:, skeleton.anchors[f"{side}_leg"]].mean(0) for side in ("left", "right"))
    normal = torch.nn.functional.normalize(left - right, dim=0)
    indices = torch.tensor(skeleton.mirror_indices, device=poses.device)
    reflection = torch.eye(3, device=poses.device) - 2 * torch.outer(normal, normal)
    offset = (left + right) @ normal * normal
    return lambda motion: motion.index_select(-2, indices) @ reflection + offset
