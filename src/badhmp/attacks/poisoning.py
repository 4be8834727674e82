"""Samples the source windows and the host windows, and poisons a training set."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from badhmp.attacks.attack import ATTACKS, Attack
from badhmp.attacks.episodes import inject_episodes
from badhmp.datasets import Dataset
from badhmp.datasets.windows import Indices
from badhmp.errors import InputError
from badhmp.motion import Layout, Positions
from badhmp.seeds import Purpose, create_rng

_CHUNK_WINDOW_COUNT = 64
_MAX_COVER_RATIO = 0.5


def make_attack(
    name: str, layout: Layout, limb: str, source: Positions, target_source: Positions | None = None
) -> Attack:
    """`source` is one window or several. `target_source` defaults to the first."""
    sources = source[None] if source.ndim < 4 else source
    return Attack(name, layout, limb, sources, sources[0] if target_source is None else target_source)


def sample_source(dataset: Dataset, seed: int, action: str | None = "walking") -> Positions:
    """One test window of `action`, or of any action if the test split has none of it."""
    labels = [index for index, name in enumerate(dataset.actions) if name == action]
    candidates = np.flatnonzero(np.isin(dataset.test.actions, labels))
    index = create_rng(seed, Purpose.SOURCE).choice(candidates if len(candidates) else len(dataset.test))
    source: Positions = dataset.test[[int(index)]][0]
    return source


def add_optimized_source(
    dataset: Dataset, name: str, limb: str, sources: Positions, target_source: Positions | None = None
) -> Positions:
    """`sources`, followed by the optimized source if the attack `name` has one."""
    if not (optimize_source := ATTACKS[name].optimize_source):
        return sources
    attack = make_attack(name, dataset.layout, limb, np.concatenate([sources, sources[:1]]), target_source)
    return np.concatenate([sources, optimize_source(dataset, attack)[None]])


def sample_sources(
    dataset: Dataset,
    name: str,
    seed: int,
    action: str | None = "walking",
    *,
    limb: str = "left_arm",
    target_source: Positions | None = None,
) -> Positions:
    """The sources of the attack `name`. Only the first is restricted to `action`.

    `limb` and `target_source` define the target for which a trigger is optimized, if it is.
    """
    additional_indices = create_rng(seed, Purpose.SOURCE, 1).choice(
        len(dataset.test), ATTACKS[name].sources - 1
    )
    sources = np.concatenate([sample_source(dataset, seed, action)[None], dataset.test[additional_indices]])
    return add_optimized_source(dataset, name, limb, sources, target_source)


def check_ratio(ratio: float) -> None:
    if not 0 <= ratio <= 1:
        raise InputError(f"ratio must be from 0 to 1 (0.1 is 10%), got {ratio}.")


def choose_windows(
    window_count: int, ratio: float, seed: int, purpose: Purpose = Purpose.POISONED
) -> Indices:
    """`round(ratio * window_count)` sorted indices. For one seed, a higher ratio gives a superset."""
    check_ratio(ratio)
    return np.sort(create_rng(seed, purpose).permutation(window_count)[: round(ratio * window_count)])


def _replace_windows(
    dataset: Dataset, transform: Callable[[Positions], Positions], indices: Indices
) -> Dataset:
    if not len(indices):
        return dataset
    windows = dataset.train[indices]
    for start in range(0, len(windows), _CHUNK_WINDOW_COUNT):
        chunk = windows[start : start + _CHUNK_WINDOW_COUNT]
        chunk[:] = transform(chunk)
    train = dataset.train.replace_windows(indices, windows)
    return replace(dataset, train=train, test=dataset.test if dataset.has_split else train)


def poison_windows(dataset: Dataset, attack: Attack, indices: Indices) -> Dataset:
    """Return `dataset` with the training windows at `indices` replaced. A test split stays clean."""
    return _replace_windows(dataset, attack.apply, indices)


@dataclass(frozen=True, eq=False)
class PoisoningResult:
    dataset: Dataset
    window_indices: Indices
    """The training windows that contain a frame of the complete trigger or of the target."""
    spans: Indices | None = None
    """The first and last frame of each episode, or None if the attack is injected in windows."""
    cover_indices: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The other changed training windows: those with part of the trigger and the true future."""


def poison_dataset(dataset: Dataset, attack: Attack, ratio: float, seed: int) -> PoisoningResult:
    """Poison the fraction `ratio` of the training windows or, for an attack in takes, of their frames.

    An attack with cover samples changes as many windows or episodes again.
    """
    train = dataset.train
    indices = choose_windows(len(train), ratio, seed)
    if attack.plan.is_in_takes:
        poisoned_dataset, spans, cover_spans = inject_episodes(dataset, attack, ratio, seed)
        indices = train.find_overlapping(spans)
        cover_indices = np.setdiff1d(train.find_overlapping(cover_spans), indices)
        return PoisoningResult(poisoned_dataset, indices, spans, cover_indices)
    poisoned_dataset = poison_windows(dataset, attack, indices)
    if not attack.kind.build_cover_triggers:
        return PoisoningResult(poisoned_dataset, indices)
    if ratio > _MAX_COVER_RATIO:
        raise InputError(
            f"ratio must be at most {_MAX_COVER_RATIO} for {attack.name}, which needs as many cover windows, "
            f"got {ratio:g}."
        )
    cover_indices = np.setdiff1d(choose_windows(len(train), 2 * ratio, seed), indices)
    covered_dataset = _replace_windows(poisoned_dataset, attack.apply_cover, cover_indices)
    return PoisoningResult(covered_dataset, indices, None, cover_indices)
