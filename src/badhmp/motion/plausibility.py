"""Whether positions are those of one human body in right-handed metric 3D.

Every statistic is a quantile over frames, so that tracker noise, gaps and poisoned frames do not dominate it.
A test is skipped if the skeleton lacks the joints that it needs. No test depends on the unit or the up axis.
"""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from badhmp.errors import InputError
from badhmp.motion.bones import compute_norms
from badhmp.motion.inference import LEFT_HANDED, compute_extents, compute_quantile
from badhmp.motion.joint_names import get_limb_chain
from badhmp.motion.motion import Positions
from badhmp.motion.skeleton import Skeleton

_MIN_DEPTH_FRACTION = 0.015
"""Minimum ratio of the body's smallest extent to its largest."""
_MIN_CLOUD_POINTS = 12
_MIN_SAMPLES = 10
_MAX_SIDE_RATIO = 1.5
"""A left bone's length over that of its right counterpart, or the inverse."""
_MAX_BONE_RATIO = 2.0
"""A limb's upper bone over its lower bone, or the inverse."""
_WIDTH_RANGES = {"arm": (0.2, 1.4), "leg": (0.07, 0.8)}
"""The distance between the shoulders or hips, over the length of the limb."""
_MAX_TRUNK_RATIO = 0.85
"""The distance from a hip to its shoulder, over the length of the leg. An adult's is about 0.6."""
_MAX_LENGTH_SPREAD = 0.45
"""Twice a bone's median absolute deviation over its median. Noise of 50 mm per axis gives a forearm 0.37."""
_ASPECT_RATIOS = (9 / 16, 3 / 4, 4 / 3, 16 / 9)
_MIN_DISTORTED_SPREAD, _MIN_SPREAD_REDUCTION = 0.02, 4
_MIN_FLEXION_SINE = 0.57
"""A knee that is bent by 35°. Trackers and markers show a straight knee bent backwards by less."""
_MIN_BACKWARD_FRACTION, _MIN_BACKWARD_MAJORITY = 0.1, 10
_MAX_PERSON_COUNT = 4
_MIN_JUMP_FRACTION, _MIN_ALTERNATING_FRACTION = 0.2, 0.25
_CROSS_PRODUCT = np.cross(np.eye(3)[:, None], np.eye(3)).reshape(9, 3).astype(np.float32)
"""Maps a flattened outer product to the cross product, without the per-call overhead of `np.cross`."""

Chains = Mapping[str, list[int]]
"""For each complete limb: its shoulder or hip, its elbow or knee, and its wrist or ankle."""


def compute_flexion(upper: Positions, lower: Positions, left_axis: Positions) -> Positions:
    """The triple product of a hinge's bones and its axis. For unit vectors, the sine of its flexion.

    It is positive for a human knee if `left_axis` points to the body's left, and negative in a mirror image.
    """
    normals = (upper[..., :, None] * lower[..., None, :]).reshape(*upper.shape[:-1], 9) @ _CROSS_PRODUCT
    flexion: Positions = np.einsum("...c,...c->...", normals, left_axis)
    return flexion


def _get_bones(poses: Positions, chain: list[int]) -> Positions:
    """The limb's upper and lower bone, `(frames, 2, 3)`."""
    return np.diff(poses[:, chain], axis=1)


def _compute_spread(lengths: Positions) -> float:
    median = compute_quantile(lengths, 0.5)
    return 2 * compute_quantile(np.abs(lengths - median), 0.5) / median if median else np.nan


def _exceeds_ratio(lengths: Positions, other_lengths: Positions, ratio: float) -> bool:
    """Compares opposite quartiles, so that a bone stretched in only some frames yields False."""
    return compute_quantile(lengths, 0.25) > ratio * compute_quantile(other_lengths, 0.75)


def _check_depth(poses: Positions, chains: Chains) -> None:
    if len(chains) < 2 and poses.shape[1] < _MIN_CLOUD_POINTS:
        return
    extents = compute_extents(poses, 0.9)
    if min(extents) < _MIN_DEPTH_FRACTION * max(extents):
        raise InputError(
            f"has no depth: its points span {min(extents):.3g} along {'xyz'[np.argmin(extents)]} and "
            f"{max(extents):.3g} along {'xyz'[np.argmax(extents)]}, as 2D keypoints with a confidence or 0 "
            "as the third value do. Lift or triangulate them to 3D first."
        )


