"""The joint tree, its limbs, and which joints a model predicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError

LIMBS = ("left_arm", "right_arm", "left_leg", "right_leg")
MAX_JOINTS = 512


def _parse_groups(groups: object) -> dict[str, tuple[int, ...]]:
    """Checks the container types. `Skeleton` checks the names and indices."""
    if not isinstance(groups, Mapping):
        raise InputError(f"groups must map each name to a list of joint indices, got {groups!r:.40}")
    for name, joints in groups.items():
        if not isinstance(joints, list | tuple):
            raise InputError(f"group {name!r} must be a list of joint indices, got {joints!r:.40}")
    return {name: tuple(joints) for name, joints in groups.items()}


@dataclass(frozen=True)
class Skeleton:
    """Joint names and parents (-1 for the root), in any order.

    `anchors` maps each limb to its shoulder or hip. A model leaves out the `constant` joints, which never
    move, and the `copied` joints, each of which coincides with the predicted joint that it maps to.
    """

    joint_names: tuple[str, ...]
    parents: tuple[int, ...]
    anchors: Mapping[str, int] = field(default_factory=dict)
    constant: tuple[int, ...] = ()
    copied: Mapping[int, int] = field(default_factory=dict)
    groups: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Named joint groups other than the limbs. See `resolve_group`."""

    def __post_init__(self) -> None:
        joint_count = len(self.joint_names)
        if not 2 <= joint_count <= MAX_JOINTS:
            raise InputError(f"a skeleton must have 2 to {MAX_JOINTS} joints, got {joint_count}")
        if len(self.parents) != joint_count:
            raise InputError(f"the skeleton has {joint_count} joint_names but {len(self.parents)} parents")
        if len(set(self.joint_names)) != joint_count:
            duplicate = next(name for name in self.joint_names if self.joint_names.count(name) > 1)
            raise InputError(f"two joints have the same name {duplicate!r}")
        if self.parents.count(-1) != 1 or len(self.topological_order) != joint_count:
            raise InputError("the parents do not form one tree with -1 at its root")
        referenced_joints = [*self.anchors.values(), *self.constant, *self.copied, *self.copied.values()]
        if not set(referenced_joints) <= set(range(joint_count)) or not set(self.copied.values()) <= set(
            self.predicted_joints
        ):
            raise InputError("anchors, constant or copied refers to a joint that the skeleton lacks")
        for name, joints in self.groups.items():
            self._check_group(name, joints)

    def _check_group(self, name: object, joints: Sequence[object]) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"a group name must be a non-empty string, got {name!r}")
        if name in LIMBS or name in self.anchors:
            raise InputError(f"group name {name!r} is the name of a limb. Rename the group.")
        if ":" in name:
            raise InputError(
                f"group name {name!r} contains ':', which is reserved for subtree:JOINT and joints:A,B. "
                "Rename the group."
            )
        for joint in joints:
            if (
                isinstance(joint, bool)
                or not isinstance(joint, int | np.integer)
                or not 0 <= joint < len(self)
            ):
                raise InputError(
                    f"group {name!r} must contain joint indices from 0 to {len(self) - 1}, got {joint!r:.40}"
                )

    def __len__(self) -> int:
        return len(self.joint_names)

    @cached_property
    def _children(self) -> dict[int, list[int]]:
        children: dict[int, list[int]] = {}
        for child, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(child)
        return children

    def get_descendants(self, joint: int) -> tuple[int, ...]:
        """Every descendant of a joint, parents before their children."""
        joints = [joint]
        for parent in joints:
            joints.extend(self._children.get(parent, ()))
        return tuple(joints[1:])

    @cached_property
    def topological_order(self) -> tuple[int, ...]:
        """All joints from the root outward."""
        return self.get_descendants(-1)

    @cached_property
    def ancestor_matrix(self) -> NDArray[np.float32]:
        """`(joints, joints)`: 1 where the column's joint is the row's joint or one of its ancestors."""
        matrix = np.eye(len(self), dtype=np.float32)
        for joint in self.topological_order[1:]:
            matrix[joint] += matrix[self.parents[joint]]
        return matrix

    @cached_property
    def predicted_joints(self) -> tuple[int, ...]:
        return tuple(j for j in range(len(self)) if j not in self.constant and j not in self.copied)

    @property
    def unknown_limbs_reason(self) -> str | None:
        """A message if the tree has branches that could be unidentified limbs, or else None."""
        limb_joints = {joint for anchor in self.anchors.values() for joint in self.get_descendants(anchor)}
        other_leaves = set(range(len(self))) - set(self.parents) - limb_joints
        missing_limbs = [name.replace("_", " ") for name in LIMBS if name not in self.anchors]
        if not missing_limbs or (self.anchors and len(other_leaves) < 2):
            return None
        limb_names = " or ".join(missing_limbs)
        return f"the joint names do not show the {limb_names}, which a --skeleton file can define"

    @cached_property
    def mirror_indices(self) -> tuple[int, ...] | None:
        """Each joint's counterpart on the other side, or None where the sides are unknown or differ."""
        if set(self.anchors) != set(LIMBS):
            return None
        indices = list(range(len(self)))
        for kind in ("arm", "leg"):
            left, right = self.anchors[f"left_{kind}"], self.anchors[f"right_{kind}"]
            while self.parents[left] != self.parents[right] and min(left, right) >= 0:
                left, right = self.parents[left], self.parents[right]
            left_joints, right_joints = (
                (left, *self.get_descendants(left)),
                (right, *self.get_descendants(right)),
            )
            if len(left_joints) != len(right_joints):
                return None
            for left_joint, right_joint in zip(left_joints, right_joints, strict=True):
                indices[left_joint], indices[right_joint] = right_joint, left_joint
        return (
            tuple(indices)
            if {indices[j] for j in self.predicted_joints} == set(self.predicted_joints)
            else None
        )

    @property
    def parent_names(self) -> dict[str, str | None]:
        """Each joint's parent, by name."""
        names = self.joint_names
        return {
            name: names[parent] if parent >= 0 else None
            for name, parent in zip(names, self.parents, strict=True)
        }

    def has_same_tree(self, other: "Skeleton") -> bool:
        return (self.joint_names, self.parents) == (other.joint_names, other.parents)

    def build_mismatch_error(
        self, other: "Skeleton", name: object, other_name: object, hint: str = ""
    ) -> InputError:
        """Returns an error that lists the joints of both skeletons and ends with `hint`."""
        return InputError(
            f"{name} and {other_name} have different skeletons: {len(self)} joints "
            f"({', '.join(self.joint_names)}) "
            f"against {len(other)} ({', '.join(other.joint_names)})"
            f"{', with other parents' * (self.joint_names == other.joint_names)}.{hint}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Omits empty `groups`, because `data_hash` covers this dictionary."""
        groups = {name: list(joints) for name, joints in self.groups.items()}
        return {
            "joint_names": list(self.joint_names),
            "parents": list(self.parents),
            "anchors": dict(self.anchors),
            "constant": list(self.constant),
            "copied": {str(joint): source_joint for joint, source_joint in self.copied.items()},
        } | ({"groups": groups} if groups else {})

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        return cls(
            tuple(fields["joint_names"]),
            tuple(fields["parents"]),
            dict(fields.get("anchors", {})),
            tuple(fields.get("constant", ())),
            {int(joint): source_joint for joint, source_joint in fields.get("copied", {}).items()},
            _parse_groups(fields.get("groups", {})),
        )

    @classmethod
    def from_names(cls, tree: Sequence[tuple[str, str | None]], anchors: Mapping[str, str]) -> Self:
        """From `(joint, parent)` pairs and the name of each limb's anchor."""
        names = tuple(name for name, _ in tree)
        parents = tuple(-1 if parent is None else names.index(parent) for _, parent in tree)
        return cls(names, parents, {limb: names.index(name) for limb, name in anchors.items()})
