"""The frame rate, window length and root convention that recordings are given."""

from typing import NamedTuple

import numpy as np

from badhmp.datasets import builtin
from badhmp.datasets.options import LoadOptions
from badhmp.datasets.recordings.metadata import ResolvedRecording
from badhmp.motion import Convention, Layout, Positions, Skeleton


class WindowTiming(NamedTuple):
    fps: float
    history: int
    future: int


def infer_root_convention(frames: Positions, skeleton: Skeleton) -> Convention:
    """The root is `removed` if its position and the direction between the hips are both constant."""
    hips = [joint for limb, joint in skeleton.anchors.items() if limb.endswith("leg")]
    joints = [skeleton.topological_order[0], *hips]
    trajectories = frames[:: 1 + len(frames) // 5000, joints]
    is_root_fixed = np.ptp(trajectories[:, 0], axis=0).max() < 0.01
    # The direction is normalized, because the distance between the hips differs between subjects.
    hip_axis = trajectories[:, -1] - trajectories[:, -min(2, len(joints))]
    hip_axis /= np.linalg.norm(hip_axis, axis=1, keepdims=True) + 1e-6
    return Convention(root="removed" if is_root_fixed and np.ptp(hip_axis, axis=0).max() < 0.01 else "world")


def resolve_window_timing(
    resolved: ResolvedRecording, options: LoadOptions, like: Layout | None = None
) -> WindowTiming:
    """From `options`, then `like`, then the layout of `builtin`."""
    default = like or builtin.LAYOUT
    # A take extracted from a benchmark declares the benchmark's nominal frame rate, not its true one.
    has_nominal_fps = (
        resolved.fps == default.fps != default.true_fps
        and resolved.skeleton.has_same_tree(default.skeleton)
        and infer_root_convention(resolved.get_positions(), resolved.skeleton).root == "removed"
    )
    return WindowTiming(
        default.fps if has_nominal_fps else default.true_fps,
        default.history if options.history is None else options.history,
        default.future if options.future is None else options.future,
    )