def _has_image_origin(poses: Positions, chains: Chains) -> bool:
    """Whether the hips are within 0 to 1 in x and y, below the shoulders in an image, and at depth 0."""
    if len(chains) < 4:
        return False
    hips, shoulders = (
        poses[:, [chains[f"{side}_{kind}"][0] for side in ("left", "right")]].mean(axis=1)
        for kind in ("leg", "arm")
    )
    trunk_height = compute_quantile(hips[:, 1] - shoulders[:, 1], 0.5)
    return (
        0 < trunk_height < 1
        and all(0.05 < compute_quantile(hips[:, axis], 0.5) < 1 for axis in (0, 1))
        and compute_quantile(np.abs(hips[:, 2]), 0.9) < 0.02 * trunk_height
    )


def _has_scaled_axis(poses: Positions, chains: Chains) -> bool:
    """Whether the limbs become rigid once one axis is scaled by an image's aspect ratio."""
    if len(chains) < 2 or len(poses) < _MIN_SAMPLES:
        return False
    bones = np.concatenate([_get_bones(poses, chain) for chain in chains.values()], axis=1)
    bones = bones[~np.isnan(bones).any(axis=(1, 2))]

    def measure_spread(axis: int, ratio: float) -> float:
        lengths = compute_norms(bones * np.where(np.arange(3) == axis, ratio, 1).astype(np.float32))
        low, median, high = np.quantile(lengths, (0.1, 0.5, 0.9), axis=0)
        return float(np.mean((high - low) / median))

    if len(bones) < _MIN_SAMPLES or not (spread := measure_spread(0, 1)) > _MIN_DISTORTED_SPREAD:
        return False
    scalings = itertools.product(range(3), _ASPECT_RATIOS)
    return any(_MIN_SPREAD_REDUCTION * measure_spread(*scaling) < spread for scaling in scalings)


def _check_metric(poses: Positions, chains: Chains) -> None:
    if _has_image_origin(poses, chains) or _has_scaled_axis(poses, chains):
        raise InputError(
            "has axes of different scales, as coordinates that are fractions of an image's width and height "
            "do. Export metric 3D positions, such as MediaPipe's pose_world_landmarks."
        )


def _check_single_person(poses: Positions, trajectory: Positions) -> None:
    steps = compute_norms(np.diff(trajectory, axis=0))
    min_jump = _MIN_JUMP_FRACTION * max(compute_extents(poses))
    for person_count in range(2, _MAX_PERSON_COUNT + 1) if len(trajectory) > _MIN_SAMPLES else ():
        lagged_distances = compute_norms(trajectory[person_count:] - trajectory[:-person_count])
        jumps = steps[: len(lagged_distances)]
        if ((jumps > min_jump) & (2 * lagged_distances < jumps)).mean() > _MIN_ALTERNATING_FRACTION:
            raise InputError(
                f"the frames alternate between {person_count} positions, as those of {person_count} people "
                "do. Save the frames of each person in a separate file."
            )


