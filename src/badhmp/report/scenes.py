"""Motion for the viewer: one or more overlaid tracks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from badhmp.motion import LIMBS, Layout, Positions, resolve_group
from badhmp.report.colors import ORANGE, SERIES_COLORS
from badhmp.report.labels import format_limb_label

CAMERA_AZIMUTH, CAMERA_ELEVATION = 0.6, 0.2
"""The initial camera angles, in radians."""


@dataclass(frozen=True, eq=False)
class Track:
    label: str
    frames: Positions
    """NaN where a joint is missing."""


@dataclass(frozen=True, eq=False)
class Scene:
    title: str
    joint_names: Sequence[str]
    parents: Sequence[int]
    fps: float
    tracks: Sequence[Track]
    history: int = 0
    """The observed frame count of a window, or 0 for a take."""
    highlight_label: str | None = None
    highlighted_joints: Sequence[int] = ()
    """The joints whose bones are highlighted on the last track."""
    start: float = 0.0
    """The time of the first frame, in seconds."""

    def format_frame_time(self, frame: int) -> str:
        if not self.history:
            return f"{self.start + frame / self.fps:.2f} s"
        offset_ms = (frame + 1 - self.history) * 1000 / self.fps
        return f"{'future' if offset_ms > 0 else 'history'}, {offset_ms:+.0f} ms"

    def compute_camera(self) -> tuple[Positions, float, float]:
        """The camera's center in each frame, the floor height, and the tracks' radius, in mm."""
        frames = np.ma.masked_invalid(np.stack([track.frames for track in self.tracks]))
        if not frames.count():
            return np.zeros((frames.shape[1], 3), np.float32), 0.0, 1.0
        centroids = frames[0].mean(1)
        padded_centroids = np.pad(centroids.filled(centroids.mean(0)), ((12, 12), (0, 0)), "edge")
        centers = np.lib.stride_tricks.sliding_window_view(padded_centroids, 25, 0).mean(-1)
        floor_height, max_height = np.percentile(frames[..., 1].compressed(), [0.1, 99.9])
        centers[:, 1] = (floor_height + max_height) / 2
        radius = np.percentile(np.abs(frames - centers[:, None]).max(-1).compressed(), 99)
        return centers, float(floor_height), max(float(radius), 1.0)

    def to_dict(self) -> dict[str, Any]:
        """The input of `viewer.js`, with positions rounded to 1 mm."""

        def round_positions(frames: Positions) -> list[Any]:
            coordinates = frames.reshape(len(frames), -1).round()
            is_finite = np.isfinite(coordinates)
            integers = np.where(is_finite, coordinates, 0).astype(np.int64)
            rows: list[Any] = np.ma.array(integers, mask=~is_finite).tolist()
            return rows

        centers, floor_height, radius = self.compute_camera()
        tracks = [
            {"label": track.label, "color": color, "frames": round_positions(track.frames)}
            for track, color in zip(self.tracks, SERIES_COLORS, strict=False)
        ]
        return {
            "title": self.title,
            "jointNames": list(self.joint_names),
            "parents": list(self.parents),
            "fps": self.fps,
            "history": self.history,
            "frameLabels": [self.format_frame_time(frame) for frame in range(len(centers))],
            "highlight": {
                "label": self.highlight_label,
                "joints": list(self.highlighted_joints),
                "color": ORANGE,
            },
            "tracks": tracks,
            "camera": {
                "centers": round_positions(centers),
                "floorHeight": floor_height,
                "radius": radius,
                "azimuth": CAMERA_AZIMUTH,
                "elevation": CAMERA_ELEVATION,
            },
        }


def replace_future(window: Positions, forecast: Positions) -> Positions:
    """A copy of `window` whose future is `forecast`."""
    return np.concatenate([window[: -len(forecast)], forecast])


def build_comparison_scene(
    title: str, layout: Layout, windows: Mapping[str, Positions], limb: str | None = None
) -> Scene:
    """`windows` maps track labels to windows. The joint group `limb` is highlighted on the last."""
    skeleton = layout.skeleton
    return Scene(
        title,
        skeleton.joint_names,
        skeleton.parents,
        layout.fps,
        [Track(label, window) for label, window in windows.items()],
        layout.history,
        highlight_label=limb and f"trigger{' limb' * (limb in LIMBS)}: {format_limb_label(limb)}",
        highlighted_joints=resolve_group(skeleton, limb).joints if limb else (),
    )
