"""Reads the recordings in a file, a directory or an archive."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from badhmp.datasets.inventory import FileInventory, get_relative_name, is_hidden, is_numeric_text
from badhmp.datasets.load_report import SkippedFile, SkipReason
from badhmp.datasets.options import LoadOptions
from badhmp.datasets.recordings.metadata import ResolvedRecording, infer_metadata, resolve_metadata
from badhmp.errors import InputError, prefix_errors
from badhmp.formats import acclaim
from badhmp.formats.file_collection import FileCollection, read_file
from badhmp.formats.read import MOTION_SUFFIXES, get_suffix, read_offsets, read_recording
from badhmp.formats.recording import NotMotionError
from badhmp.motion import Skeleton

_TAKE_SUFFIXES = (*MOTION_SUFFIXES, ".txt")


@dataclass(frozen=True)
class RecordingCollection:
    path: Path
    recordings: list[ResolvedRecording]
    skipped_files: Sequence[SkippedFile] = ()

    @classmethod
    def from_recording(cls, resolved: ResolvedRecording) -> Self:
        return cls(Path(resolved.name), [resolved])

    @property
    def name(self) -> str:
        return self.path.absolute().name

    def get_relative_name(self, resolved: ResolvedRecording) -> str:
        """The recording's path within the directory or archive."""
        return self.path.name if self.is_single_file else get_relative_name(resolved.name, self.path)

    @property
    def is_single_file(self) -> bool:
        return is_recording(self.path)


def is_recording(path: Path) -> bool:
    return path.is_file() and get_suffix(path.name) in (*_TAKE_SUFFIXES, ".asf")


def _select_asf(amc_name: str, candidates: list[str]) -> str:
    """The only one in its directory, or else that of its subject: `11.asf` for `11_01.amc`."""
    path = PurePosixPath(amc_name)
    siblings = [name for name in candidates if PurePosixPath(name).parent == path.parent] or candidates
    stems = (path.stem.lower(), path.stem.lower().rpartition("_")[0])
    matches = [name for stem in stems for name in siblings if PurePosixPath(name).stem.lower() == stem]
    if not matches and len(siblings) != 1:
        raise InputError(
            "needs its skeleton. Put one .asf file in its directory, or pass --skeleton FILE.asf."
        )
    return (matches or siblings)[0]


def read_recordings(
    path: Path, options: LoadOptions, model_skeleton: Skeleton | None = None
) -> RecordingCollection:
    """Raises `InputError`, naming the option to pass, if a file's units, up axis or fps is unresolved."""
    offsets_path = Path(options.offsets) if options.offsets else None
    offsets = read_offsets(offsets_path) if offsets_path else None
    if get_suffix(path.name) == ".asf":
        amc_paths = [sibling for sibling in path.parent.iterdir() if get_suffix(sibling.name) == ".amc"]
        if len(amc_paths) != 1:
            raise InputError(f"{path}: is a skeleton without motion. Pass an .amc file, or their directory.")
        path = amc_paths[0]

    @functools.cache
    def read_asf_files() -> dict[str, bytes]:
        if get_suffix(asf_name := os.fspath(options.skeleton or "")) == ".asf":
            return {asf_name: read_file(Path(asf_name))}
        if is_recording(path):
            return {
                str(sibling): read_file(sibling)
                for sibling in path.parent.iterdir()
                if get_suffix(sibling.name) == ".asf"
            }
        return dict(FileCollection(path, lambda name: get_suffix(name) == ".asf"))

    @functools.cache
    def parse_asf(name: str) -> acclaim.Asf:
        with prefix_errors(name):
            return acclaim.read_asf(read_asf_files()[name])

    def find_asf(amc_name: str) -> acclaim.Asf:
        return parse_asf(_select_asf(amc_name, list(read_asf_files())))

    def is_take(name: str) -> bool:
        return get_suffix(name) in _TAKE_SUFFIXES and not is_hidden(get_relative_name(name, path))

    inventory = FileInventory(path, is_take, [offsets_path] if offsets_path else [])
    is_single_file = is_recording(path)
    recordings = []
    for name, content in (
        [(str(path), read_file(path))] if is_single_file else FileCollection(path, inventory.select_file)
    ):
        if not is_single_file and not is_take(name):
            inventory.skip_file(name, content, "is not in a format that is read here")
            continue
        try:
            recording = read_recording(name, content, find_asf, offsets, options.fps)
        except InputError as error:
            # A README may quote a table's header, and then fails like a damaged table.
            is_plain_text = get_suffix(name) == ".txt" and not is_numeric_text(content)
            if is_single_file or not (isinstance(error, NotMotionError) or is_plain_text):
                raise
            inventory.skip_file(name, content, str(error).removeprefix(f"{name}: "))
        else:
            recordings.append(infer_metadata(name, recording, options, model_skeleton))
    skipped_files = inventory.list_skipped_files()
    if not recordings:
        examples = sorted(skipped_files, key=lambda file: file.reason is SkipReason.NOT_MOTION)[:1]
        example = "".join(f" {file.name}: {file.message}" for file in examples)
        raise InputError(
            f"{path}: holds no motion. Expected Human3.6M (S5/walking_1.txt), CMU "
            f"(train/walking/walking_1.txt), or files that end in {', '.join(_TAKE_SUFFIXES)}.{example}"
        )
    recordings.sort(key=lambda resolved: resolved.name)
    resolve_metadata(recordings)
    return RecordingCollection(path, recordings, skipped_files)
