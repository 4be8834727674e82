"""Joint groups: the bones that a trigger sets and that a defence examines."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError
from badhmp.motion.skeleton import LIMBS, Skeleton

HEAD = "head"
_OPPOSITE_SIDES = {"left": "right", "right": "left"}


@dataclass(frozen=True)
class JointGroup:
    """The bones that end at `joints`. When they are set, every other descendant keeps its bone vector."""

    name: str
    """The specification from which `resolve_group` builds it."""
    joints: tuple[int, ...]
    """In ascending order."""
    skeleton: Skeleton = field(repr=False, compare=False)

    @cached_property
    def moved_joints(self) -> tuple[int, ...]:
        """`joints` and all their descendants, in ascending order."""
        return tuple(np.flatnonzero(self.skeleton.ancestor_matrix[:, self.joints].any(1)).tolist())

    @cached_property
    def other_joints(self) -> tuple[int, ...]:
        """The predicted joints that are not in `moved_joints`."""
        return tuple(joint for joint in self.skeleton.predicted_joints if joint not in self.moved_joints)

    @cached_property
    def anchor_joints(self) -> tuple[int, ...]:
        """For each of `moved_joints`, its nearest ancestor that does not move: a limb's shoulder or hip."""
        anchors: dict[int, int] = {}
        for joint in self.skeleton.topological_order:
            if joint in self.moved_joints:
                parent = self.skeleton.parents[joint]
                anchors[joint] = anchors.get(parent, parent)
        return tuple(anchors[joint] for joint in self.moved_joints)

    @cached_property
    def follower_joints(self) -> tuple[int, ...]:
        """Those of `moved_joints` that keep their bone vectors."""
        return tuple(joint for joint in self.moved_joints if joint not in self.joints)

    def get_offset_matrix(self, joints: tuple[int, ...]) -> NDArray[np.float32]:
        """Maps the bone vectors of `joints` to their part of each moved joint's offset from its anchor."""
        return self.skeleton.ancestor_matrix[list(self.moved_joints)][:, list(joints)].copy()


def _find_joint(skeleton: Skeleton, name: str, spec: str) -> int:
    if name not in skeleton.joint_names:
        raise InputError(
            f"joint group {spec!r}: the skeleton has no joint {name!r}. "
            f"Its joints are {', '.join(skeleton.joint_names)}."
        )
    return skeleton.joint_names.index(name)


def _find_head_joints(skeleton: Skeleton) -> list[int]:
    """The branches without a limb that start where the two arms meet. Empty if the arms are unknown."""
    if not {"left_arm", "right_arm"} <= set(skeleton.anchors):
        return []
    ancestors = skeleton.ancestor_matrix > 0
    is_common = ancestors[skeleton.anchors["left_arm"]] & ancestors[skeleton.anchors["right_arm"]]
    chest = [joint for joint in skeleton.topological_order if is_common[joint]][-1]
    has_limb = ancestors[list(skeleton.anchors.values())].any(0)
    branches = [j for j, parent in enumerate(skeleton.parents) if parent == chest and not has_limb[j]]
    joints = {joint for branch in branches for joint in (branch, *skeleton.get_descendants(branch))}
    # A neck joint that coincides with the base of a shoulder is part of the torso.
    return sorted(joints - {source for copy, source in skeleton.copied.items() if copy not in joints})


def _parse_joints(skeleton: Skeleton, spec: str) -> Iterable[int]:
    if spec in skeleton.anchors:
        return skeleton.get_descendants(skeleton.anchors[spec])
    if spec in LIMBS:
        raise InputError(f"the skeleton does not define {spec}. Name its anchor in a --skeleton file.")
    if spec in skeleton.groups:
        return skeleton.groups[spec]
    if spec == HEAD:
        if joints := _find_head_joints(skeleton):
            return joints
        raise InputError(
            "joint group 'head': the skeleton has no branch between two known arms. Use subtree:JOINT, or "
            "define the group in a --skeleton file."
        )
    prefix, _, argument = spec.partition(":")
    if prefix == "subtree":
        return skeleton.get_descendants(_find_joint(skeleton, argument.strip(), spec))
    if prefix == "joints":
        return [_find_joint(skeleton, name.strip(), spec) for name in argument.split(",")]
    choices = ", ".join(dict.fromkeys([*LIMBS, *skeleton.groups, HEAD]))
    raise InputError(
        f"unknown limb or joint group {spec!r}. Choose from {choices}, subtree:JOINT, joints:A,B."
    )


def resolve_group(skeleton: Skeleton, spec: str) -> JointGroup:
    """`spec` is a limb, a key of `skeleton.groups`, `head`, `subtree:JOINT` (descendants) or `joints:A,B`."""
    group = JointGroup(spec, tuple(sorted(set(_parse_joints(skeleton, spec)))), skeleton)
    if not group.joints:
        raise InputError(
            f"joint group {spec!r} is empty. Expected at least one joint, or a joint with descendants."
        )
    if (root := skeleton.topological_order[0]) in group.joints:
        raise InputError(f"joint group {spec!r} contains the root {skeleton.joint_names[root]!r}.")
    if not group.other_joints:
        raise InputError(f"joint group {spec!r} moves every predicted joint, which leaves none to measure.")
    return group


def resolve_groups(skeleton: Skeleton, specs: Iterable[str] = ()) -> list[JointGroup]:
    """The limbs that have joints, in the order of `skeleton.anchors`, then each other distinct group."""
    limbs = [name for name, anchor in skeleton.anchors.items() if anchor in skeleton.parents]
    groups: dict[tuple[int, ...], JointGroup] = {}
    for spec in (*limbs, *specs):
        group = resolve_group(skeleton, spec)
        groups.setdefault(group.joints, group)
    return list(groups.values())


def get_opposite_limb(name: str) -> str | None:
    """`right_arm` for `left_arm`, and so on. None if `name` is not a limb."""
    side, _, part = name.partition("_")
    return f"{_OPPOSITE_SIDES[side]}_{part}" if name in LIMBS else None


def find_disjoint_group(groups: Sequence[JointGroup]) -> JointGroup:
    """A limb that moves no joint of `groups`: the mirror image of the first if possible, then an arm."""
    skeleton, moved_joints = groups[0].skeleton, {joint for group in groups for joint in group.moved_joints}
    limbs = [limb for limb in resolve_groups(skeleton) if moved_joints.isdisjoint(limb.moved_joints)]
    if not limbs:
        names = " and ".join(dict.fromkeys(repr(group.name) for group in groups))
        raise InputError(f"the skeleton has no limb apart from {names}. Define one in a --skeleton file.")
    return mirror_group(groups[0], limbs) or min(limbs, key=lambda limb: not limb.name.endswith("_arm"))


def mirror_group(group: JointGroup, candidates: Iterable[JointGroup]) -> JointGroup | None:
    """Returns the mirror image of `group` among `candidates`, or None. A midline group mirrors to itself."""
    indices = group.skeleton.mirror_indices
    joints = tuple(sorted(indices[joint] for joint in group.joints)) if indices else None
    opposite = get_opposite_limb(group.name)
    return next((other for other in candidates if other.name == opposite or other.joints == joints), None)
