"""The trigger of an attacker who has the training set and knows the defences.

A defence that distils a reference from augmented trusted motion misses a backdoor that the reference
inherits. So the trigger is restricted to the directions that are rare in clean motion, where a backdoor
conflicts with few clean windows, but common in augmented motion, on which the reference is trained. Among
those, it is the one that moves a ridge forecaster furthest towards the target.
"""

import numpy as np
from numpy.typing import NDArray

from badhmp.attacks.attack import Attack, Hosts, Plan
from badhmp.attacks.deformation import deflect_bones
from badhmp.datasets import Dataset
from badhmp.errors import InputError
from badhmp.motion import Layout, Positions
from badhmp.motion.bones import compute_bone_vectors, join_bones
from badhmp.motion.heading import compute_heading, to_local_frame

type Matrix = NDArray[np.float64]

RMS_OFFSET_MM = 35.0
"""Size of the perturbation over the predicted joints and the trigger's frames."""
_MAX_WINDOW_COUNT = 2048
_POSE_COMPONENT_COUNT = 32
_FRAMES_PER_HARMONIC = 3
_MAX_HARMONIC_COUNT = 16
_SUBSPACE_FRACTION = 0.1
_SPEED_RANGE = (0.6, 1.5)
_NOISE_VARIANCE_MM2 = 1.0
_RIDGE_PENALTY = 0.01
"""Relative to the mean variance of the surrogate's inputs."""
_STEPS_PER_MM = 8
"""The result is quantized, so that rounding in a BLAS library does not change a job's fingerprint."""


class OptimizedTrigger:
    """Deflects each bone by its difference between the second source and the first."""

    def __init__(self, plan: Plan) -> None:
        self._skeleton, history = plan.layout.skeleton, plan.layout.history
        difference = (plan.sources[1] - plan.sources[0])[history - plan.trigger_length : history]
        self._offsets = compute_bone_vectors(difference, self._skeleton)

    def plant(self, history: Positions, hosts: Hosts) -> None:
        offsets = hosts.turn(np.broadcast_to(self._offsets, (len(history), *self._offsets.shape)))
        deflect_bones(history[:, -len(self._offsets) :], offsets, range(len(self._skeleton)), self._skeleton)


def _augment_histories(windows: Positions, layout: Layout) -> Positions:
    """Time warping, reversal and mirroring, in the local frame.

    Amplitude scaling and blending are omitted: they scale the covariance and keep its eigenvectors.
    """
    rng, window_count = np.random.RandomState(0), len(windows)
    speeds = rng.uniform(*_SPEED_RANGE, (window_count, 1)).clip(max=(layout.length - 1) / layout.history)
    times = np.arange(layout.history) * speeds
    times = np.where(rng.rand(window_count, 1) < 0.5, layout.length - 1 - times, times)
    rows, indices = np.arange(window_count)[:, None], np.minimum(times.astype(np.int64), layout.length - 2)
    first, second = windows[rows, indices], windows[rows, indices + 1]
    fractions = (times - indices).astype(np.float32)[..., None, None]
    histories = to_local_frame(first + (second - first) * fractions, layout)
    if mirror_indices := layout.skeleton.mirror_indices:
        histories[::2] = histories[::2, :, mirror_indices] * np.array([-1, 1, 1], np.float32)
    return histories


def _compute_detrended_bones(histories: Positions, plan: Plan) -> Positions:
    """Bone vectors of the trigger's frames minus the line between their ends, `(windows, frames, nodes)`."""
    bones = compute_bone_vectors(histories[:, -plan.trigger_length :], plan.layout.skeleton)
    fractions = np.linspace(0, 1, plan.trigger_length, dtype=np.float32)[:, None, None]
    detrended = bones - bones[:, :1] - (bones[:, -1:] - bones[:, :1]) * fractions
    return detrended.reshape(*bones.shape[:2], -1)


def _compute_second_moment(samples: Matrix) -> Matrix:
    moment: Matrix = samples.T @ samples / len(samples)
    return moment


def _compute_surrogate_gradient(features: Matrix, poses: Matrix, responses: Matrix) -> Matrix:
    """The weights of `features` in a ridge regression of `responses` on `features` and `poses`."""
    inputs = np.hstack([features, poses])
    inputs -= inputs.mean(0)
    covariance = _compute_second_moment(inputs)
    covariance += (_RIDGE_PENALTY * covariance.diagonal().mean() + _NOISE_VARIANCE_MM2) * np.eye(
        len(covariance)
    )
    weights: Matrix = np.linalg.solve(covariance, inputs.T @ responses / len(inputs))
    return weights[: features.shape[1]]


