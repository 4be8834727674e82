"""Infers units and the up axis from the body's size and posture. An ambiguous result is None."""

from collections.abc import Iterable
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from badhmp.motion.bones import compute_norms
from badhmp.motion.joint_names import get_limb_chain
from badhmp.motion.motion import Positions
from badhmp.motion.skeleton import Skeleton

_LEG_MM, _ARM_MM, _EXTENT_MM = (680, 1000), (420, 700), (600, 2300)
"""Hip to knee to ankle, shoulder to elbow to wrist, and a point cloud's extent, for heights of 1.4 to 2 m."""

AXES = {
    "y": ((0, 1, 2), (1, 1, 1)),
    "z": ((0, 2, 1), (1, 1, -1)),
    "x": ((1, 0, 2), (-1, 1, 1)),
    "-y": ((0, 1, 2), (1, -1, -1)),
    "-z": ((0, 2, 1), (1, -1, 1)),
    "-x": ((1, 0, 2), (1, -1, 1)),
}
"""For each up axis, the permutation and signs that give Y up. Each is a rotation, so handedness is kept."""
LEFT_HANDED = ":left-handed"
"""A suffix of an up axis, for files in a left-handed coordinate system."""
_MIN_LYING_HEIGHT = 0.03
"""Minimum hip height above the floor for a lying body, as a fraction of the body's length."""


class BodyPart(StrEnum):
    """What `measure_body_size` measured. The value is its description in messages."""

    LEG = "the leg"
    ARM = "the arm"
    WHOLE_BODY = "the body"


def build_conversion_matrix(units: float, up: str) -> NDArray[np.float32]:
    """Returns the matrix that converts row vectors in a file's `units` and `up` axis to mm with Y up."""
    order, signs = AXES[up.removesuffix(LEFT_HANDED)]
    mirror = (-1 if up.endswith(LEFT_HANDED) else 1, 1, 1)
    return np.asarray(np.eye(3)[:, order] * signs * mirror * units, np.float32)


def compute_quantile(values: Positions, quantile: float) -> float:
    """The quantile of the finite `values`, or NaN if there are none."""
    finite = np.sort(values[np.isfinite(values)])  # For short arrays, a tenth of the time of `np.quantile`.
    if not len(finite):
        return np.nan
    index, fraction = divmod(quantile * (len(finite) - 1), 1)
    low, high = finite[int(index)].item(), finite[min(int(index) + 1, len(finite) - 1)].item()
    return float(low + (high - low) * fraction)


def _compute_finite_median(values: Positions) -> float:
    return compute_quantile(values, 0.5)


def compute_extents(poses: Positions, quantile: float = 0.5) -> list[float]:
    """For each axis, a quantile over frames of the range of the points."""
    by_point = np.ascontiguousarray(poses.transpose(1, 2, 0))  # Reducing the first axis is much faster.
    ranges = np.fmax.reduce(by_point) - np.fmin.reduce(by_point)
    return [compute_quantile(axis_ranges, quantile) for axis_ranges in ranges]


def measure_body_size(poses: Positions, skeleton: Skeleton | None) -> tuple[BodyPart, float, tuple[int, int]]:
    """Returns the measured body part, its length in the file's units, and its range in mm for adults."""
    for kind, body_part, expected_range in (("leg", BodyPart.LEG, _LEG_MM), ("arm", BodyPart.ARM, _ARM_MM)):
        for limb in (f"left_{kind}", f"right_{kind}"):
            if skeleton and limb in skeleton.anchors and len(chain := get_limb_chain(skeleton, limb)) == 3:
                lengths = compute_norms(np.diff(poses[:, chain], axis=1)).sum(axis=1)
                if np.isfinite(lengths).any():
                    return body_part, _compute_finite_median(lengths), expected_range
    return BodyPart.WHOLE_BODY, max(compute_extents(poses)), _EXTENT_MM


def infer_units(length: float, expected_range: tuple[int, int], candidates: Iterable[float]) -> float | None:
    matching_units = [unit for unit in candidates if expected_range[0] <= length * unit <= expected_range[1]]
    return matching_units[0] if len(matching_units) == 1 else None


def infer_up_axis(poses: Positions, skeleton: Skeleton | None) -> str | None:
    """Tools use Y, Z or, for cameras, -Y. A body along any other axis is assumed to be lying down."""
    anchors, extents = skeleton.anchors if skeleton else {}, np.array(compute_extents(poses))
    minima = np.array([_compute_finite_median(axis_minima) for axis_minima in np.fmin.reduce(poses, 1).T])
    arms, legs = (
        [joint for limb, joint in anchors.items() if limb.endswith(kind)] for kind in ("arm", "leg")
    )
    if skeleton and arms and legs:
        feet = [get_limb_chain(skeleton, limb)[-1] for limb in anchors if limb.endswith("leg")]
        body_axis = np.array(
            [
                _compute_finite_median(component)
                for component in (poses[:, arms].mean(1) - poses[:, feet].mean(1)).T
            ]
        )
    else:
        # Without limbs, the up axis must have the largest extent and no coordinates far below 0.
        body_axis = extents**2 * (minima > -0.05 * extents)
        if body_axis.max() < extents.max() ** 2:
            return None
    axis = int(np.abs(body_axis).argmax())
    if not abs(body_axis[axis]) > 0.85 * np.linalg.norm(body_axis):
        return None
    is_on_floor = np.abs(minima / extents.max()) < 0.1
    # The body is also lying down if it is flat at 0 along the other common up axis, and far from 0 along
    # `axis`. Hips at height 0 indicate root-centered data instead.
    if axis and is_on_floor[3 - axis] and extents[3 - axis] < 0.35 * extents.max() and not is_on_floor[axis]:
        hip_height = _compute_finite_median(poses[:, legs or slice(None), 3 - axis])
        if hip_height > _MIN_LYING_HEIGHT * extents.max():
            return None
    name = "-" * bool(body_axis[axis] < 0) + "xyz"[axis]
    return name if name in ("y", "z", "-y") else None
