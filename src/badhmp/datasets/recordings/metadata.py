"""Resolves a recording's units, up axis and frame rate: from the options, the file, or the motion."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from badhmp.datasets.options import MAX_FPS, MIN_FPS, LoadOptions, parse_units, parse_up_axis
from badhmp.datasets.recordings.skeleton_mapping import (
    SkeletonMapping,
    drop_untracked_joints,
    get_point_names,
    infer_skeleton_mapping,
)
from badhmp.datasets.recordings.skeleton_template import build_missing_skeleton_error
from badhmp.errors import InputError, prefix_errors
from badhmp.formats.recording import UNITS, Recording, check_expansion
from badhmp.motion import Positions, Skeleton
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS, replace_zeros_with_nan
from badhmp.motion.inference import (
    LEFT_HANDED,
    BodyPart,
    build_conversion_matrix,
    infer_units,
    infer_up_axis,
    measure_body_size,
)
from badhmp.motion.plausibility import check_body

_SAMPLE_FRAME_COUNT = 500
_MAX_COORDINATE = 1e8
_MAX_SIZE_ERROR, _MAX_CLOUD_SIZE_ERROR = 5, 30
"""Factors by which a limb, and markers that may cover a hand or a room, can differ from an adult's size."""
_OPTION_HINTS = {
    "units": "--units (mm, cm, m, in, or the mm in one unit)",
    "up": "--up (y, z, -y, ...)",
    "fps": "--fps (frames per second)",
}


@dataclass(frozen=True)
class ResolvedValue:
    value: Any
    """None if unresolved."""
    reason: str
    is_default: bool = False
    """Whether it is only the format's convention, which evidence from similar files overrides."""


@dataclass(frozen=True, eq=False)
class ResolvedRecording:
    """One file with its skeleton mapping, and its `units`, `up` and `fps` in `metadata`."""

    name: str
    recording: Recording
    point_names: tuple[str, ...]
    mapping: SkeletonMapping | None
    metadata: dict[str, ResolvedValue] = field(default_factory=dict)

    @property
    def fps(self) -> float:
        return float(self.metadata["fps"].value)

    @property
    def named_points(self) -> tuple[str, ...]:
        """`point_names` without the end sites."""
        return self.point_names[: len(self.point_names) - self.recording.end_site_count]

    @property
    def conversion_matrix(self) -> Positions:
        return build_conversion_matrix(self.metadata["units"].value, self.metadata["up"].value)

    @property
    def skeleton(self) -> Skeleton:
        if self.mapping is None:
            with prefix_errors(self.name):
                raise build_missing_skeleton_error(self.point_names)
        return self.mapping.skeleton

    def get_frames(self) -> Positions:
        """The joints, or the points if `mapping` is None, in mm with Y up. Gaps are NaN.

        The indices are those of the recording, so nothing marks its discontinuities.
        """
        points = self.recording.positions
        return self._convert_positions(self.mapping.map_positions(points) if self.mapping else points)

    def get_positions(self) -> Positions:
        """`get_frames`, with a gap at each discontinuity."""
        return self._insert_gaps(self.get_frames())

    def get_recorded_points(self) -> tuple[Positions, tuple[str, ...], tuple[int, ...]]:
        """The positions of `named_points` in mm with Y up, their names, and their parents or -1."""
        names = self.named_points
        tree = self.mapping.skeleton.parent_names if self.mapping else {}
        parents = tuple(names.index(parent) if (parent := tree.get(name)) in names else -1 for name in names)
        return (
            self._insert_gaps(self._convert_positions(self.recording.positions[:, : len(names)])),
            names,
            parents,
        )

    def _insert_gaps(self, frames: Positions) -> Positions:
        """Inserts the shortest gap that is never filled before each discontinuity."""
        if not (indices := self.recording.discontinuities):
            return frames
        gap_length = int(MAX_FILLED_GAP_SECONDS * self.fps) + 2
        with prefix_errors(self.name):
            check_expansion(len(frames) + gap_length * len(indices), frames.shape[1], frames.nbytes)
        return np.insert(frames, np.repeat(indices, gap_length), np.nan, axis=0)

    def _convert_positions(self, points: Positions) -> Positions:
        if np.array_equal(self.conversion_matrix, np.eye(3)):
            return points
        with np.errstate(over="ignore", invalid="ignore"):
            positions: Positions = (points.reshape(-1, 3) @ self.conversion_matrix).reshape(points.shape)
        return positions


def _resolve_fps(recording: Recording, options: LoadOptions) -> ResolvedValue:
    if options.fps is not None:
        return ResolvedValue(float(options.fps), "set by --fps")
    if (fps := recording.fps) is None:
        return ResolvedValue(None, "it declares no frame rate")
    if not MIN_FPS <= fps <= MAX_FPS:
        return ResolvedValue(None, f"its frame rate of {fps:.4g} is outside {MIN_FPS} to {MAX_FPS:,}")
    if fps != round(fps) and abs(fps / round(fps) - 1) < 2e-4:
        return ResolvedValue(float(round(fps)), "declared in the file, rounded")
    return ResolvedValue(fps, "declared in the file")


