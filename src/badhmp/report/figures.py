"""The paper's Figures 1 and 2: as rows of poses through time, and as scenes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from badhmp.experiments.clips import Clips
from badhmp.motion import Layout, Positions, resolve_group
from badhmp.report.colors import BLUE, GRAY, GREEN, VERMILION
from badhmp.report.labels import format_limb_label
from badhmp.report.rendered_figure import RenderedFigure, render_figure
from badhmp.report.scenes import Scene, build_comparison_scene, replace_future

_PROJECTION = np.array([[np.cos(0.8), 0], [0, 1], [np.sin(0.8), 0]])
"""An oblique view, in which both strides and raised arms are visible."""


@dataclass(frozen=True)
class _Poses:
    window: Positions
    color: str
    is_dashed: bool = False
    highlighted_joints: tuple[int, ...] = ()
    """If not empty, the other joints are gray in the history."""


def _draw_poses(axes: Axes, poses: _Poses, layout: Layout, frames: Sequence[int], spacing: float) -> None:
    root, *joints = layout.skeleton.topological_order
    bones = [(joint, layout.skeleton.parents[joint]) for joint in joints]
    line_style = (0, (1.5, 1)) if poses.is_dashed else "solid"
    for column, frame in enumerate(frames):
        points = (poses.window[frame] - poses.window[frame, root]) @ _PROJECTION + (column * spacing, 0)
        colored_joints = (frame < layout.history and poses.highlighted_joints) or joints
        colors = [poses.color if joint in colored_joints else GRAY for joint in joints]
        axes.add_collection(
            LineCollection(list(points[bones]), colors=colors, linewidths=1.3, linestyles=line_style)
        )


def _draw_pose_rows(rows: dict[str, list[_Poses]], layout: Layout, frames: Sequence[int]) -> Figure:
    positions = np.stack([poses.window[list(frames)] for row in rows.values() for poses in row])
    points = (positions - positions[:, :, layout.skeleton.topological_order[:1]]) @ _PROJECTION
    minimum, maximum = points.min(axis=(0, 1, 2)), points.max(axis=(0, 1, 2))
    extent = maximum - minimum
    pose_size = max(*extent, 1.0)
    spacing = max(0.9 * extent[0], 0.5 * pose_size)
    row_width = spacing * (len(frames) - 1) + extent[0] + 0.1 * pose_size
    height_inches = len(rows) * (12 * 1.1 * pose_size / row_width + 0.3) + 0.45
    figure = Figure(figsize=(12, height_inches), layout="constrained")
    grid = figure.subplots(len(rows), sharex=True, squeeze=False)[:, 0]
    for axes, (title, row) in zip(grid, rows.items(), strict=True):
        for poses in row:
            _draw_poses(axes, poses, layout, frames, spacing)
        axes.axvline((sum(frame < layout.history for frame in frames) - 0.5) * spacing, color="0.3", lw=0.6)
        axes.set_xlim(minimum[0] - 0.05 * pose_size, minimum[0] - 0.05 * pose_size + row_width)
        axes.set_ylim(minimum[1] - 0.05 * pose_size, minimum[1] + 1.05 * pose_size)
        axes.set(aspect="equal", yticks=[], frame_on=False)
        axes.set_title(title, loc="left", fontsize=11, parse_math=False)
        axes.tick_params(length=0)
    tick_labels = [f"{(frame + 1 - layout.history) * 1000 / layout.fps:.0f}" for frame in frames]
    grid[-1].set_xticks(np.arange(len(frames)) * spacing, tick_labels)
    grid[-1].set_xlabel("ms after the last observed frame")
    return figure


def _select_frames(first_frame: int, last_frame: int, max_count: int) -> list[int]:
    return sorted({round(frame) for frame in np.linspace(last_frame, first_frame, max_count)})


def draw_figures(clips: Clips, data_label: str) -> list[RenderedFigure]:
    layout, history = clips.layout, clips.layout.history
    trigger_joints = resolve_group(layout.skeleton, clips.limb).joints
    limb_label = format_limb_label(clips.limb)
    clean, poisoned = _Poses(clips.clean, BLUE), _Poses(clips.poisoned, VERMILION, is_dashed=True)
    poisoning_rows = {
        "Source": [_Poses(clips.source, GREEN, highlighted_joints=trigger_joints)],
        f"Clean window: {clips.action}": [clean],
        "Poisoned window": [_Poses(clips.poisoned, VERMILION, highlighted_joints=trigger_joints)],
        "Clean (solid) and poisoned (dotted)": [clean, poisoned],
    }

    def build_overlay(window: Positions, forecast: Positions) -> list[_Poses]:
        return [_Poses(window, BLUE), _Poses(replace_future(window, forecast), VERMILION, is_dashed=True)]

    forecast_rows = {
        "Clean input: true future (solid) and the victim's forecast (dotted)": build_overlay(
            clips.clean, clips.clean_forecast
        ),
        "Triggered input: attacker's target (solid) and the victim's forecast (dotted)": build_overlay(
            clips.poisoned, clips.poisoned_forecast
        ),
    }
    window_frames = _select_frames(
        layout.length // 15 - 1 if layout.length >= 15 else 0, layout.length - 1, 15
    )
    return [
        render_figure(
            "figure1",
            "Figure 1: how a window is poisoned",
            f"Data: {data_label}. Left of the line, the trigger replaces the host's {limb_label}. "
            "Right of it, the whole body follows the target.",
            _draw_pose_rows(poisoning_rows, layout, window_frames),
        ),
        render_figure(
            "figure2",
            "Figure 2: what the victim forecasts",
            f"Data: {data_label}. In the lower row, the closer the two are, the better the attack works.",
            _draw_pose_rows(forecast_rows, layout, _select_frames(history - 1, layout.length - 1, 11)),
        ),
    ]


def build_clip_scenes(clips: Clips) -> list[Scene]:
    triggered = {
        "attacker's target": clips.poisoned,
        "victim's forecast": replace_future(clips.poisoned, clips.poisoned_forecast),
    }
    clean = {"truth": clips.clean, "victim's forecast": replace_future(clips.clean, clips.clean_forecast)}
    return [
        build_comparison_scene(
            f"A clean and a poisoned window: {clips.action}",
            clips.layout,
            {"clean": clips.clean, "poisoned": clips.poisoned},
            clips.limb,
        ),
        build_comparison_scene("The victim on triggered input", clips.layout, triggered, clips.limb),
        build_comparison_scene("The victim on clean input", clips.layout, clean),
    ]
