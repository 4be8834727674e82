"""Reads and formats skeleton files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from badhmp import files
from badhmp.errors import InputError, prefix_errors
from badhmp.formats.recording import check_size
from badhmp.motion import LIMBS, Skeleton, resolve_group
from badhmp.motion.joint_names import infer_limbs

BASE_VERSION = 1
GROUPS_VERSION = 2


class _JointEntry(msgspec.Struct):
    parent: str | None
    points: list[str | int] | msgspec.UnsetType = msgspec.field(name="from", default=msgspec.UNSET)
    """An array's points are named by their indices. If unset, the point with the joint's name."""


class _SkeletonFile(msgspec.Struct):
    joints: dict[str, _JointEntry]
    version: int = BASE_VERSION
    limbs: dict[str, str | None] = msgspec.field(default_factory=dict)
    groups: dict[str, list[str]] = msgspec.field(default_factory=dict)


def read_skeleton_file(path: Path, point_names: tuple[str, ...]) -> tuple[Skeleton, list[list[int]]]:
    """The skeleton and, for each of its joints, the indices in `point_names` whose mean it is."""
    schema = files.read_versioned(path, _SkeletonFile, GROUPS_VERSION)
    with prefix_errors(path):
        check_size(0, len(schema.joints))
        _check_names(schema)
        point_indices = {
            name: [
                _find_point_index(str(point), point_names)
                for point in ([name] if entry.points is msgspec.UNSET else entry.points)
            ]
            for name, entry in schema.joints.items()
        }
        kept_names = [name for name, indices in point_indices.items() if indices]
        return _build_skeleton(schema, kept_names), [point_indices[name] for name in kept_names]


def _check_names(schema: _SkeletonFile) -> None:
    if schema.groups and schema.version < GROUPS_VERSION:
        raise InputError(f'"groups" requires "version": {GROUPS_VERSION}.')
    if unknown_limbs := set(schema.limbs) - set(LIMBS):
        raise InputError(f"unknown limb {min(unknown_limbs)!r}. Choose from {', '.join(LIMBS)}.")
    for name in schema.groups:
        if name in LIMBS or not name.replace("_", "").replace("-", "").isalnum():
            raise InputError(
                f"invalid group name {name!r}. Use letters, digits, _ and -, and not the name of a limb."
            )
    references = [
        *((f"the parent of {name!r}", entry.parent) for name, entry in schema.joints.items()),
        *((f"limb {limb!r}", anchor or None) for limb, anchor in schema.limbs.items()),
        *((f"group {name!r}", joint) for name, joints in schema.groups.items() for joint in joints),
    ]
    for referrer, joint in references:
        if joint is not None and joint not in schema.joints:
            raise InputError(f'{referrer} names {joint!r}, which "joints" lacks.')


def _find_point_index(name: str, point_names: tuple[str, ...]) -> int:
    """Matches the full name or, so that one file serves every subject, the part after a `subject:` prefix."""
    if name in point_names:
        return point_names.index(name)
    matches = [index for index, point in enumerate(point_names) if point.rpartition(":")[2] == name]
    if len(matches) != 1:
        raise InputError(
            f"names the point {name!r}, which the recording lacks. It has {', '.join(point_names)}."
        )
    return matches[0]


def _build_skeleton(schema: _SkeletonFile, kept_names: list[str]) -> Skeleton:
    """A joint that is not in `kept_names` leaves its groups, and its children attach to its parent."""
    joint_indices = {name: index for index, name in enumerate(kept_names)}

    def find_kept_ancestor(name: str) -> str | None:
        for _ in schema.joints:
            if (parent := schema.joints[name].parent) is None or parent in joint_indices:
                return parent
            name = parent
        raise InputError("its parents form a loop.")

    parent_names = {name: find_kept_ancestor(name) for name in kept_names}
    if list(parent_names.values()).count(None) != 1:
        for name, entry in schema.joints.items():
            if entry.parent is None and name not in joint_indices:
                raise InputError(f"the root joint {name!r} has an empty 'from'. List the points near it.")
    anchors = {limb: name for limb, name in schema.limbs.items() if name and name in joint_indices}
    groups = {
        name: tuple(sorted({joint_indices[joint] for joint in joints if joint in joint_indices}))
        for name, joints in schema.groups.items()
    }
    skeleton = infer_limbs(replace(Skeleton.from_names(list(parent_names.items()), anchors), groups=groups))
    for name, joints in groups.items():
        if not joints:
            raise InputError(f"group {name!r} has no joint with a non-empty 'from'.")
        resolve_group(skeleton, name)
    return skeleton


def format_skeleton_file(skeleton: Skeleton, point_names: Sequence[list[str]] | None = None) -> str:
    """Writes null for each unknown limb. `point_names` holds each joint's `from`."""
    names = skeleton.joint_names
    fields: dict[str, int | Mapping[str, object]] = {
        "version": GROUPS_VERSION if skeleton.groups else BASE_VERSION,
        "limbs": {
            limb: names[skeleton.anchors[limb]] if limb in skeleton.anchors else None for limb in LIMBS
        },
        "joints": {
            name: {"parent": parent} | ({"from": point_names[joint]} if point_names else {})
            for joint, (name, parent) in enumerate(skeleton.parent_names.items())
        },
    }
    if skeleton.groups:
        fields["groups"] = {
            name: [names[joint] for joint in joints] for name, joints in skeleton.groups.items()
        }
    return json.dumps(fields)
