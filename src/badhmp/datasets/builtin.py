"""Synthetic motion that needs no download: rigid skeletons of several sizes that perform six actions.

Each action gives joint angles as functions of a phase. In a take, the frequency and the amplitude drift,
and each angle has low-frequency noise and a constant bias, so the history only approximates the future.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from badhmp.datasets.dataset import Dataset, Take
from badhmp.motion import Convention, Layout, Positions, Skeleton
from badhmp.motion.kinematics import compute_forward_kinematics

Series = NDArray[np.float64]
Pose = dict[str, tuple[Series | float, Series | float, Series | float]]
"""For each joint, in radians: forward flexion, axial rotation to the left, and lateral elevation."""

# The body faces +Z, its left is +X, and its arms point down. Offsets are in mm, for a height of 1.75 m.
_TRUNK_JOINTS = {
    "Hips": (None, (0, 0, 0)),
    "Spine": ("Hips", (0, 110, 0)),
    "Chest": ("Spine", (0, 200, 0)),
    "Neck": ("Chest", (0, 210, 0)),
    "Head": ("Neck", (0, 110, 15)),
    "HeadEnd": ("Head", (0, 140, 0)),
}
_SIDE_JOINTS = {
    "Arm": ("Chest", (180, 160, 0)),
    "ForeArm": ("Arm", (0, -290, 0)),
    "Hand": ("ForeArm", (0, -255, 0)),
    "HandEnd": ("Hand", (0, -110, 0)),
    "UpLeg": ("Hips", (95, -50, 0)),
    "Leg": ("UpLeg", (0, -430, 0)),
    "Foot": ("Leg", (0, -420, 0)),
    "Toe": ("Foot", (0, -60, 150)),
}
_JOINTS = _TRUNK_JOINTS | {
    side + name: (parent if parent in _TRUNK_JOINTS else side + parent, (sign * x, y, z))
    for side, sign in (("Left", 1), ("Right", -1))
    for name, (parent, (x, y, z)) in _SIDE_JOINTS.items()
}
_SKELETON = Skeleton.from_names(
    [(name, parent) for name, (parent, _) in _JOINTS.items()],
    {"left_arm": "LeftArm", "right_arm": "RightArm", "left_leg": "LeftUpLeg", "right_leg": "RightUpLeg"},
)
LAYOUT = Layout(replace(_SKELETON, constant=(0,)), convention=Convention(root="removed"))

_HEIGHT_SCALES = (0.88, 1.08, 0.94, 1.0, 1.12, 0.91, 1.04, 0.97, 1.02, 0.9, 1.1)
_SPLITS = ("train",) * 8 + ("spare", "test", "test")
_TAKE_FRAME_COUNT = 400


def _apply_to_both_sides(compute_side_pose: Callable[[Series], Pose], phase: Series, lag: float) -> Pose:
    """Mirror the left side's pose to the right side, whose phase is offset by `lag` radians."""
    left_pose = {f"Left{joint}": angles for joint, angles in compute_side_pose(phase).items()}
    return left_pose | {
        f"Right{joint}": (flexion, -rotation, -elevation)
        for joint, (flexion, rotation, elevation) in compute_side_pose(phase + lag).items()
    }


def _compute_pulse(phase: Series) -> Series:
    return np.subtract(1, np.cos(phase)) / 2


def _compute_gait_pose(
    phase: Series, amplitude: Series, stride: float, knee: float, elbow: float, lean: float
) -> Pose:
    def compute_side_pose(side_phase: Series) -> Pose:
        return {
            "UpLeg": (0.15 + lean + stride * amplitude * np.sin(side_phase), 0, 0.03),
            "Leg": (-0.1 - knee * amplitude * _compute_pulse(side_phase + 3.6) ** 2, 0, 0),
            "Foot": (0.2 * np.sin(side_phase - 0.5), 0, 0),
            "Arm": (-stride * amplitude * np.sin(side_phase), 0, 0.12),
            "ForeArm": (elbow + 0.4 * amplitude * _compute_pulse(side_phase + 1.2), 0, 0),
        }

    return _apply_to_both_sides(compute_side_pose, phase, np.pi) | {
        "Spine": (-lean, 0.12 * amplitude * np.sin(phase), 0)
    }


def _compute_squatting_pose(phase: Series, amplitude: Series) -> Pose:
    def compute_side_pose(side_phase: Series) -> Pose:
        depth = amplitude * _compute_pulse(side_phase)
        return {
            "UpLeg": (1.3 * depth, 0, 0.1),
            "Leg": (-1.7 * depth, 0, 0),
            "Foot": (0.4 * depth, 0, 0),
            "Arm": (1.5 * depth, 0, 0.1),
            "ForeArm": (0.2, 0, 0),
        }

    return _apply_to_both_sides(compute_side_pose, phase, 0) | {
        "Spine": (-0.4 * amplitude * _compute_pulse(phase), 0, 0)
    }


