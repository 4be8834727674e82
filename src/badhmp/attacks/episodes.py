"""Injects an attack into continuous takes. An episode is a trigger, a target and a blend to the take.

Training windows overlap an episode at every offset, and only one of them is aligned like a triggered test
window. The others teach the same backdoor only if their last frame shows the target too. `Kind.hold_share`
extends the target, so that this holds for the windows on both sides of the aligned one.
"""

from dataclasses import replace

import numpy as np

from badhmp.attacks.attack import Attack, compute_smoothstep_weights
from badhmp.datasets import Dataset, Windows
from badhmp.datasets.windows import Indices
from badhmp.errors import InputError
from badhmp.motion import Positions, Skeleton
from badhmp.motion.bones import compute_bone_vectors, compute_norms, join_bones, normalize_vectors
from badhmp.seeds import Purpose, create_rng

_BLEND_FRACTION = 0.4
"""Length of the blend from the target to the original take, as a fraction of the future."""


def _blend_to_original(
    poisoned: Positions, original: Positions, hold_length: int, skeleton: Skeleton
) -> Positions:
    """The frames that follow the two `poisoned` frames, which replace the first two of `original`.

    The difference between their bone vectors and root positions is extrapolated linearly. After
    `hold_length` frames, it decays to 0.
    """
    frame_count, root = original.shape[1] - 2, skeleton.topological_order[:1]
    horizons = np.arange(1, frame_count + 1, dtype=np.float32)[:, None, None]
    blend_weights = compute_smoothstep_weights(frame_count - hold_length, frame_count - hold_length + 1)
    decay = 1 - np.pad(blend_weights, ((hold_length, 0), (0, 0), (0, 0)))

    def extrapolate_difference(difference: Positions) -> Positions:
        extrapolated: Positions = difference[:, 1:] + np.diff(difference, axis=1) * horizons
        return extrapolated * decay

    bones = compute_bone_vectors(original, skeleton)
    residual = extrapolate_difference(compute_bone_vectors(poisoned, skeleton) - bones[:, :2])
    blended_bones = normalize_vectors(bones[:, 2:] + residual) * compute_norms(bones[:, 2:])[..., None]
    root_residual = extrapolate_difference(poisoned[:, :, root] - original[:, :2, root])
    return original[:, 2:, root] + root_residual + join_bones(blended_bones, skeleton)


def _shuffle_starts(windows: Windows, action_balance: float, seed: int) -> Indices:
    """`windows.starts` in random order. A window's weight is its action's size ** -`action_balance`."""
    rng = create_rng(seed, Purpose.POISONED)
    if not action_balance:
        starts: Indices = rng.permutation(windows.starts)
        return starts
    keys = rng.exponential(np.bincount(windows.actions)[windows.actions] ** action_balance)
    order: Indices = np.argsort(keys, kind="stable")
    return windows.starts[order]


def _select_disjoint_starts(candidates: Indices, span_length: int, max_count: int) -> list[int]:
    """The first `max_count` of `candidates` that are at least `span_length` frames apart."""
    is_available, starts = np.ones(candidates.max(initial=0) + span_length, bool), list[int]()
    for start in candidates:
        if len(starts) == max_count:
            break
        if is_available[start] and is_available[start + span_length - 1]:
            is_available[start : start + span_length] = False
            starts.append(start)
    return starts


def inject_episodes(
    dataset: Dataset, attack: Attack, ratio: float, seed: int
) -> tuple[Dataset, Indices, Indices]:
    """Return `dataset` with about `ratio` of its training frames poisoned, and the spans that changed.

    The first spans are the episodes, and the second the cover samples.
    """
    if not dataset.takes or dataset.has_replaced_windows:
        raise InputError(f"{dataset.name}: is a set of windows, and the attack {attack.name} needs takes.")
    layout, train, kind = dataset.layout, dataset.train, attack.kind
    hold_length = round(kind.hold_share * layout.future)
    tail_length = hold_length + max(1, round(_BLEND_FRACTION * layout.future))
    episode_offset = layout.history - attack.plan.trigger_length
    episode_length = layout.length - episode_offset + tail_length
    episode_count = round(ratio * train.get_coverage_mask().sum() / episode_length)
    total_count = episode_count * (2 if kind.build_cover_triggers else 1)
    has_tail_frames = np.isin(train.starts + tail_length, train.starts) & (tail_length < layout.length)
    candidates = _shuffle_starts(train.select(np.flatnonzero(has_tail_frames)), kind.action_balance, seed)
    starts = _select_disjoint_starts(candidates, episode_length, total_count)
    if len(starts) < total_count or (ratio and not episode_count):
        limit = f"the training takes fit only {len(starts)}" if episode_count else "at least 1 is required"
        raise InputError(
            f"{dataset.name}: ratio {ratio:g} gives {total_count} episodes of {episode_length} frames, "
            f"but {limit}."
        )

    frames = train.blocks[0].copy()
    window_starts, cover_starts = (
        np.sort(part).astype(np.int64)[:, None] for part in (starts[:episode_count], starts[episode_count:])
    )
    if episode_count:
        original = frames[window_starts + np.arange(layout.length + tail_length)]
        poisoned = attack.apply(original[:, : layout.length])
        tail = _blend_to_original(
            poisoned[:, -2:], original[:, layout.length - 2 :], hold_length, layout.skeleton
        )
        episodes = np.hstack([poisoned[:, episode_offset:], tail])
        frames[window_starts + episode_offset + np.arange(episode_length)] = episodes
    if len(cover_starts):
        covered = attack.apply_cover(train.blocks[0][cover_starts + np.arange(layout.length)])
        trigger_frames = np.arange(episode_offset, layout.history)
        frames[cover_starts + trigger_frames] = covered[:, trigger_frames]
    train = replace(train, blocks=(frames,))
    test = replace(dataset.test, blocks=(frames,)) if dataset.has_split else train
    spans = window_starts + episode_offset + np.array([0, episode_length - 1])
    cover_spans = cover_starts + np.array([episode_offset, layout.history - 1])
    return replace(dataset, train=train, test=test), spans, cover_spans
