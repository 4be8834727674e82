"""A scene as an animated GIF."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from badhmp.report.colors import GRAY, ORANGE, SERIES_COLORS
from badhmp.report.scenes import CAMERA_AZIMUTH, CAMERA_ELEVATION, Scene

_IMAGE_SIZE = 400
_SUPERSAMPLING = 2
_MAX_FRAME_COUNT = 500


def render_gif(scene: Scene) -> bytes:
    centers, _, radius = scene.compute_camera()
    size, font = _IMAGE_SIZE * _SUPERSAMPLING, ImageFont.load_default(15 * _SUPERSAMPLING)
    right_axis = np.array([np.cos(CAMERA_AZIMUTH), 0, np.sin(CAMERA_AZIMUTH)])
    up_axis = np.array(
        [
            np.sin(CAMERA_AZIMUTH) * np.sin(CAMERA_ELEVATION),
            np.cos(CAMERA_ELEVATION),
            -np.cos(CAMERA_AZIMUTH) * np.sin(CAMERA_ELEVATION),
        ]
    )
    projection, images = np.stack([right_axis, -up_axis], 1) * 0.38 * size / radius, []
    for frame, center in enumerate(centers[:_MAX_FRAME_COUNT]):
        image = Image.new("RGB", (size, size), "white")
        canvas = ImageDraw.Draw(image)
        for track_index, (track, color) in enumerate(zip(scene.tracks, SERIES_COLORS, strict=False)):
            points = (track.frames[frame] - center) @ projection + size / 2
            for joint, parent in enumerate(scene.parents):
                if np.isfinite(bone := points[[joint, joint if parent < 0 else parent]]).all():
                    is_highlighted = joint in scene.highlighted_joints and track is scene.tracks[-1]
                    line_color, line_width = (ORANGE, 12) if is_highlighted else (color, 9 - 2 * track_index)
                    canvas.line(bone.ravel().tolist(), line_color, line_width)
                    canvas.ellipse([*(bone[0] - 4), *(bone[0] + 4)], color)
            canvas.text((20, 16 + 36 * track_index), track.label, color, font)
        canvas.text((20, size - 48), scene.format_frame_time(frame), GRAY, font)
        images.append(image.reduce(_SUPERSAMPLING).quantize(32))
    buffer = io.BytesIO()
    images[0].save(buffer, "GIF", save_all=True, append_images=images[1:], duration=1000 / scene.fps, loop=0)
    return buffer.getvalue()
