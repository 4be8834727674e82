"""Windows that cover every split of a dataset, and the motion that no window can cover."""

import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from badhmp.datasets.dataset import Dataset
from badhmp.datasets.windows import Windows, mask_to_spans


def build_covering_windows(dataset: Dataset) -> Windows:
    """The training windows, then each distinct window that has a frame outside all of them."""
    train, boundaries = dataset.train, dataset.take_starts
    take_windows = [
        np.arange(start, stop - train.length + 1) for start, stop in itertools.pairwise(boundaries)
    ]
    starts = np.unique(np.concatenate([dataset.test.starts, *take_windows]))
    candidates = replace(train, starts=starts, actions=np.zeros_like(starts))
    additional = candidates.select(candidates.find_overlapping(mask_to_spans(~train.get_coverage_mask())))
    return replace(
        train,
        starts=np.concatenate([train.starts, additional.starts]),
        actions=np.concatenate([train.actions, additional.actions]),
    )


@dataclass(frozen=True)
class UncoveredMotion:
    short_segment_seconds: float
    """Complete frames in segments shorter than a window."""
    incomplete_seconds: float
    """Frames that lack some joints, in gaps that are long enough to contain an attack's target."""
    files: list[str]
    """Files that may contain motion and were not read."""

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        layout, report = dataset.layout, dataset.load_report
        short_take_frame_count = sum(take.frames for take in dataset.takes if take.frames < layout.length)
        min_gap_seconds = layout.future / layout.true_fps
        return cls(
            round((short_take_frame_count + dataset.short_frame_count) / layout.true_fps, 3),
            round(sum(seconds for seconds in report.incomplete_seconds if seconds >= min_gap_seconds), 3),
            [file.name for file in report.unread_files],
        )
