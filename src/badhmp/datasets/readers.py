"""One interface to every kind of input: stored datasets, benchmarks, window sets and recordings."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from badhmp.datasets import builtin, download, serialization
from badhmp.datasets.benchmark_cache import load_benchmark
from badhmp.datasets.dataset import Dataset, UntrainableError
from badhmp.datasets.description import describe_dataset, describe_recordings
from badhmp.datasets.load_report import LoadReport, SkippedFile
from badhmp.datasets.options import LoadOptions
from badhmp.datasets.recordings.layout import resolve_window_timing
from badhmp.datasets.recordings.metadata import ResolvedRecording
from badhmp.datasets.recordings.reader import RecordingCollection, is_recording, read_recordings
from badhmp.datasets.recordings.takes import build_dataset
from badhmp.datasets.recordings.window_set import read_window_set
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.formats import npz
from badhmp.formats.arrays import KEYS
from badhmp.motion import Layout, Positions

_FIXED_LAYOUT_REASON = "its skeleton, units, frame rate and windows are fixed"


@dataclass(frozen=True, eq=False)
class RecordedTake:
    """A take in mm with Y up. Unlike `Motion`, it may contain NaN gaps and points that form no tree."""

    name: str
    positions: Positions
    joint_names: tuple[str, ...]
    parents: tuple[int, ...]
    fps: float


class DataReader(ABC):
    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def is_window_set(self) -> bool:
        """Whether the data consists of windows, without takes."""

    @abstractmethod
    def load_dataset(self) -> Dataset: ...

    @abstractmethod
    def get_single_recording(self) -> ResolvedRecording | None:
        """None unless the input is one recording file."""

    @abstractmethod
    def iterate_takes(self) -> Iterator[RecordedTake]:
        """Includes those that are shorter than a window. Recordings keep their frame rate and gaps."""

    @abstractmethod
    def list_unread_files(self) -> list[SkippedFile]:
        """The skipped files that may contain motion."""

    @abstractmethod
    def describe_data(self) -> dict[str, Any]:
        """The result of `data_info`."""


@dataclass(frozen=True)
class DatasetReader(DataReader):
    """Data whose windows are already defined."""

    dataset: Dataset

    @property
    def name(self) -> str:
        return self.dataset.name

    @property
    def is_window_set(self) -> bool:
        return not self.dataset.takes

    def load_dataset(self) -> Dataset:
        return self.dataset

    def get_single_recording(self) -> None:
        return None

    def iterate_takes(self) -> Iterator[RecordedTake]:
        dataset, skeleton = self.dataset, self.dataset.layout.skeleton
        named_positions = [
            (take.name, dataset.train.blocks[0][start : start + take.frames])
            for take, start in zip(dataset.takes, dataset.take_starts, strict=False)
        ]
        named_positions += [(segment.name, segment.positions) for segment in dataset.short_segments]
        for name, positions in named_positions:
            yield RecordedTake(name, positions, skeleton.joint_names, skeleton.parents, dataset.layout.fps)

    def list_unread_files(self) -> list[SkippedFile]:
        return self.dataset.load_report.unread_files

    def describe_data(self) -> dict[str, Any]:
        return describe_dataset(self.dataset)


@dataclass(frozen=True)
class RecordingReader(DataReader):
    """Recordings, which are resampled and windowed only by `load_dataset`."""

    collection: RecordingCollection
    options: LoadOptions
    like: Layout | None = None

    @property
    def name(self) -> str:
        return self.collection.name

    @property
    def is_window_set(self) -> bool:
        return False

    def load_dataset(self) -> Dataset:
        timing = resolve_window_timing(self.collection.recordings[0], self.options, self.like)
        return build_dataset(self.collection, timing)

    def get_single_recording(self) -> ResolvedRecording | None:
        return self.collection.recordings[0] if self.collection.is_single_file else None

    def iterate_takes(self) -> Iterator[RecordedTake]:
        for resolved in self.collection.recordings:
            positions, joint_names, parents = (
                (resolved.get_positions(), resolved.skeleton.joint_names, resolved.skeleton.parents)
                if resolved.mapping
                else resolved.get_recorded_points()
            )
            name = self.collection.get_relative_name(resolved)
            yield RecordedTake(name, positions, joint_names, parents, resolved.fps)

    def list_unread_files(self) -> list[SkippedFile]:
        return LoadReport(skipped_files=self.collection.skipped_files).unread_files

    def describe_data(self) -> dict[str, Any]:
        try:
            dataset = self.load_dataset() if self.collection.recordings[0].mapping else None
        except UntrainableError as error:
            return describe_recordings(self.collection, None, no_windows_reason=str(error))
        return describe_recordings(self.collection, dataset)


def open_data(
    data: StrPath | Dataset, options: LoadOptions, like: Layout | None = None, progress: bool = False
) -> DataReader:
    """`like` is the layout of the model that will read the data."""
    if isinstance(data, Dataset) or data == "builtin":
        dataset = data if isinstance(data, Dataset) else builtin.generate_dataset()
        options.require_unset(dataset.name, _FIXED_LAYOUT_REASON)
        return DatasetReader(dataset)
    path = download.fetch_cmu(show_progress=progress) if data == "cmu" else Path(data).expanduser()
    if not data or not path.exists():
        hint = " Human3.6M is licensed, so it is not downloaded: pass your own copy." * (data == "h36m")
        raise InputError(f"{data}: no such file or directory.{hint}")

    if is_recording(path):
        shapes = npz.read_shapes(path)
        is_stored_dataset = "badhmp" in shapes and "train_actions" in shapes
        if not is_stored_dataset and len(shapes.get("positions", ())) == 4:
            with npz.open_npz(path, keys=KEYS) as arrays:
                return DatasetReader(read_window_set(path, arrays, options))
        fixed_dataset = serialization.read_dataset(path) if is_stored_dataset else None
    else:
        fixed_dataset = load_benchmark(path)
    if fixed_dataset:
        options.require_unset(data, _FIXED_LAYOUT_REASON)
        return DatasetReader(fixed_dataset)
    return RecordingReader(read_recordings(path, options, like.skeleton if like else None), options, like)


def is_fixed_dataset(data: StrPath | Dataset) -> bool:
    """Whether `open_data` rejects every load option for `data`."""
    if isinstance(data, Dataset) or data in ("builtin", "cmu"):
        return True
    path = Path(data).expanduser()
    if is_recording(path):
        return "train_actions" in npz.read_shapes(path)
    return path.exists() and bool(load_benchmark(path))
