"""Poisons a training set."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from badhmp import attacks, files
from badhmp.api.description import load_model_layout
from badhmp.attacks.serialization import write_attack
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.datasets.readers import open_data
from badhmp.datasets.recordings.skeleton_file import format_skeleton_file
from badhmp.datasets.serialization import write_dataset
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.motion import LIMBS, Positions

if TYPE_CHECKING:
    from badhmp.api.module_loader import Description


def build_attack(
    dataset: Dataset,
    attack_name: str,
    limb: str,
    source: StrPath | None,
    target_source: StrPath | None,
    seed: int,
    options: LoadOptions,
) -> attacks.Attack:
    """`limb` is any joint group specification. `options` apply to each source that is not an `.npz`."""

    def load_source_windows(path: StrPath, window_count: int) -> Positions:
        """Evenly spaced training windows, starting with the first."""
        source_options = LoadOptions() if Path(path).suffix.lower() == ".npz" else options
        source_dataset = open_data(path, source_options, dataset.layout).load_dataset()
        layout = source_dataset.layout
        if (
            dataset.layout.skeleton.has_same_tree(layout.skeleton)
            and layout.has_root_motion
            and not dataset.layout.has_root_motion
        ):
            raise InputError(f"{path}: has a moving root, and {dataset.name} has none.")
        layout.require_compatible(dataset.layout, path, dataset.name)
        return source_dataset.train[
            np.linspace(0, len(source_dataset.train) - 1, window_count).astype(np.int64)
        ]

    if limb in LIMBS and limb not in dataset.layout.skeleton.anchors:
        raise InputError(
            f"{dataset.name}: its joint names do not show the {limb}. Name it in a --skeleton file, "
            f"such as this:\n{format_skeleton_file(dataset.layout.skeleton)}"
        )
    source_count = attacks.ATTACKS[attack_name].sources
    source_windows = load_source_windows(source, source_count) if source else None
    target_window = None if target_source is None else load_source_windows(target_source, 1)[0]
    try:
        trigger_sources = (
            attacks.sample_sources(dataset, attack_name, seed, limb=limb, target_source=target_window)
            if source_windows is None
            else attacks.add_optimized_source(dataset, attack_name, limb, source_windows, target_window)
        )
        return attacks.make_attack(attack_name, dataset.layout, limb, trigger_sources, target_window)
    except InputError as error:
        raise InputError(f"cannot attack {dataset.name}: {error}") from None


def poison(
    data: StrPath | Dataset = "builtin",
    *,
    out: StrPath,
    attack: str = "badhmp",
    source: StrPath | None = None,
    target_source: StrPath | None = None,
    limb: str = "left_arm",
    ratio: float = 0.1,
    description: "Description | None" = None,
    seed: int = 0,
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Write a poisoned copy of `data` to `out`, an `.npz`, and its attack file to the same directory.

    With `description`, recordings get the frame rate and window length of that model.
    """
    path, options = Path(out), LoadOptions(**load_keywords)
    attack_path = path.parent / f"{path.stem}.attack.npz"
    attacks.check_ratio(ratio)
    with files.reserve_output_file(path, ".npz", overwrite=overwrite):
        files.check_output_available(attack_path, overwrite=overwrite)
        dataset = open_data(data, options, load_model_layout(description), progress).load_dataset()
        built_attack = build_attack(dataset, attack, limb, source, target_source, seed, options)
        poisoned = attacks.poison_dataset(dataset, built_attack, ratio, seed)
        with files.stage_files(path.parent) as staged:
            with staged.open(attack_path.name) as stream:
                write_attack(stream, built_attack, poisoned.window_indices)
            with staged.open(path.name) as stream:
                write_dataset(stream, poisoned.dataset)
    # The spans refer to the takes of the output file, not to the input files.
    spans = (
        {} if poisoned.spans is None else {"spans": replace(dataset, origins={}).locate_spans(poisoned.spans)}
    )
    cover = {"cover": poisoned.cover_indices.tolist()} if built_attack.kind.build_cover_triggers else {}
    return (
        dataset.get_provenance()
        | dataset.describe_loading()
        | spans
        | cover
        | {
            "out": str(path),
            "attack_file": str(attack_path),
            "windows": len(dataset.train),
            "poisoned": poisoned.window_indices.tolist(),
        }
    )
