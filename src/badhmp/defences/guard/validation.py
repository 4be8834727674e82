"""Rejects histories on which the detector's score has no meaning: wrong axes or sides, or a frozen sensor.

The checks run on the model's skeleton. Their only calibration is the mean trusted pose, and a check that
this pose gives no reference for is skipped.
"""

import math

import numpy as np
from numpy.typing import NDArray

from badhmp.motion import Layout, Positions, Skeleton
from badhmp.motion.bones import compute_norms, normalize_vectors
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS
from badhmp.motion.inference import build_conversion_matrix
from badhmp.motion.joint_names import get_limb_chain
from badhmp.motion.plausibility import compute_flexion

_FROZEN_MM = 0.01
_SIZE_RANGE = (0.4, 2.5)
_MAX_ROOT_OFFSET_MM = 100
_MIN_JUMP_LIMIT_MM, _MAX_MM_PER_SECOND = 500, 15_000
_MIN_ROTATION_LIMIT_DEGREES, _MAX_DEGREES_PER_SECOND = 60, 1500
_UPRIGHT_COSINE, _STANDING_COSINE = math.cos(math.radians(45)), math.cos(math.radians(30))
_AVERAGING_SECONDS = 20
"""Time constant of the torso's mean direction."""
_MIN_SIDE_AGREEMENT = -0.5
_MIN_FLEXION, _MIN_FRAME_FLEXION = -0.1, -0.6
"""For the mean over a history, and for any one frame."""
_ELBOW_WEIGHT = 0.3
"""An elbow's axis rotates with the upper arm, so it is weaker evidence of the sides than a knee's."""
_TORSO, _HIPS, _SHOULDERS, _LEGS = range(4)
_AXIS_COUNT = 4


def _build_vector_matrix(skeleton: Skeleton) -> tuple[NDArray[np.float32], list[tuple[int, float]]]:
    """The matrix from joints to the four body axes, and then to the two bones of each hinge.

    Also returns each hinge's left-pointing axis and its weight, signed so that flexion is positive.
    An axis that the skeleton lacks is zero.
    """
    joints = np.eye(len(skeleton), dtype=np.float32)
    chains = {limb: get_limb_chain(skeleton, limb) for limb in skeleton.anchors}
    root = joints[skeleton.topological_order[0]]

    def average_joints(kind: str, index: int) -> Positions:
        rows = [joints[chain[index]] for limb, chain in chains.items() if limb.endswith(kind)]
        return np.mean(rows, axis=0) if rows else root

    def subtract_sides(kind: str) -> Positions:
        left, right = (chains.get(f"{side}_{kind}") for side in ("left", "right"))
        return joints[left[0]] - joints[right[0]] if left and right else 0 * root

    kinds = {limb.rpartition("_")[2] for limb in chains}
    torso, legs = (
        average_joints("arm", 0) - average_joints("leg", 0),
        average_joints("leg", 0) - average_joints("leg", -1),
    )
    rows = [
        torso if "arm" in kinds else legs,
        subtract_sides("leg"),
        subtract_sides("arm"),
        legs if "leg" in kinds else torso,
    ]
    hinges = []
    for limb, chain in chains.items():
        if len(chain) < 3:
            continue
        upper, lower = np.diff(joints[chain], axis=0)
        rows += [upper, lower]
        hinges.append((_HIPS, 0.5) if limb.endswith("leg") else (_SHOULDERS, -_ELBOW_WEIGHT / 2))
        if limb.endswith("leg") and (foot := list(skeleton.get_descendants(chain[2]))):
            rows += [lower, joints[foot].mean(0) - joints[chain[2]]]
            hinges.append((_HIPS, -0.5))
    return np.stack(rows), hinges


def _format_axis(direction: Positions) -> str:
    index = int(np.abs(direction).argmax())
    return f"{'-' if direction[index] < 0 else '+'}{'XYZ'[index]}"


def find_frozen_sensor(history: Positions, layout: Layout) -> str | None:
    """For a history before imputation and smoothing. A missing joint counts as not moving."""
    # As many repeated frames as are missing in the shortest gap that is not filled, or a whole history.
    repeat_count = min(math.floor(MAX_FILLED_GAP_SECONDS * layout.true_fps + 1e-3) + 1, layout.history - 1)
    is_repeated = ~(np.abs(history[1:] - history[:-1]) >= _FROZEN_MM).any((1, 2))
    if b"\x01" * max(1, repeat_count) not in is_repeated.tobytes():
        return None
    return f"the sensor is frozen: no joint moved for more than {MAX_FILLED_GAP_SECONDS} s"


def find_root_jump(history: Positions, layout: Layout) -> str | None:
    """For a history before retargeting, which can remove the root's motion."""
    path = history[:, layout.skeleton.topological_order[0]]
    step = compute_norms(path[1:] - path[:-1]).max(initial=0)
    if step <= max(_MIN_JUMP_LIMIT_MM, _MAX_MM_PER_SECOND / layout.true_fps):
        return None
    return f"the root jumps {step:.0f} mm between two frames of the history: the origin or the person changed"