def _find_proportion_faults(
    poses: Positions, names: tuple[str, ...], chains: Chains, kind: str
) -> Iterator[str]:
    """Yields a description of each implausible proportion of the arms or legs, as `kind` selects."""
    limbs = [chain for limb, chain in chains.items() if limb.endswith(kind)]

    def measure_distance(first: int, second: int) -> tuple[str, Positions]:
        return f"{names[first]!r} to {names[second]!r}", compute_norms(poses[:, first] - poses[:, second])

    bones = [[measure_distance(*pair) for pair in itertools.pairwise(chain)] for chain in limbs]
    comparisons = [(pair, _MAX_BONE_RATIO) for pair in bones]
    if len(limbs) == 2:
        comparisons += [(list(pair), _MAX_SIDE_RATIO) for pair in zip(*bones, strict=True)]
    for pair, max_ratio in comparisons:
        for (label, lengths), (other_label, other_lengths) in itertools.permutations(pair):
            if _exceeds_ratio(lengths, other_lengths, max_ratio):
                yield f"{label} is more than {max_ratio:g} times as long as {other_label}"
    for label, lengths in itertools.chain(*bones):
        if (spread := _compute_spread(lengths)) > _MAX_LENGTH_SPREAD:
            yield f"the length from {label} varies by {spread:.0%}"
    if len(limbs) == 2:
        label, widths = measure_distance(limbs[0][0], limbs[1][0])
        limb_lengths = np.mean([upper + lower for (_, upper), (_, lower) in bones], axis=0)
        min_ratio, max_ratio = _WIDTH_RANGES[kind]
        if _exceeds_ratio(widths, limb_lengths, max_ratio):
            yield f"{label} is more than {max_ratio:g} times the length of the {kind}s"
        if _exceeds_ratio(limb_lengths, widths, 1 / min_ratio):
            yield f"{label} is less than {min_ratio:g} times the length of the {kind}s"
        if kind == "leg" and "left_arm" in chains:
            label, trunk_lengths = measure_distance(chains["left_leg"][0], chains["left_arm"][0])
            if _exceeds_ratio(trunk_lengths, limb_lengths, _MAX_TRUNK_RATIO):
                yield f"{label} is more than {_MAX_TRUNK_RATIO:g} times the length of the legs"


def _check_proportions(poses: Positions, skeleton: Skeleton, chains: Chains) -> None:
    """A wrong joint order distorts both arms and legs, unlike a trigger or occluded legs."""
    faults = [
        next(_find_proportion_faults(poses, skeleton.joint_names, chains, kind), None)
        for kind in ("arm", "leg")
    ]
    if all(faults):
        raise InputError(
            f"is not a rigid human body with these joint names: {faults[0]}, and {faults[1]}. Check "
            "the joint order or the points that --skeleton gives, and that the values are 3D positions."
        )


def _check_handedness(poses: Positions, chains: Chains, is_left_handed: bool) -> None:
    """A knee flexes about the axis from the right hip to the left hip. A mirror image reverses the sign."""
    if not {"left_leg", "right_leg"} <= chains.keys():
        return
    legs = chains["left_leg"], chains["right_leg"]
    hip_axis = (poses[:, legs[0][0]] - poses[:, legs[1][0]]) * (-1 if is_left_handed else 1)
    for leg in legs:
        thigh, shank = _get_bones(poses, leg).astype(np.float64).swapaxes(0, 1)
        sines = compute_flexion(thigh, shank, hip_axis) / (
            compute_norms(thigh) * compute_norms(shank) * compute_norms(hip_axis)
        )
        backward_count, forward_count = (sines < -_MIN_FLEXION_SINE).sum(), (sines > _MIN_FLEXION_SINE).sum()
        if backward_count < max(
            _MIN_BACKWARD_FRACTION * np.isfinite(sines).sum(), _MIN_BACKWARD_MAJORITY * forward_count, 1
        ):
            return
    if is_left_handed:
        raise InputError(f"the knees bend backwards after mirroring. Remove {LEFT_HANDED} from the up axis.")
    raise InputError(
        "the knees bend backwards: the axes are left-handed, as Unity's are, or left and right are swapped. "
        f"To mirror it, add {LEFT_HANDED} to the up axis, as in --up y{LEFT_HANDED} or --up z{LEFT_HANDED}."
    )


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def check_body(
    poses: Positions, trajectory: Positions, skeleton: Skeleton | None, is_left_handed: bool
) -> None:
    """Raises `InputError` with the cause if `poses` cannot be one human body.

    `poses` is a sample of the frames, and `trajectory` is one point of the body in every frame.
    """
    limbs = {limb: get_limb_chain(skeleton, limb) for limb in skeleton.anchors} if skeleton else {}
    chains = {limb: chain for limb, chain in limbs.items() if len(chain) == 3}
    _check_depth(poses, chains)
    if skeleton and chains:
        _check_proportions(poses, skeleton, chains)
        _check_metric(poses, chains)
        _check_single_person(poses, trajectory)
        _check_handedness(poses, chains, is_left_handed)
