"""Replays a recording or a window set through a guard."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from badhmp.api.window_crop import crop_windows
from badhmp.datasets import Dataset, LoadOptions, Windows
from badhmp.datasets.readers import open_data
from badhmp.datasets.recordings.layout import infer_root_convention, resolve_window_timing
from badhmp.datasets.recordings.metadata import ResolvedRecording
from badhmp.datasets.recordings.segments import segment_recording
from badhmp.defences.guard.sensor_statistics import (
    SensorStatistics,
    compute_median_bone_lengths,
    fit_sensor_statistics,
)
from badhmp.defences.guard.stream import ALARM, BAD_INPUT, CLEAR, WARMING_UP, Guard, Status
from badhmp.defences.setting import get_verdict
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.motion import Layout, Positions
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS, count_rest_pose_frames

_CHUNK_SIZE = 128


def _get_sensor_statistics(guard: Guard, layout: Layout) -> SensorStatistics | None:
    """Those of `guard`, if they apply to motion of `layout`."""
    applies = (
        guard.layout.skeleton.has_same_tree(layout.skeleton)
        and guard.layout.has_root_motion == layout.has_root_motion
        and guard.layout.history == layout.history
    )
    return guard.sensor_statistics if applies else None


def _fit_recording_statistics(recording: ResolvedRecording, layout: Layout) -> SensorStatistics | None:
    """From the recording's own segments without gaps. None if each is shorter than a window."""
    segments = tuple(segment_recording(recording).resample_segments(layout.fps))
    boundaries = np.cumsum([0, *map(len, segments)])
    starts = np.concatenate(
        [np.arange(start, stop - layout.length + 1) for start, stop in pairwise(boundaries)]
    )
    windows = Windows(segments, starts, np.zeros_like(starts), layout.length)
    return fit_sensor_statistics(windows, layout) if len(windows) else None


def _adapt_guard(
    guard: Guard, recording: ResolvedRecording, frames: Positions, options: LoadOptions, name: object
) -> Guard:
    """A guard with the same detector, for the skeleton and body of `recording`."""
    skeleton = recording.skeleton
    timing = resolve_window_timing(recording, options, guard.detector.predictor.layout)
    bone_lengths = compute_median_bone_lengths(frames, skeleton)
    if skeleton.has_same_tree(guard.layout.skeleton):
        bone_lengths = np.where(np.isnan(bone_lengths), guard.bone_lengths, bone_lengths)
    pelvis = [
        skeleton.topological_order[0],
        *(j for limb, j in skeleton.anchors.items() if limb.endswith("leg")),
    ]
    has_pelvis = np.isfinite(frames[:, pelvis]).all((1, 2))
    convention = infer_root_convention(frames[has_pelvis] if has_pelvis.any() else frames, skeleton)
    layout = Layout(skeleton, *timing, convention)
    statistics = _get_sensor_statistics(guard, layout)
    if guard.sensor_statistics and not statistics and np.isnan(frames).any():
        statistics = _fit_recording_statistics(recording, layout)
    return Guard(guard.detector, layout, bone_lengths, name, sensor_statistics=statistics)


def replay_input(guard: Guard, data: StrPath | Dataset, options: LoadOptions) -> Iterator[Status]:
    """Yields a status for each frame of a recording, or for each window of a window set."""
    model_layout = guard.detector.predictor.layout
    reader = open_data(data, options, model_layout)
    if reader.is_window_set:
        dataset = crop_windows(reader.load_dataset(), model_layout)
        first_frames = dataset.train[:: 1 + len(dataset.train) // _CHUNK_SIZE][:, 0]
        window_guard = Guard(
            guard.detector,
            dataset.layout,
            compute_median_bone_lengths(first_frames, dataset.layout.skeleton),
            dataset.name,
            sensor_statistics=_get_sensor_statistics(guard, dataset.layout),
        )
        for chunk in dataset.train.chunks(_CHUNK_SIZE):
            yield from window_guard.classify_histories(chunk[:, : model_layout.history])
        return
    if not (recording := reader.get_single_recording()):
        raise InputError(
            f"{getattr(data, 'name', data)}: is a dataset. The guard replays one recording or a window set."
        )
    rest_pose_count = count_rest_pose_frames(positions := recording.get_positions())
    stream_guard = _adapt_guard(guard, recording, positions[rest_pose_count:], options, data)
    yield from [Status(WARMING_UP)] * rest_pose_count
    yield from stream_guard.replay(
        (index / recording.fps, positions[index]) for index in range(rest_pose_count, len(positions))
    )


def summarize_statuses(statuses: Iterable[Status]) -> dict[str, Any]:
    # The forecasts are not retained, so that a long recording needs little memory.
    outcomes, imputed_count = [], 0
    imputed_joints, occluded_joints = Counter[str](), Counter[str]()
    for status in statuses:
        outcomes.append((status.state, status.limb, status.why))
        imputed_count += bool(status.imputed)
        imputed_joints.update(status.imputed)
        occluded_joints.update(status.occluded)
    flagged, bad_indices = (
        [index for index, (state, *_) in enumerate(outcomes) if state == expected]
        for expected in (ALARM, BAD_INPUT)
    )
    classified_count = len(flagged) + sum(state == CLEAR for state, *_ in outcomes)
    untested = None if classified_count else "it is shorter than one history"
    if classified_count and occluded_joints:
        untested = (
            f"{', '.join(occluded_joints)} {'were' if len(occluded_joints) > 1 else 'was'} not observed for "
            f"more than {MAX_FILLED_GAP_SECONDS} s, so the guard judged an estimate"
        )
    if bad_indices:
        *_, reason = outcomes[bad_indices[0]]
        untested = (
            f"{len(bad_indices):,} frames were bad input. The first is frame {bad_indices[0]}: {reason}"
        )
    limb_counts = Counter(limb for _, limb, _ in outcomes if limb).most_common(1)
    return {
        "verdict": get_verdict(flagged, untested),
        "untested": untested,
        "limb": limb_counts[0][0] if limb_counts else None,
        "frames": len(outcomes),
        "judged": classified_count,
        "flagged": flagged,
        "bad_input": bad_indices,
        "imputed_frames": imputed_count,
        "imputed_joints": dict(imputed_joints.most_common()),
        "occluded_joints": list(occluded_joints),
    }
