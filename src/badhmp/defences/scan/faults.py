"""Detects data quality faults, which are not poison."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from badhmp.datasets import Dataset, Windows
from badhmp.datasets.load_report import SkipReason
from badhmp.datasets.windows import spans_to_mask
from badhmp.motion import Layout, Positions
from badhmp.motion.bones import compute_bone_lengths, compute_norms
from badhmp.motion.gaps import MAX_FILLED_GAP_SECONDS, find_runs

_JUMP_THRESHOLD_MM = 100
_FAULT_DESCRIPTIONS = {
    "rest-pose": "an outlier frame, such as a T-pose",
    "dropout": "joints that are missing, discontinuous or frozen",
    "duplicate": "duplicated motion",
    "leak": "held-out motion that is also in the training data",
}


@dataclass(frozen=True)
class Fault:
    kind: str
    meaning: str
    where: list[str]


def _detect_glitches(
    frames: Positions, is_contiguous: NDArray[np.bool_], layout: Layout
) -> dict[str, NDArray[np.bool_]]:
    """Masks of all but the last frame. `is_contiguous` is true if the next frame is in the same segment."""
    steps = np.where(is_contiguous, compute_norms(np.diff(frames, axis=0)).mean(1), np.nan)
    previous_steps, next_steps = np.r_[np.nan, steps[:-1]], np.r_[steps[1:], np.nan]
    neighbor_distances = np.r_[np.nan, compute_norms(frames[2:] - frames[:-2]).mean(1)]
    is_outlier = (steps > _JUMP_THRESHOLD_MM) & np.where(
        np.isnan(previous_steps),
        steps > 4 * next_steps,
        np.minimum(previous_steps, steps) > 2 * neighbor_distances,
    )
    stretch = np.abs(np.diff(compute_bone_lengths(frames, layout.skeleton), axis=0)).max(1)
    stretch_threshold = max(1.5 * _JUMP_THRESHOLD_MM, 5 * float(np.median(stretch)))
    is_dropout = is_contiguous & (stretch > stretch_threshold) & ~is_outlier & ~np.roll(is_outlier, -1)
    for start, stop in find_runs(steps == 0):
        is_dropout[start] |= stop - start >= MAX_FILLED_GAP_SECONDS * layout.fps
    return {"rest-pose": is_outlier, "dropout": is_dropout}


def _find_frame_faults(dataset: Dataset, windows: Windows, poisoned: set[int]) -> Iterator[tuple[str, str]]:
    is_in_take = windows.starts < dataset.take_starts[-1]
    for window_indices, frames, starts in windows.iterate_segments():
        is_contiguous = spans_to_mask(np.stack([starts, starts + windows.length - 2], 1), len(frames) - 1)
        for kind, mask in _detect_glitches(frames, is_contiguous, dataset.layout).items():
            for run_start, _ in find_runs(mask):
                row = np.searchsorted(starts, run_start, "right") - 1
                window_index = window_indices[row]
                frame_index = windows.starts[window_index] + run_start - starts[row]
                if is_in_take[window_index]:
                    take_span = dataset.locate_spans(np.array([[frame_index, frame_index]]))[0]
                    yield kind, "{}, frame {}".format(*take_span)
                elif window_index not in poisoned:
                    yield kind, f"window {window_index}"


def _find_duplicates(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Compares frame hashes. Motion that a held-out take shares with a training take is a leak."""
    train, takes, starts = dataset.train, dataset.takes, dataset.take_starts
    if not train.frame_count:
        return
    hashes, take_index_by_hash = train.frame_hashes, dict[int, int]()
    for index in sorted(range(len(takes)), key=lambda index: takes[index].split == "train"):
        take, take_hashes = takes[index], set(hashes[starts[index] : starts[index + 1]].tolist())
        source_indices = [take_index_by_hash.setdefault(frame_hash, index) for frame_hash in take_hashes]
        shared_counts = np.bincount(source_indices, minlength=index + 1)
        shared_counts[index] = 0
        if shared_counts.max() >= train.length:
            source_take = takes[shared_counts.argmax()]
            kind = "leak" if source_take.split != "train" == take.split else "duplicate"
            yield kind, f"{take.name} shares {shared_counts.max():,} frames with {source_take.name}"
    if not takes:
        keys = hashes[train.starts[:, None] + np.array([0, train.length // 2, train.length - 1], np.int64)]
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=0)
        original_indices = first_indices[inverse]
        for index in np.flatnonzero(original_indices != np.arange(len(train))).tolist():
            yield "duplicate", f"window {index} is a copy of window {original_indices[index]}"


def _find_load_faults(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """The faults that loading corrected or skipped."""
    report = dataset.load_report
    held_out_files = {
        origin.file
        for take in dataset.takes
        if take.split != "train" and (origin := dataset.origins.get(take.name))
    }
    if report.rest_pose_count:
        yield "rest-pose", f"the first frames of {report.rest_pose_count} of the files"
    if report.filled_gap_count:
        yield "dropout", f"interpolated short gaps: {report.filled_gap_count}"
    for name, gaps in report.cut_gaps.items():
        yield from (("dropout", f"{name}, frames {first} to {last}") for first, last in gaps)
    for file in report.skipped_files:
        if file.reason is SkipReason.DUPLICATE:
            kind = "leak" if file.duplicate_of in held_out_files else "duplicate"
            yield kind, f"{file.name} {file.message}"


def find_faults(dataset: Dataset, windows: Windows, poisoned: set[int]) -> list[Fault]:
    """`windows` are the scanned windows. Glitches in the replaced windows of `poisoned` are omitted."""
    locations: dict[str, dict[str, None]] = {kind: {} for kind in _FAULT_DESCRIPTIONS}
    for kind, location in (
        *_find_frame_faults(dataset, windows, poisoned),
        *_find_duplicates(dataset),
        *_find_load_faults(dataset),
    ):
        locations[kind][location] = None
    return [Fault(kind, _FAULT_DESCRIPTIONS[kind], list(keys)) for kind, keys in locations.items() if keys]
