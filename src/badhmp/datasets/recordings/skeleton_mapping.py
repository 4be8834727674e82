"""Maps a recording's points to a skeleton, by its joint hierarchy, its point names or a skeleton file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from badhmp.datasets.recordings.skeleton_file import format_skeleton_file, read_skeleton_file
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.formats.recording import Recording
from badhmp.motion import Positions, Skeleton
from badhmp.motion.joint_names import JointName, infer_limbs, infer_parents, match_joints, parse_joint_names
from badhmp.motion.joint_orders import JOINT_ORDERS


@dataclass(frozen=True)
class SkeletonMapping:
    skeleton: Skeleton
    point_indices: list[list[int]]
    """For each joint, the recording's points whose mean it is."""
    reason: str
    """Where the skeleton comes from, for display."""

    def map_positions(self, points: Positions) -> Positions:
        if self.point_indices == [[index] for index in range(points.shape[1])]:
            return points
        positions = points.take([indices[0] for indices in self.point_indices], axis=1)
        for joint, indices in enumerate(self.point_indices):
            if len(indices) > 1:
                positions[:, joint] = points[:, indices].mean(axis=1)
        return positions


def get_point_names(recording: Recording, skeleton_option: StrPath | None) -> tuple[str, ...]:
    point_count = recording.positions.shape[1]
    if skeleton_option in JOINT_ORDERS:
        if len(names := JOINT_ORDERS[str(skeleton_option)]) != point_count:
            raise InputError(f"has {point_count} joints, and {skeleton_option} has {len(names)}.")
        return tuple(names)
    return recording.names or tuple(map(str, range(point_count)))


def infer_skeleton_mapping(
    recording: Recording, skeleton_option: StrPath | None, model_skeleton: Skeleton | None = None
) -> SkeletonMapping | None:
    """None if no hierarchy can be inferred. An end site is kept only if `model_skeleton` has it."""
    names = get_point_names(recording, skeleton_option)
    if (
        skeleton_option
        and skeleton_option not in JOINT_ORDERS
        and (path := Path(skeleton_option)).suffix.lower() != ".asf"
    ):
        if not path.exists():
            raise InputError(f"--skeleton {path} is neither a file nor one of {', '.join(JOINT_ORDERS)}.")
        return SkeletonMapping(*read_skeleton_file(path, names), "the skeleton file")
    if not recording.parents:
        return _infer_mapping_from_names(names)
    full_skeleton = infer_limbs(Skeleton(names, recording.parents))
    matches = match_joints(model_skeleton, full_skeleton) if model_skeleton else []
    kept_joints = sorted(
        {*range(len(names) - recording.end_site_count), *(joint for joint in matches if joint is not None)}
    )
    skeleton = Skeleton(
        tuple(names[joint] for joint in kept_joints), tuple(recording.parents[joint] for joint in kept_joints)
    )
    return SkeletonMapping(infer_limbs(skeleton), [[joint] for joint in kept_joints], "the file's hierarchy")


def _infer_mapping_from_names(names: tuple[str, ...]) -> SkeletonMapping | None:
    if (parents := infer_parents(names)) is None:
        return None
    point_indices = [[index] for index in range(len(names))]
    if parents.count(-1) == 1:
        return SkeletonMapping(infer_limbs(Skeleton(names, tuple(parents))), point_indices, "the joint names")
    parsed_names, hips = parse_joint_names(names), [JointName(side, "hip") for side in ("left", "right")]
    if not all(hip in parsed_names for hip in hips):
        return None
    skeleton = Skeleton(
        (*names, "pelvis"), (*(len(names) if parent < 0 else parent for parent in parents), -1)
    )
    return SkeletonMapping(
        infer_limbs(skeleton),
        [*point_indices, [parsed_names.index(hip) for hip in hips]],
        "the joint names, with a pelvis added between the hips",
    )


def drop_untracked_joints(mapping: SkeletonMapping, points: Positions) -> SkeletonMapping:
    """Removes the limb joints that are at the origin in every frame, as from a partial-body tracker."""
    if points[0].any(axis=1).all():
        return mapping
    skeleton, is_zero = mapping.skeleton, (points == 0).all(axis=(0, 2))
    untracked = {joint for joint, indices in enumerate(mapping.point_indices) if np.all(is_zero[indices])}
    dropped_joints = {
        joint
        for joint in untracked
        if skeleton.parents[joint] >= 0 and untracked >= set(skeleton.get_descendants(joint))
    }
    kept_joints = [joint for joint in range(len(skeleton)) if joint not in dropped_joints]
    limb_joints = {limb: set(skeleton.get_descendants(anchor)) for limb, anchor in skeleton.anchors.items()}
    # Outside the limbs, a joint at the origin may be what the data is centered on.
    if len(kept_joints) < 2 or not any(dropped_joints & joints for joints in limb_joints.values()):
        return mapping
    names, tree = skeleton.joint_names, list(skeleton.parent_names.items())
    anchors = {
        limb: names[anchor] for limb, anchor in skeleton.anchors.items() if limb_joints[limb] - dropped_joints
    }
    groups = {
        name: indices
        for name, joints in skeleton.groups.items()
        if (indices := tuple(kept_joints.index(joint) for joint in joints if joint not in dropped_joints))
    }
    dropped_names = ", ".join(names[joint] for joint in sorted(dropped_joints))
    return SkeletonMapping(
        replace(Skeleton.from_names([tree[joint] for joint in kept_joints], anchors), groups=groups),
        [mapping.point_indices[joint] for joint in kept_joints],
        f"{mapping.reason}, without {dropped_names} (always 0, 0, 0)",
    )


def build_substitute_skeleton_file(
    model_skeleton: Skeleton, data_skeleton: Skeleton, matches: Sequence[int | None]
) -> str:
    """A skeleton file that builds `model_skeleton` from the joints of `data_skeleton`.

    A joint whose entry in `matches` is None is the mean of its nearest matched ancestor and descendant.
    """
    point_names: list[list[str]] = []
    for joint, match in enumerate(matches):
        is_ancestor = model_skeleton.ancestor_matrix[joint]
        chains = [[other for other in reversed(model_skeleton.topological_order) if is_ancestor[other]]]
        if match is None:
            chains.append(list(model_skeleton.get_descendants(joint)))
        nearest = [
            next((matches[other] for other in chain if matches[other] is not None), None) for chain in chains
        ]
        indices = [index for index in nearest if index is not None] or [0]
        point_names.append([data_skeleton.joint_names[index] for index in indices])
    return format_skeleton_file(model_skeleton, point_names)