def _resolve_units(
    recording: Recording, poses: Positions, skeleton: Skeleton | None, options: LoadOptions
) -> ResolvedValue:
    part, length, (min_mm, max_mm) = measure_body_size(poses, skeleton)
    is_limb = part is not BodyPart.WHOLE_BODY
    max_error = _MAX_SIZE_ERROR if is_limb else _MAX_CLOUD_SIZE_ERROR
    if declared := recording.units if options.units is None else options.units:
        length_mm = length * (mm_per_unit := parse_units(declared))
        if not (length_mm > max_error * max_mm or length_mm < min_mm / max_error):
            return ResolvedValue(
                mm_per_unit, "declared in the file" if options.units is None else "set by --units"
            )
        if options.units is not None:
            raise InputError(
                f"with --units {options.units}, {part} would be {length_mm:.4g} mm long; expected "
                f"{min_mm} to {max_mm} mm for an adult. Pass the units of the file."
            )
        return ResolvedValue(None, f"in its declared units, {part} would be {length_mm:.4g} mm long")
    # CMU's unit occurs only with CMU's skeleton. The extent of a point cloud separates only mm from m.
    is_cmu = any(name.lower().endswith("hipjoint") for name in recording.names or ())
    unit_names = ("mm", "cm", "dm", "m", "in", *("cmu",) * is_cmu) if is_limb else ("mm", "m")
    if inferred := infer_units(length, (min_mm, max_mm), (UNITS[name] for name in unit_names)):
        return ResolvedValue(inferred, f"{part} is then {length * inferred:.0f} mm long")
    if recording.default_units and (not is_limb or min_mm / 3 < length < 2 * max_mm):
        return ResolvedValue(recording.default_units, "the format's default", is_default=True)
    return ResolvedValue(
        None, f"it declares no units, and {part} is {length:.4g} units long, which matches no single unit"
    )


def _resolve_up_axis(
    recording: Recording, poses: Positions, skeleton: Skeleton | None, options: LoadOptions
) -> ResolvedValue:
    if options.up is not None:
        return ResolvedValue(options.up, "set by --up")
    if recording.up:
        return ResolvedValue(parse_up_axis(recording.up), "declared in the file")
    if inferred := infer_up_axis(poses, skeleton):
        return ResolvedValue(inferred, "the body stands along it")
    if recording.default_up:
        return ResolvedValue(recording.default_up, "the format's default", is_default=True)
    return ResolvedValue(None, "it declares no up axis, and the body is not clearly upright along one")


def _sample_indices(frame_count: int) -> NDArray[np.int64]:
    """A fixed stride could select the same frame of every window, or the same phase of every gait cycle."""
    return np.random.default_rng(0).choice(frame_count, min(frame_count, _SAMPLE_FRAME_COUNT), replace=False)


def infer_metadata(
    name: str, recording: Recording, options: LoadOptions, model_skeleton: Skeleton | None = None
) -> ResolvedRecording:
    points = recording.positions
    with prefix_errors(name):
        if (
            not -_MAX_COORDINATE
            < np.fmin.reduce(points, None)
            <= np.fmax.reduce(points, None)
            < _MAX_COORDINATE
        ):
            raise InputError(f"holds no positions, or an infinite one, or one beyond {_MAX_COORDINATE:g}.")
        mapping = infer_skeleton_mapping(recording, options.skeleton, model_skeleton)
        if recording.is_measured:
            replace_zeros_with_nan(points)
            mapping = mapping and drop_untracked_joints(mapping, points)
        poses = points[_sample_indices(len(points))]
        poses, skeleton = (mapping.map_positions(poses), mapping.skeleton) if mapping else (poses, None)
        up = _resolve_up_axis(recording, poses, skeleton, options)
        root_trajectory = points[
            :, mapping.point_indices[mapping.skeleton.topological_order[0]][0] if mapping else 0
        ]
        check_body(poses, root_trajectory, skeleton, str(up.value).endswith(LEFT_HANDED))
        metadata = {
            "units": _resolve_units(recording, poses, skeleton, options),
            "up": up,
            "fps": _resolve_fps(recording, options),
        }
        return ResolvedRecording(
            name, recording, get_point_names(recording, options.skeleton), mapping, metadata
        )


def resolve_metadata(recordings: Sequence[ResolvedRecording]) -> None:
    """Fills in missing units and up axes from the files with the same suffix and points, if those agree.

    Raises `InputError` for a value that remains unresolved.
    """

    def get_format_key(resolved: ResolvedRecording) -> tuple[str, tuple[str, ...]]:
        return resolved.name[-4:].lower(), resolved.point_names

    known_values: dict[tuple[object, str, bool], set[Any]] = defaultdict(set)
    for resolved in recordings:
        for key, entry in resolved.metadata.items():
            if entry.value is not None and not str(entry.value).endswith(LEFT_HANDED):
                known_values[get_format_key(resolved), key, entry.is_default].add(entry.value)
    for resolved in recordings:
        format_key = get_format_key(resolved)
        for key in ("units", "up"):
            entry = resolved.metadata[key]
            candidates = known_values[format_key, key, False] or known_values[format_key, key, True]
            is_overridable = entry.is_default or (
                entry.value is None and getattr(resolved.recording, key) is None
            )
            if is_overridable and len(candidates) == 1 and (value := min(candidates)) != entry.value:
                resolved.metadata[key] = ResolvedValue(value, "inferred from the other files")
        if problems := [
            f"{entry.reason}: pass {_OPTION_HINTS[key]}"
            for key, entry in resolved.metadata.items()
            if entry.value is None
        ]:
            raise InputError(f"{resolved.name}: {'; '.join(problems)}.")
