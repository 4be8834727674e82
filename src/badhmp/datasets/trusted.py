"""Trusted motion for experiments: segments of takes that are in neither the training nor the test split."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

from badhmp.datasets.dataset import Dataset
from badhmp.datasets.windows import Indices, Windows
from badhmp.errors import InputError

DEFAULT_TRUSTED_SECONDS = 300.0
_HELD_OUT_FRACTION = 0.1
"""Of the training takes, if there is no validation take."""
_SEGMENT_WINDOW_LENGTHS = 2
"""Fewer takes are used if an equal share of each would be shorter than this many windows."""


def _find_validation_takes(dataset: Dataset, split: str) -> list[int]:
    return [
        index
        for index, take in enumerate(dataset.takes)
        if take.validation and take.split == split and take.frames >= dataset.layout.length
    ]


def _choose_training_takes(dataset: Dataset) -> list[int]:
    """The last takes of each action that has several or, if none has, of the training split."""
    indices_by_action = defaultdict(list)
    for index, take in enumerate(dataset.takes):
        if take.split == "train" and take.frames >= dataset.layout.length:
            indices_by_action[take.action].append(index)
    groups = [indices for indices in indices_by_action.values() if len(indices) > 1]
    groups = groups or [[indices[0] for indices in indices_by_action.values()]]
    return [index for group in groups for index in group[-max(1, round(_HELD_OUT_FRACTION * len(group))) :]]


def hold_out_trusted(dataset: Dataset) -> Dataset:
    """The dataset to train on, whose `spare` validation takes are the source of trusted motion.

    Validation takes leave the training split. If there are none outside the test split, some training takes
    become validation takes. The test split is unchanged, and so is a dataset that needs no change.
    """
    dataset.require_split()
    held_out = _find_validation_takes(dataset, "train")
    if not held_out and _find_validation_takes(dataset, "spare"):
        return dataset
    if dataset.has_replaced_windows:
        raise InputError(
            f"{dataset.name}: has training windows that are not cut from its takes, so trusted motion could "
            "share frames with them. Pass the takes as they were before poisoning or cutting into windows."
        )
    held_out = held_out or _choose_training_takes(dataset)
    take_indices = np.searchsorted(dataset.take_starts, dataset.train.starts, "right") - 1
    train = dataset.train.select(np.flatnonzero(~np.isin(take_indices, held_out)))
    if not len(train):
        raise InputError(
            f"{dataset.name}: has no training take left after holding out {len(held_out)} as trusted motion. "
            "Add a take to the directory train or val."
        )
    takes = tuple(
        replace(take, split="spare", validation=True) if index in held_out else take
        for index, take in enumerate(dataset.takes)
    )
    return replace(dataset, train=train, takes=takes)


def _interleave_actions(dataset: Dataset, take_indices: list[int]) -> list[int]:
    """The first take of each action, then the second of each, and so on."""
    counts: Counter[str] = Counter()
    ranks = {}
    for index in take_indices:
        counts[dataset.takes[index].action] += 1
        ranks[index] = counts[dataset.takes[index].action]
    return sorted(take_indices, key=ranks.__getitem__)


def _allocate_frames(capacities: Indices, frame_count: int) -> Indices:
    """Equal shares of `frame_count`. What exceeds a capacity is divided among the others."""
    shares = np.zeros_like(capacities)
    for rank, index in enumerate(np.argsort(capacities, kind="stable")):
        shares[index] = min(capacities[index], (frame_count - shares.sum()) // (len(shares) - rank))
    return shares


def select_trusted_windows(dataset: Dataset, seconds: float = DEFAULT_TRUSTED_SECONDS) -> Windows:
    """Every window of one segment from the middle of each held-out take of a `hold_out_trusted` result.

    The segments last `seconds` of real time in total, or less if the takes do. The result holds a copy of
    their frames, and no other frame of `dataset`.
    """
    length, fps = dataset.layout.length, dataset.layout.true_fps
    if not (math.isfinite(seconds) and round(seconds * fps) >= length):
        raise InputError(
            f"trusted seconds must be finite and at least one window, {length / fps:.3g} s, got {seconds}."
        )
    if not (candidates := _interleave_actions(dataset, _find_validation_takes(dataset, "spare"))):
        raise InputError(
            f"{dataset.name}: has no held-out take; expected the result of hold_out_trusted(dataset)."
        )
    frame_count, take_lengths = round(seconds * fps), np.diff(dataset.take_starts)
    required_count = int(np.searchsorted(take_lengths[candidates].cumsum(), frame_count)) + 1
    preferred_count = frame_count // (_SEGMENT_WINDOW_LENGTHS * length)
    indices = sorted(candidates[: min(max(required_count, preferred_count), frame_count // length)])
    shares = _allocate_frames(take_lengths[indices], min(frame_count, int(take_lengths.sum())))
    first_frames = dataset.take_starts[indices] + (take_lengths[indices] - shares) // 2
    frames = dataset.train.blocks[0]
    segments = [frames[first : first + share] for first, share in zip(first_frames, shares, strict=True)]
    starts = [
        np.arange(end - share, end - length + 1) for end, share in zip(shares.cumsum(), shares, strict=True)
    ]
    actions = np.array([dataset.actions.index(dataset.takes[index].action) for index in indices], np.int64)
    return Windows(
        (np.concatenate(segments),), np.concatenate(starts), actions.repeat(shares - length + 1), length
    )
