"""A dataset: takes, and the training and test windows cut from them."""

import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from badhmp.datasets.load_report import LoadReport
from badhmp.datasets.windows import Indices, Windows
from badhmp.errors import InputError
from badhmp.motion import Layout, Positions

TEST_WINDOWS_PER_ACTION = 256
_TEST_SEED = 1234567890


@dataclass(frozen=True)
class Take:
    name: str
    action: str
    split: str
    """`train`, `test`, or `spare` for a take that is in neither."""
    frames: int
    validation: bool = False
    """Whether `Dataset.with_validation_split` holds it out and scores on it."""


@dataclass(frozen=True)
class TakeOrigin:
    """Location of a take in a user's file."""

    file: str
    first_frame: int = 0
    stride: float = 1.0
    """Number of frames in the file for each frame of the take."""


@dataclass(frozen=True, eq=False)
class ShortSegment:
    """Complete frames that are too few for a window. They are stored with a dataset, and are in no split."""

    name: str
    positions: Positions


StartSampler = Callable[[np.random.RandomState, Take, int], int]
"""Samples the first frame of one test window, given the take and the window length."""


def sample_uniform_start(rng: np.random.RandomState, take: Take, length: int) -> int:
    if take.frames <= length:
        raise InputError(
            f"{take.name}: has {take.frames} frames; expected more than {length} in a test take."
        )
    return int(rng.randint(0, take.frames - length))


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    layout: Layout
    actions: tuple[str, ...]
    train: Windows
    test: Windows
    """The same object as `train` for a window set or a single take, which has no split."""
    takes: tuple[Take, ...] = ()
    """In the order of their frames, which come first in the windows' blocks."""
    synthetic: bool = False
    scored_on: str = "test"
    load_report: LoadReport = field(default_factory=LoadReport)
    origins: Mapping[str, TakeOrigin] = field(default_factory=dict)
    short_segments: tuple[ShortSegment, ...] = ()

    @classmethod
    def from_takes(
        cls,
        name: str,
        layout: Layout,
        takes: Sequence[Take],
        frames: Positions,
        sample_start: StartSampler = sample_uniform_start,
        *,
        allow_empty_train: bool = False,
    ) -> Self:
        """Every window of the training takes, and 256 samples per action, round-robin over its test takes."""
        actions = tuple(dict.fromkeys(take.action for take in takes))
        offsets = np.cumsum([0, *(take.frames for take in takes)])
        take_offsets = list(zip(takes, offsets.tolist(), strict=False))
        train_starts = [
            (take.action, np.arange(offset, offset + take.frames - layout.length + 1))
            for take, offset in take_offsets
            if take.split == "train"
        ]
        test_starts = []
        for action in actions:
            rng = np.random.RandomState(_TEST_SEED)
            test_takes = [
                (take, offset)
                for take, offset in take_offsets
                if (take.split, take.action) == ("test", action)
            ]
            round_robin = itertools.islice(itertools.cycle(test_takes), TEST_WINDOWS_PER_ACTION)
            starts = [offset + sample_start(rng, take, layout.length) for take, offset in round_robin]
            test_starts.append((action, np.array(starts, np.int64)))

        def build_windows(
            split: str, groups: list[tuple[str, Indices]], allow_empty: bool = False
        ) -> Windows:
            starts = np.concatenate([np.empty(0, np.int64), *(group for _, group in groups)])
            if not len(starts) and not allow_empty:
                raise InputError(f"there is no {split} take of at least {layout.length} frames.")
            labels = np.array([actions.index(action) for action, _ in groups], np.int64)
            return Windows(
                (frames,), starts, labels.repeat([len(group) for _, group in groups]), layout.length
            )

        train = build_windows("training", train_starts, allow_empty_train)
        test = build_windows("test", test_starts) if any(take.split == "test" for take in takes) else train
        return cls(name, layout, actions, train, test, tuple(takes))

    @classmethod
    def from_windows(cls, name: str, layout: Layout, windows: Positions) -> Self:
        dense_windows = Windows.from_array(windows)
        return cls(name, layout, ("all",), dense_windows, dense_windows)

    def require_split(self) -> None:
        if not self.has_split:
            raise InputError(
                f"{self.name}: has no test split, so the models would be scored on their training data. "
                "Use poison and train on it, and evaluate on a held-out file."
            )

    @property
    def has_split(self) -> bool:
        return self.test is not self.train

    @property
    def has_replaced_windows(self) -> bool:
        """Whether some training windows are not cut from the takes."""
        return self.train.frame_count > sum(take.frames for take in self.takes)

    @property
    def short_frame_count(self) -> int:
        return sum(len(segment.positions) for segment in self.short_segments)

    @property
    def frame_count(self) -> int:
        """Frames in the takes and the short segments. It is 0 for a window set."""
        return sum(take.frames for take in self.takes) + self.short_frame_count

    @property
    def take_starts(self) -> Indices:
        """Each take's first frame, and then the end of the last."""
        return np.cumsum([0, *(take.frames for take in self.takes)])

    def locate_spans(self, spans: Indices) -> list[tuple[str, int, int]]:
        """For each take that a span overlaps: its name, and the first and last frame of the overlap.

        For a take in `origins`, the name and the frame indices are those of the user's file.
        """
        starts, locations = self.take_starts, []
        for span in spans:
            for index in range(np.searchsorted(starts, span[0], "right") - 1, len(self.takes)):
                if starts[index] > span[1]:
                    break
                take = self.takes[index]
                origin = self.origins.get(take.name, TakeOrigin(take.name))
                first, last = np.clip(span - starts[index], 0, take.frames - 1) * origin.stride
                locations.append(
                    (origin.file, origin.first_frame + round(first), origin.first_frame + round(last))
                )
        return locations

    def with_validation_split(self) -> Self:
        """Move the validation takes to the test split. The original test takes are in neither split."""
        if not any(take.validation for take in self.takes) or self.has_replaced_windows:
            raise InputError(f"{self.name} has no validation takes to hold out.")
        takes = [
            replace(take, split="test" if take.validation else "train" if take.split == "train" else "spare")
            for take in self.takes
        ]
        validation_dataset = self.from_takes(self.name, self.layout, takes, self.train.blocks[0])
        return replace(
            self,
            train=validation_dataset.train,
            test=validation_dataset.test,
            actions=validation_dataset.actions,
            takes=validation_dataset.takes,
            scored_on="validation",
        )

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the frames and the windows, independent of the input file format."""
        digest = hashlib.sha256(repr(self.layout.to_dict()).encode())
        for array in (*self.train.blocks, self.train.starts, self.train.actions, self.test.starts):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def get_provenance(self) -> dict[str, Any]:
        """The fields with which a record identifies its dataset."""
        return {
            "dataset": self.name,
            "synthetic": self.synthetic,
            "scored_on": self.scored_on,
            "data_hash": self.digest,
        }

    def describe_loading(self) -> dict[str, Any]:
        """How the input was read, and how much of its motion is in no window."""
        result = self.load_report.to_dict()
        if self.short_segments:
            result["windowless_seconds"] = round(self.short_frame_count / self.layout.true_fps, 3)
        return result


class UntrainableError(InputError):
    """The data must not be trained on. Its `dataset` can still be scanned."""

    def __init__(self, message: str, dataset: Dataset) -> None:
        super().__init__(message)
        self.dataset = dataset
