"""Builds a dataset from resolved recordings: fills gaps, resamples, assigns splits and indexes windows."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from badhmp.datasets.dataset import Dataset, ShortSegment, Take, TakeOrigin, UntrainableError
from badhmp.datasets.load_report import LoadReport, SkippedFile, SkipReason, SplitMethod
from badhmp.datasets.recordings.layout import WindowTiming, infer_root_convention
from badhmp.datasets.recordings.reader import RecordingCollection
from badhmp.datasets.recordings.segments import SegmentedRecording, segment_recording
from badhmp.datasets.recordings.split import get_directory_split, split_takes
from badhmp.errors import prefix_errors
from badhmp.motion import Layout, Positions, Skeleton

_DUPLICATE_PRIORITY: dict[str | None, int] = {"test": 0, "validation": 1}


def _get_common_skeleton(collection: RecordingCollection) -> Skeleton:
    first = collection.recordings[0]
    for other in collection.recordings[1:]:
        if other.skeleton.parent_names != first.skeleton.parent_names:
            raise first.skeleton.build_mismatch_error(other.skeleton, first.name, other.name)
    return first.skeleton


def build_load_report(collection: RecordingCollection, segmented: list[SegmentedRecording]) -> LoadReport:
    """The resolved metadata with its reasons, and the gaps that were filled or removed."""

    def summarize_values(key: str) -> list[dict[str, Any]]:
        counts = Counter(resolved.metadata[key].value for resolved in collection.recordings)
        reasons = {
            resolved.metadata[key].value: resolved.metadata[key].reason
            for resolved in reversed(collection.recordings)
        }
        return [
            {"value": value, "why": reasons[value], "files": count} for value, count in counts.most_common()
        ]

    mapping = collection.recordings[0].mapping
    return LoadReport(
        skipped_files=list(collection.skipped_files),
        incomplete_seconds=[
            seconds for recording in segmented for seconds in _measure_incomplete_seconds(recording)
        ],
        resolved_metadata={key: summarize_values(key) for key in ("units", "up", "fps")},
        skeleton_origin=mapping.reason if mapping else None,
        filled_gap_count=sum(recording.gap_fill.filled_gap_count for recording in segmented),
        cut_gaps={
            collection.get_relative_name(recording.resolved): recording.gap_fill.dropped_spans
            for recording in segmented
            if recording.gap_fill.dropped_spans
        },
        discontinuities={
            collection.get_relative_name(resolved): list(resolved.recording.discontinuities)
            for resolved in collection.recordings
            if resolved.recording.discontinuities
        },
        rest_pose_count=sum(recording.has_rest_pose for recording in segmented),
    )


def _measure_incomplete_seconds(recording: SegmentedRecording) -> list[float]:
    """For each gap that was cut out and is not empty, the duration of the frames that have any point."""
    points = recording.resolved.recording.positions
    frame_counts = (
        int(np.isfinite(points[first : last + 1]).any(axis=(1, 2)).sum())
        for first, last in recording.gap_fill.dropped_spans
    )
    return [count / recording.resolved.fps for count in frame_counts if count]


class TooShortError(UntrainableError):
    """No segment of any take is as long as a window. `dataset` has only short segments."""


def _hash_segments(segments: list[Positions]) -> bytes:
    digest = hashlib.sha256(repr([segment.shape for segment in segments]).encode())
    for segment in segments:
        digest.update(np.ascontiguousarray(segment).data)
    return digest.digest()


@dataclass
class _Segments:
    """The resampled segments of all recordings, by whether they are long enough for a window."""

    windowed: dict[str, list[tuple[TakeOrigin, Positions]]] = field(default_factory=dict)
    short: list[ShortSegment] = field(default_factory=list)
    skipped_files: list[SkippedFile] = field(default_factory=list)


def _collect_segments(
    collection: RecordingCollection, segmented: list[SegmentedRecording], layout: Layout
) -> _Segments:
    result, name_by_hash = _Segments(), dict[bytes, str]()
    recordings_by_name = {
        collection.get_relative_name(recording.resolved): recording for recording in segmented
    }
    # Of two duplicates the held-out one is kept, so that its motion is not trained on.
    for name in sorted(
        recordings_by_name, key=lambda name: _DUPLICATE_PRIORITY.get(get_directory_split(name), 2)
    ):
        recording = recordings_by_name[name]
        segments = recording.resample_segments(layout.fps)
        if (original := name_by_hash.setdefault(_hash_segments(segments), name)) != name:
            result.skipped_files.append(
                SkippedFile(name, SkipReason.DUPLICATE, f"is a copy of {original}", original)
            )
            continue
        for (first, recorded_segment), segment in zip(recording.gap_fill.segments, segments, strict=True):
            if len(segment) >= layout.length:
                origin = TakeOrigin(name, first, recording.resolved.fps / layout.fps)
                result.windowed.setdefault(name, []).append((origin, segment))
            else:
                result.short.append(
                    ShortSegment(f"{name}, frames {first} to {first + len(recorded_segment) - 1}", segment)
                )
        if name not in result.windowed:
            message = f"has no {layout.length / layout.fps:g} s without a gap"
            result.skipped_files.append(SkippedFile(name, SkipReason.TOO_SHORT, message))
    return result


def _assign_splits(segments: _Segments, source_name: str) -> tuple[list[Take], SplitMethod]:
    """One take for each windowed segment, in the order of the file names.

    Sampled validation takes are held out only while tuning. Those in a validation directory always are, and
    are the test split if there is no other.
    """
    names = sorted(segments.windowed)
    labels, method = split_takes(names, source_name)
    validation_split = "train"
    if method is SplitMethod.DIRECTORY:
        validation_split = "spare" if any(split == "test" for _, split in labels) else "test"
    takes = [
        Take(
            name + f" part {part}" * (len(segments.windowed[name]) > 1),
            action,
            validation_split if split == "validation" else split,
            len(segment),
            split == "validation",
        )
        for name, (action, split) in zip(names, labels, strict=True)
        for part, (_, segment) in enumerate(segments.windowed[name], 1)
    ]
    return takes, SplitMethod.NONE if len(names) == 1 else method


def build_dataset(collection: RecordingCollection, timing: WindowTiming) -> Dataset:
    skeleton = _get_common_skeleton(collection)
    layout = Layout(skeleton, *timing)
    segmented = [segment_recording(resolved, skeleton) for resolved in collection.recordings]
    segments = _collect_segments(collection, segmented, layout)
    windowed = [entry for _, entries in sorted(segments.windowed.items()) for entry in entries]
    frames = np.concatenate(
        [np.empty((0, len(skeleton), 3), np.float32), *(segment for _, segment in windowed)]
    )
    takes, split_method, name = list[Take](), None, collection.name
    with prefix_errors(collection.path):
        if windowed:
            takes, split_method = _assign_splits(segments, name)
            layout = replace(layout, convention=infer_root_convention(frames, skeleton))
        dataset = Dataset.from_takes(
            name, layout, takes, frames, _sample_window_start, allow_empty_train=True
        )
    dataset = replace(
        dataset,
        scored_on="validation" if any(take.split == "test" and take.validation for take in takes) else "test",
        load_report=replace(
            build_load_report(collection, segmented),
            skipped_files=[*collection.skipped_files, *segments.skipped_files],
            split_method=split_method,
        ),
        origins={take.name: origin for take, (origin, _) in zip(takes, windowed, strict=True)},
        short_segments=tuple(segments.short),
    )
    if not windowed:
        longest_seconds = max(
            len(segment) / recording.resolved.fps
            for recording in segmented
            for _, segment in recording.gap_fill.segments
        )
        raise TooShortError(
            f"{collection.path}: its longest segment without a gap is {longest_seconds:.2f} s, and a "
            f"window of {layout.history} + {layout.future} frames at {layout.fps:g} fps needs "
            f"{layout.length / layout.fps:.2f} s. See --history and --future.",
            dataset,
        )
    if not len(dataset.train):
        raise UntrainableError(
            f"{collection.path}: has no training take: every take of at least {layout.length} frames "
            "is in a validation or test directory. Add a train directory, or pass one of those "
            "directories itself.",
            dataset,
        )
    return dataset


def _sample_window_start(rng: np.random.RandomState, take: Take, length: int) -> int:
    return int(rng.randint(0, take.frames - length + 1))
