"""Derives actions and splits from file paths. A take or a subject is never divided between splits."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from badhmp.datasets.load_report import SplitMethod
from badhmp.errors import InputError

_SPLIT_DIRECTORY = re.compile(
    r"(?:(?P<train>train|training)|(?P<validation>val|valid|validation|dev)"
    r"|(?P<test>test|testing|eval|evaluation|h[oe]ld[-_ ]?out))(?:[-_ ]?(?:set|data|split))?",
    re.IGNORECASE,
)
_SUBJECT = re.compile(r"(?:s|sub|subj|subject|p|participant|actor|person|user)?[-_ ]?\d+", re.IGNORECASE)
_SUBJECT_IN_FILE_NAME = re.compile(r"(\d+)_\d+\.\w+$|((?:s|subject|actor)\d+)[-_]", re.IGNORECASE)
_TEST_FRACTION, _VALIDATION_FRACTION = 0.2, 0.1
_MIN_SUBJECT_COUNT = 3


@dataclass(frozen=True)
class _Label:
    action: str
    subject: str | None
    split: str | None


def get_directory_split(path: str) -> str | None:
    """`train`, `validation` or `test`, from the innermost directory of `path` that names a split."""
    matches = map(_SPLIT_DIRECTORY.fullmatch, reversed(path.split("/")[:-1]))
    return next((match.lastgroup for match in matches if match), None)


def _parse_label(path: str) -> _Label:
    *directories, name = path.split("/")
    subjects = [directory.lower() for directory in directories if _SUBJECT.fullmatch(directory)]
    if match := _SUBJECT_IN_FILE_NAME.match(name):
        subjects.append((match[1] or match[2]).lower())
    actions = [
        directory
        for directory in directories
        if not _SPLIT_DIRECTORY.fullmatch(directory) and not _SUBJECT.fullmatch(directory)
    ]
    return _Label(actions[-1] if actions else "all", next(iter(subjects), None), get_directory_split(path))


def _assign_splits(keys: set[str]) -> dict[str, str]:
    """Orders the keys by their hash, so that the result is the same on every platform."""
    shuffled = sorted(keys, key=lambda key: hashlib.sha256(key.encode(errors="replace")).digest())
    test_count = max(1, round(_TEST_FRACTION * len(shuffled))) * (len(shuffled) > 1)
    validation_count = max(1, round(_VALIDATION_FRACTION * len(shuffled))) * (len(shuffled) - test_count > 1)
    return dict(
        zip(
            shuffled,
            ["test"] * test_count + ["validation"] * validation_count + ["train"] * len(shuffled),
            strict=False,
        )
    )


def split_takes(paths: Sequence[str], source_name: str = "") -> tuple[list[tuple[str, str]], SplitMethod]:
    """Each take's action and its `train`, `validation` or `test`, and how those were chosen.

    A take in a validation or test directory is never assigned to `train`. `source_name` is the name of the
    directory or archive that contains `paths`.
    """
    top_directory = paths[0].partition("/")[0]
    if all(path.startswith(f"{top_directory}/") for path in paths):
        # An archive's top directory names no action, and must not change the assignment.
        inner_paths = [path.partition("/")[2] for path in paths]
        if (
            get_directory_split(f"{top_directory}/") in (None, "train")
            or top_directory == source_name.partition(".")[0]
            or any(map(get_directory_split, inner_paths))
        ):
            return split_takes(inner_paths, source_name if top_directory == "." else "")
    labels = [_parse_label(path) for path in paths]
    actions, splits = [label.action for label in labels], {label.split for label in labels}
    if {"train", None} <= splits:
        unassigned = next(path for path, label in zip(paths, labels, strict=True) if not label.split)
        raise InputError(f"{unassigned} lies outside the directories train, val and test. Move it into one.")
    if splits & {"validation", "test"}:
        return [(label.action, label.split or "train") for label in labels], SplitMethod.DIRECTORY

    subjects = [label.subject or "" for label in labels]
    if all(subjects) and len(set(subjects)) >= _MIN_SUBJECT_COUNT:
        assignments = _assign_splits(set(subjects))
        return list(zip(actions, map(assignments.__getitem__, subjects), strict=True)), SplitMethod.SUBJECT
    groups, is_stratified = defaultdict(set), len(set(actions)) < len(paths)
    for path, action in zip(paths, actions, strict=True):
        groups[action if is_stratified else ""].add(path)
    assignments = {path: split for group in groups.values() for path, split in _assign_splits(group).items()}
    return list(zip(actions, map(assignments.__getitem__, paths), strict=True)), SplitMethod.TAKE
