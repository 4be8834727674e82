"""Splits one recording into segments without gaps."""

from dataclasses import dataclass, replace

import numpy as np

from badhmp.datasets.recordings.metadata import ResolvedRecording
from badhmp.errors import InputError
from badhmp.motion import Positions, Skeleton
from badhmp.motion.gaps import GapFillResult, count_rest_pose_frames, fill_gaps
from badhmp.motion.resample import resample_motion


@dataclass(frozen=True, eq=False)
class SegmentedRecording:
    """One file's gap-free segments, at its recorded frame rate."""

    resolved: ResolvedRecording
    gap_fill: GapFillResult
    has_rest_pose: bool

    def resample_segments(self, fps: float) -> list[Positions]:
        return [resample_motion(segment, self.resolved.fps, fps) for _, segment in self.gap_fill.segments]


def segment_recording(resolved: ResolvedRecording, skeleton: Skeleton | None = None) -> SegmentedRecording:
    """With `skeleton`, the joints are reordered to match it. An initial rest pose is dropped."""
    positions = resolved.get_frames()
    if skeleton and skeleton.joint_names != (names := resolved.skeleton.joint_names):
        positions = positions[:, [names.index(name) for name in skeleton.joint_names]]
    positions, discontinuities = np.ascontiguousarray(positions), resolved.recording.discontinuities
    offset = count_rest_pose_frames(positions[: min(discontinuities, default=None)])
    gap_fill = fill_gaps(positions[offset:], resolved.fps, [index - offset for index in discontinuities])
    if not gap_fill.segments and resolved.mapping:
        missing_fractions = np.isnan(positions).any(axis=2).mean(axis=0)
        raise InputError(
            f"{resolved.name}: no frame has every joint. "
            f"{(skeleton or resolved.skeleton).joint_names[missing_fractions.argmax()]!r} "
            f"is missing in {missing_fractions.max():.0%} of the frames. Omit it with a --skeleton file."
        )
    dropped_spans = [(first + offset, last + offset) for first, last in gap_fill.dropped_spans]
    segments = [(first + offset, segment) for first, segment in gap_fill.segments]
    return SegmentedRecording(
        resolved, replace(gap_fill, segments=segments, dropped_spans=dropped_spans), offset > 0
    )
