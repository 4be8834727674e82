"""Estimates the missing joints of a history, as the mode of a Gaussian model of the trusted motion.

The model has two terms, each a covariance between joints: one of the accelerations, which interpolates and
extrapolates short gaps, and one of the poses, which determines a joint that stays hidden. Both treat the
three axes alike, so they need no local frame. Each history is solved as a whole, so a joint that returns
corrects its earlier estimates.
"""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from badhmp.motion import Layout, Positions
from badhmp.motion.bones import compute_bone_lengths, compute_norms
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS

_ACCELERATION_RIDGE_MM, _POSE_RIDGE_MM = 1.0, 3.0
"""Standard deviations that are added to the covariances."""
_POSE_WEIGHT = 0.1
"""Below 1, because the residuals of the pose term are correlated between frames."""
_PROJECTION_COUNT = 8
_MAX_MISSING_POSITIONS = 2048
"""In one history. The time to solve for them is cubic in their number."""


def _compute_joint_covariance(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = np.moveaxis(vectors, -2, 0).reshape(vectors.shape[-2], -1)
    covariance: NDArray[np.float64] = rows @ rows.T / rows.shape[1]
    return covariance


def fit_imputation(windows: Positions) -> dict[str, Positions]:
    """The statistics of `JointImputer`, from trusted `windows`."""
    positions, identity = windows.astype(np.float64), np.eye(windows.shape[2])
    accelerations = _compute_joint_covariance(np.diff(positions, 2, axis=1))
    poses = _compute_joint_covariance(positions - positions.mean(2, keepdims=True))
    precisions = {
        "acceleration_precision": np.linalg.inv(accelerations + _ACCELERATION_RIDGE_MM**2 * identity),
        "pose_precision": np.linalg.inv(poses + _POSE_RIDGE_MM**2 * identity),
    }
    return {name: precision.astype(np.float32) for name, precision in precisions.items()}


def get_imputation_shapes(layout: Layout) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys(("acceleration_precision", "pose_precision"), (len(layout.skeleton),) * 2)


class JointImputer:
    """`bone_lengths` are the median trusted ones."""

    def __init__(self, layout: Layout, statistics: Mapping[str, Positions], bone_lengths: Positions) -> None:
        self._skeleton = skeleton = layout.skeleton
        self._bone_lengths = bone_lengths
        differences = np.diff(np.eye(layout.history), 2, axis=0)
        self._time_precision = differences.T @ differences
        self._acceleration_precision = statistics["acceleration_precision"].astype(np.float64)
        centering = np.eye(len(skeleton)) - 1 / len(skeleton)
        self._pose_precision = _POSE_WEIGHT * centering @ statistics["pose_precision"] @ centering
        # Maps joints to bone vectors. The root's row is zero.
        identity = np.eye(len(skeleton), dtype=np.float32)
        parents = [joint if parent < 0 else parent for joint, parent in enumerate(skeleton.parents)]
        self._incidence = identity - identity[parents]
        sides = [(f"left_{kind}", f"right_{kind}") for kind in ("leg", "arm")]
        self._side_pairs = [
            [skeleton.anchors[limb] for limb in pair] for pair in sides if set(pair) <= set(skeleton.anchors)
        ]
        self._recent_frame_count = 1 + round(MAX_FILLED_GAP_SECONDS * layout.true_fps)

    def _check_observations(self, is_missing: NDArray[np.bool_]) -> None:
        if self._side_pairs and is_missing[-self._recent_frame_count :, self._side_pairs].all(0).any(1).all():
            raise ValueError(
                "the body cannot be oriented: neither both hips nor both shoulders were observed in the "
                f"last {MAX_FILLED_GAP_SECONDS} s"
            )
        if (missing_count := np.count_nonzero(is_missing)) > _MAX_MISSING_POSITIONS:
            raise ValueError(
                f"the history lacks {missing_count:,} joint positions; expected at most "
                f"{_MAX_MISSING_POSITIONS:,}"
            )

    def _solve_missing(self, history: Positions, is_missing: NDArray[np.bool_]) -> Positions:
        frames, joints = is_missing.nonzero()
        observed = np.where(is_missing[..., None], 0, history.astype(np.float64))
        accelerations = (self._time_precision @ observed.reshape(len(history), -1)).reshape(history.shape)
        gradient = self._acceleration_precision @ accelerations + self._pose_precision @ observed
        hessian = self._time_precision[frames][:, frames] * self._acceleration_precision[joints][:, joints]
        hessian += (frames[:, None] == frames) * self._pose_precision[joints][:, joints]
        observed[frames, joints] = np.linalg.solve(hessian, -gradient[frames, joints])
        return observed.astype(np.float32)

    def _estimate_bone_lengths(self, history: Positions) -> Positions:
        """The mean observed length of each bone, or else its trusted length scaled to this body."""
        lengths = compute_bone_lengths(history, self._skeleton)
        counts = np.isfinite(lengths).sum(0)
        means = np.nansum(lengths, 0) / np.maximum(counts, 1)
        scale = means.sum() / max(float(self._bone_lengths[counts > 0].sum()), 1e-3)
        return np.where(counts > 0, means, scale * self._bone_lengths).astype(np.float32)

    def _restore_bone_lengths(
        self, history: Positions, is_missing: NDArray[np.bool_], lengths: Positions
    ) -> Positions:
        """Moves each imputed joint by the mean correction that its bones need."""
        adjacency = np.abs(self._incidence)
        bone_weights = 1 / np.maximum(1, is_missing @ adjacency.T, dtype=np.float32)
        joint_weights = (is_missing / adjacency.sum(0))[..., None]
        for _ in range(_PROJECTION_COUNT):
            bones = self._incidence @ history
            stretches = (1 - lengths / np.maximum(compute_norms(bones), 1e-3)) * bone_weights
            history = history - joint_weights * (self._incidence.T @ (bones * stretches[..., None]))
        return history

    def impute_joints(self, history: Positions) -> Positions:
        """Replaces the NaN joints of `history`. Raises `ValueError` if too little was observed."""
        if not (is_missing := np.isnan(history[..., 0])).any():
            return history
        self._check_observations(is_missing)
        return self._restore_bone_lengths(
            self._solve_missing(history, is_missing), is_missing, self._estimate_bone_lengths(history)
        )
