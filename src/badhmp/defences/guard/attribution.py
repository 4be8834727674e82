"""Names the joint group that causes an alarm, by replacing each group's motion with a neutral pose."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from badhmp.defences.common.group_kinematics import GroupKinematics
from badhmp.motion import JointGroup, Layout, Skeleton
from badhmp.motion.groups import resolve_groups
from badhmp.motion.heading import Heading

HEAD_AND_TORSO, WHOLE_BODY = "head_and_torso", "body"
_TIE_FRACTION = 0.1
"""Of the distance from the lowest score to the median. The smallest group within it is named."""


def _build_remaining_group(skeleton: Skeleton) -> JointGroup:
    """The bones outside the limbs. The pelvis is left out, since it defines the local frame."""
    excluded = {skeleton.topological_order[0], *skeleton.constant}
    for limb, anchor in skeleton.anchors.items():
        excluded.update(skeleton.get_descendants(anchor))
        if limb.endswith("leg"):
            excluded.update(skeleton.ancestor_matrix[anchor].nonzero()[0].tolist())
    joints = tuple(joint for joint in range(len(skeleton)) if joint not in excluded)
    return JointGroup(HEAD_AND_TORSO if skeleton.anchors else WHOLE_BODY, joints, skeleton)


class GroupAttribution:
    """`pose` is the mean trusted pose in the local frame, `(joints, 3)`, on the device of the histories."""

    def __init__(self, layout: Layout, pose: Tensor, group_specs: Sequence[str]) -> None:
        groups = [*resolve_groups(layout.skeleton, group_specs), _build_remaining_group(layout.skeleton)]
        self._layout = layout
        self._groups = [
            GroupKinematics(group, pose.device)
            for group in sorted(groups, key=lambda group: len(group.joints))
            if group.joints
        ]
        self._neutral_directions = [group.get_directions(pose) for group in self._groups]

    def find_groups(self, histories: Tensor, compute_scores: Callable[[Tensor], Tensor]) -> list[str]:
        """For each history, the group whose replacement gives the lowest score."""
        if len(self._groups) < 2:
            return [self._groups[0].name if self._groups else WHOLE_BODY] * len(histories)
        layout = self._layout
        heading = Heading.from_poses(histories, layout.skeleton) if layout.has_root_motion else None
        variants = []
        for group, neutral in zip(self._groups, self._neutral_directions, strict=True):
            directions = neutral.expand(*histories.shape[:2], -1, -1)
            variants.append(
                group.set_directions(
                    histories, heading.rotate_to_world(directions) if heading else directions
                )
            )
        scores = compute_scores(torch.cat(variants)).cpu().view(len(variants), -1)
        lowest, median = scores.amin(0), scores.median(0).values
        is_tied = scores <= lowest + _TIE_FRACTION * (median - lowest).nan_to_num(0, 0)
        return [self._groups[index].name for index in is_tied.int().argmax(0).tolist()]