class HistoryValidator:
    """`pose` is the mean trusted pose, `(joints, 3)`. `unit_name` and `up` are the caller's, for messages.

    With `requires_removed_root`, nothing removes the root's motion on the way to a model that has none.

    A body that lies down looks like one that stands along another axis. So the up axis is a property of the
    stream: once the body has stood along +Y, any posture passes until the next discontinuity.
    """

    def __init__(
        self, layout: Layout, pose: Positions, unit_name: str, up: str, *, requires_removed_root: bool
    ) -> None:
        self._unit_name, self._to_caller_axes = unit_name, build_conversion_matrix(1, up).T
        self._matrix, hinges = _build_vector_matrix(layout.skeleton)
        self._hinge_axes = np.array([axis for axis, _ in hinges], np.intp)
        self._hinge_weights = np.array([weight for _, weight in hinges], np.float32)
        fps = layout.true_fps
        self._rotation_limit = min(180, max(_MIN_ROTATION_LIMIT_DEGREES, _MAX_DEGREES_PER_SECOND / fps))
        self._max_chord = 2 * math.sin(math.radians(self._rotation_limit) / 2) + 1e-3

        directions = normalize_vectors(vectors := self._matrix @ pose)
        self._size = float(compute_norms(vectors[:_LEGS]).sum())
        self._checks_up_axis = directions[_TORSO, 1] > _UPRIGHT_COSINE
        self._checks_sides = directions[_HIPS] @ directions[_SHOULDERS] > -_MIN_SIDE_AGREEMENT
        flexion = float(self._measure_flexion(directions))
        self._hinge_weights *= np.sign(flexion) * (abs(flexion) > -_MIN_FLEXION)
        self._root_index = layout.skeleton.topological_order[0]
        self._root = (pose[self._root_index], directions[_HIPS]) if requires_removed_root else None
        self.reset_state()

    def reset_state(self) -> None:
        self._has_stood = self._is_mirrored = False
        self._mean_torso: Positions | None = None
        self._last_torso: Positions | None = None

    def _measure_flexion(self, directions: Positions) -> Positions:
        """Positive where knees, ankles and elbows bend as a human's do, and negative for a mirror image."""
        first, second = directions[..., _AXIS_COUNT::2, :], directions[..., _AXIS_COUNT + 1 :: 2, :]
        axes = directions.take(self._hinge_axes, -2)
        flexion: Positions = compute_flexion(first, second, axes) @ self._hinge_weights
        return flexion

    def _check_up_axis(self, axes: Positions, elapsed_seconds: float | None) -> str | None:
        """`axes` are unit vectors, `(frames, 4, 3)`."""
        torso, previous = axes[-1, _TORSO], self._last_torso
        if (
            elapsed_seconds is not None
            and previous is not None
            and compute_norms(torso - previous) > self._max_chord
        ):
            self.reset_state()
        self._last_torso = torso
        if self._has_stood or not self._checks_up_axis:
            return None
        mean_axes = axes.mean(0)
        if self._mean_torso is None:
            self._mean_torso = mean_axes[_TORSO]
        weight = min(1.0, (1.0 if elapsed_seconds is None else elapsed_seconds) / _AVERAGING_SECONDS)
        self._mean_torso = self._mean_torso + weight * (mean_axes[_TORSO] - self._mean_torso)
        is_upright = normalize_vectors(self._mean_torso)[1] > _UPRIGHT_COSINE
        is_standing = min(mean_axes[_TORSO, 1], mean_axes[_LEGS, 1]) > _STANDING_COSINE
        self._has_stood = bool(is_upright and is_standing)
        if is_upright or is_standing:
            return None
        direction = self._mean_torso * np.float32([1, self._mean_torso[1] < 0, 1])
        suffix = " (upside down)" * (_format_axis(direction) == "-Y")
        return (
            f"the torso points along {_format_axis(direction @ self._to_caller_axes)}{suffix}, and the body "
            f"has not stood upright yet; expected {_format_axis(self._to_caller_axes[1])} as the up axis"
        )

    def find_fault(
        self, history: Positions, unsmoothed: Positions, elapsed_seconds: float | None
    ) -> str | None:
        """The reason that `history` cannot be classified, or None.

        Discontinuities are measured on `unsmoothed`, since smoothing spreads one over several frames.
        `elapsed_seconds` is the time since the previous history of a stream, and None in a window set.
        """
        directions = normalize_vectors(vectors := self._matrix @ history)
        axes = directions[:, :_AXIS_COUNT]
        trunk_axes = (
            axes[:, :_LEGS] if unsmoothed is history else normalize_vectors(self._matrix[:_LEGS] @ unsmoothed)
        )
        if (compute_norms(trunk_axes[1:] - trunk_axes[:-1]) > self._max_chord).any():
            if elapsed_seconds is not None:
                self.reset_state()
            return (
                f"the torso rotates by more than {self._rotation_limit:.0f} degrees between two frames of "
                "the history: the up axis changed, or left and right were swapped"
            )
        if fault := self._check_up_axis(axes, elapsed_seconds):
            return fault
        if self._size > 1:
            size = compute_norms(vectors[-1, :_LEGS]).sum() / self._size
            if not _SIZE_RANGE[0] <= size <= _SIZE_RANGE[1]:
                return (
                    f"the torso is {size:.3g} times the trusted size; expected positions in {self._unit_name}"
                )
        if self._checks_sides and np.vdot(axes[:, _HIPS], axes[:, _SHOULDERS]) < _MIN_SIDE_AGREEMENT * len(
            axes
        ):
            return "left and right are swapped in the arms or the legs: hips and shoulders are opposed"
        flexion = self._measure_flexion(directions)
        # Straight limbs show no side, so a mirror image counts as one until its flexion is positive.
        self._is_mirrored = bool(flexion.mean() < (0 if self._is_mirrored else _MIN_FLEXION))
        if self._is_mirrored or flexion.min() < _MIN_FRAME_FLEXION:
            return "left and right are swapped, or one axis is mirrored: the limbs bend backwards"
        if self._root is not None:
            position, hips = self._root
            offset = compute_norms(history[:, self._root_index] - position).max()
            if offset > _MAX_ROOT_OFFSET_MM or (
                hips.any() and (axes[:, _HIPS] @ hips).min() < _STANDING_COSINE
            ):
                return (
                    "the root's position or heading differs from the trusted data's, which has neither; "
                    "calibrate the guard on recordings from this sensor"
                )
        return None
