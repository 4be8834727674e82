"""Removes windows from a dataset, and the frames that only those windows contain."""

from dataclasses import replace

import numpy as np

from badhmp.datasets.dataset import Dataset
from badhmp.datasets.windows import Indices, Windows, spans_to_mask
from badhmp.motion.gaps import find_runs


def _exclude_windows(windows: Windows, indices: Indices) -> Windows:
    return windows.select(np.setdiff1d(np.arange(len(windows)), indices))


def remove_windows(dataset: Dataset, indices: Indices, spans: Indices) -> Dataset | None:
    """Remove the training windows at `indices`, and the frames of `spans` that no other one contains.

    Remainders shorter than a window are removed too. Returns None if no training window remains.
    """
    train = _exclude_windows(dataset.train, indices)
    # `spans` can lie in replaced training windows, whose blocks the test split lacks.
    test = replace(dataset.test, blocks=train.blocks)
    test = _exclude_windows(test, test.find_overlapping(spans)) if dataset.has_split else train
    if not len(train):
        return None
    if not dataset.takes:
        return replace(dataset, train=train, test=train)

    keep_mask = train.get_coverage_mask() | test.get_coverage_mask()
    benign_mask = ~spans_to_mask(spans, train.frame_count)
    take_starts, takes = dataset.take_starts, []
    for take, start, stop in zip(dataset.takes, take_starts, take_starts[1:], strict=False):
        for first, end in find_runs(keep_mask[start:stop] | benign_mask[start:stop]):
            keep_mask[start + first : start + end] |= end - first >= min(train.length, take.frames)
        segments = find_runs(keep_mask[start:stop])
        for number, (first, end) in enumerate(segments, 1):
            name = f"{take.name} cut {number}" if len(segments) > 1 else take.name
            takes.append(replace(take, name=name, frames=end - first))
    block_masks = np.split(keep_mask, np.cumsum([len(block) for block in train.blocks])[:-1])
    frames = np.concatenate([block[mask] for block, mask in zip(train.blocks, block_masks, strict=True)])
    new_indices = keep_mask.cumsum() - 1
    train, test = (
        replace(split, blocks=(frames,), starts=new_indices[split.starts]) for split in (train, test)
    )
    return replace(
        dataset, train=train, test=test if dataset.has_split and len(test) else train, takes=tuple(takes)
    )