def _compute_jumping_jack_pose(phase: Series, amplitude: Series) -> Pose:
    def compute_side_pose(side_phase: Series) -> Pose:
        return {
            "UpLeg": (
                0.2 * _compute_pulse(2 * side_phase + np.pi),
                0,
                0.35 * amplitude * _compute_pulse(side_phase),
            ),
            "Leg": (-0.4 * _compute_pulse(2 * side_phase + np.pi), 0, 0),
            "Arm": (0, 0, 0.2 + 2.1 * amplitude * _compute_pulse(side_phase)),
            "ForeArm": (0.1, 0, 0.4 * _compute_pulse(side_phase - 0.5)),
        }

    return _apply_to_both_sides(compute_side_pose, phase, 0)


def _compute_boxing_pose(phase: Series, amplitude: Series) -> Pose:
    def compute_side_pose(side_phase: Series) -> Pose:
        extension = _compute_pulse(side_phase) ** 3
        return {
            "UpLeg": (0.3, 0, 0.15),
            "Leg": (-0.5, 0, 0),
            "Arm": (0.5 + amplitude * extension, 0, 0.15),
            "ForeArm": (2.1 - 1.9 * extension, 0, 0),
        }

    return _apply_to_both_sides(compute_side_pose, phase, np.pi) | {
        "Spine": (-0.15, 0.35 * amplitude * np.cos(phase), 0)
    }


def _compute_waving_pose(phase: Series, amplitude: Series) -> Pose:
    return {
        "RightArm": (0.2, 0, -1.3 - 0.15 * np.sin(phase)),
        "RightForeArm": (0.1, 0, -1.3 - 0.55 * amplitude * np.sin(phase - 0.4)),
        "RightHand": (0, 0, -0.3 * np.sin(phase - 1)),
        "LeftArm": (0, 0, 0.1),
        "LeftForeArm": (0.25, 0, 0),
    }


_ACTIONS: dict[str, tuple[float, Callable[[Series, Series], Pose]]] = {
    "walking": (
        0.9,
        lambda phase, amplitude: _compute_gait_pose(
            phase, amplitude, stride=0.4, knee=0.95, elbow=0.2, lean=0.03
        ),
    ),
    "running": (
        1.35,
        lambda phase, amplitude: _compute_gait_pose(
            phase, amplitude, stride=0.6, knee=1.6, elbow=1.3, lean=0.15
        ),
    ),
    "squatting": (0.4, _compute_squatting_pose),
    "jumping_jacks": (0.85, _compute_jumping_jack_pose),
    "boxing": (0.7, _compute_boxing_pose),
    "waving": (1.3, _compute_waving_pose),
}
"""For each action, its frequency in Hz and the function from phase and amplitude to its pose."""


def _sample_smooth_noise(rng: np.random.Generator, *shape: int) -> Series:
    """Low-pass noise `(frames, *shape)` with standard deviation 1 and a time scale of 1 to 2 s."""
    frequencies = np.fft.rfftfreq(_TAKE_FRAME_COUNT, 1 / LAYOUT.fps)
    spectrum = np.fft.rfft(rng.standard_normal((*shape, _TAKE_FRAME_COUNT))) * np.exp(
        -((frequencies / 0.45) ** 2)
    )
    noise: Series = np.moveaxis(np.fft.irfft(spectrum, _TAKE_FRAME_COUNT), -1, 0)
    noise /= noise.std()
    return noise


def _generate_take(action: str, offsets: Series, rng: np.random.Generator) -> Positions:
    base_frequency, compute_pose = _ACTIONS[action]
    frequencies = base_frequency * rng.uniform(0.88, 1.12) * (1 + 0.07 * _sample_smooth_noise(rng))
    phase = 2 * np.pi * (rng.uniform() + np.cumsum(frequencies) / LAYOUT.fps)
    amplitude = rng.uniform(0.85, 1.1) + 0.08 * _sample_smooth_noise(rng)
    joint_names = _SKELETON.joint_names
    noise_scales = np.array([[0.11 if "Arm" in name or "Hand" in name else 0.035] for name in joint_names])
    angles = noise_scales * (
        _sample_smooth_noise(rng, len(joint_names), 3) + 0.5 * rng.standard_normal((len(joint_names), 3))
    )
    for joint, (flexion, rotation, elevation) in compute_pose(phase, amplitude).items():
        for axis, angle in enumerate((flexion, -rotation, -elevation)):
            angles[:, joint_names.index(joint), axis] += angle
    return compute_forward_kinematics(_SKELETON, offsets, angles)


def generate_dataset() -> Dataset:
    """Eleven actors: eight for training, one for validation and two for testing."""
    rng = np.random.default_rng(0)
    rest_offsets = np.array([offset for _, offset in _JOINTS.values()], np.float64)
    takes, frames = [], []
    for actor, (height_scale, split) in enumerate(zip(_HEIGHT_SCALES, _SPLITS, strict=True), 1):
        arm_scale = rng.uniform(0.95, 1.05)
        offsets = (
            rest_offsets
            * height_scale
            * np.array([[arm_scale if "Arm" in name or "Hand" in name else 1] for name in _JOINTS])
        )
        for action in _ACTIONS:
            takes.append(
                Take(f"actor{actor}/{action}", action, split, _TAKE_FRAME_COUNT, validation=split == "spare")
            )
            frames.append(_generate_take(action, offsets, rng))
    return replace(Dataset.from_takes("builtin", LAYOUT, takes, np.concatenate(frames)), synthetic=True)