def find_inherited_direction(clean: Matrix, augmented: Matrix, gradient: Matrix) -> Matrix:
    """The steepest ascent of `gradient` per Mahalanobis distance in the samples `augmented`.

    It is restricted to the subspace with the highest ratio of `augmented` variance to `clean` variance.
    """
    noise = _NOISE_VARIANCE_MM2 * np.eye(len(gradient))
    augmented_covariance = _compute_second_moment(augmented)
    whitening = np.linalg.inv(np.linalg.cholesky(augmented_covariance + noise))
    _, vectors = np.linalg.eigh(whitening @ (_compute_second_moment(clean) + noise) @ whitening.T)
    basis = (
        augmented_covariance @ whitening.T @ vectors[:, : max(1, round(_SUBSPACE_FRACTION * len(vectors)))]
    )
    direction: Matrix = basis @ (basis.T @ gradient)
    return direction


def optimize_source(dataset: Dataset, attack: Attack) -> Positions:
    """The first source of `attack` plus the perturbation. Only the target of `attack` is used."""
    plan, layout, skeleton = attack.plan, attack.layout, attack.layout.skeleton
    windows = to_local_frame(dataset.train[:: -(-len(dataset.train) // _MAX_WINDOW_COUNT)], layout)
    clean, augmented = (
        _compute_detrended_bones(histories, plan)
        for histories in (windows[:, : layout.history], _augment_histories(windows, layout))
    )
    # Sines over time are zero at both ends, so the trigger is continuous with the host's motion.
    harmonics = np.arange(1, min(plan.trigger_length // _FRAMES_PER_HARMONIC, _MAX_HARMONIC_COUNT) + 1)
    time_basis = np.sin(np.pi * harmonics[:, None] * np.linspace(0, 1, plan.trigger_length))
    time_basis *= np.sqrt(2 / plan.trigger_length)
    clean_spectra, augmented_spectra = time_basis @ clean, time_basis @ augmented
    if not augmented_spectra.any():
        raise InputError(
            f"{attack.name} needs training windows that move, and a trigger of at least "
            f"{_FRAMES_PER_HARMONIC} frames; it has {plan.trigger_length}."
        )
    pose_covariance = _compute_second_moment(augmented_spectra.reshape(-1, clean.shape[-1]))
    pose_basis = np.linalg.eigh(pose_covariance)[1][:, -_POSE_COMPONENT_COUNT:]
    clean_features, augmented_features = (
        (spectra @ pose_basis).reshape(len(windows), -1) for spectra in (clean_spectra, augmented_spectra)
    )

    # The surrogate is linear, so only its output along the mean target offset has to be fitted.
    target_offset = (attack.apply(windows)[:, -1] - windows[:, -1]).mean(0, dtype=np.float64).ravel()
    displacements = (windows[:, -1] - windows[:, layout.history - 1]).reshape(len(windows), -1)
    end_frames = windows[:, [layout.history - plan.trigger_length, layout.history - 1]]
    end_poses = compute_bone_vectors(end_frames, skeleton).reshape(len(windows), 2, -1) @ pose_basis
    gradient = _compute_surrogate_gradient(
        clean_features, end_poses.reshape(len(windows), -1), displacements @ target_offset
    )
    direction = find_inherited_direction(clean_features, augmented_features, gradient)

    bones = time_basis.T @ direction.reshape(len(harmonics), -1) @ pose_basis.T
    bones = bones.reshape(plan.trigger_length, -1, 3)
    bones[:, list(skeleton.constant)] = 0
    offsets = (skeleton.ancestor_matrix @ bones)[:, skeleton.predicted_joints]
    bones *= RMS_OFFSET_MM / np.sqrt(np.square(offsets).sum(-1).mean())
    offsets = join_bones((np.round(bones * _STEPS_PER_MM) / _STEPS_PER_MM).astype(np.float32), skeleton)
    source: Positions = attack.sources[0].copy()
    heading = compute_heading(source, layout)
    source[layout.history - plan.trigger_length : layout.history] += (
        heading.rotate_to_world(offsets) if heading else offsets
    )
    return source
