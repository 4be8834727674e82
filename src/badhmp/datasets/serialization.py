"""Reads and writes datasets as `.npz`, with their splits, actions and joint sets."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from badhmp.datasets.dataset import Dataset, ShortSegment, Take
from badhmp.datasets.load_report import LoadReport
from badhmp.datasets.windows import Indices, Windows
from badhmp.errors import InputError
from badhmp.formats import npz
from badhmp.motion import Layout, Motion

VERSION = 1


def write_dataset(stream: IO[bytes], dataset: Dataset) -> None:
    """Write the takes and the window starts or, if `dataset` has no takes, every window in full."""
    layout, train = dataset.layout, dataset.train
    frame_shape = (len(layout.skeleton), 3)
    arrays: dict[str, Any] = {"train_actions": train.actions}
    if dataset.takes:
        arrays |= {
            "positions": npz.ChunkedArray(
                (train.frame_count + dataset.short_frame_count, *frame_shape),
                [*train.blocks, *(segment.positions for segment in dataset.short_segments)],
            ),
            "train_starts": train.starts,
        }
    else:
        arrays |= {"positions": npz.ChunkedArray((len(train), train.length, *frame_shape), train.chunks())}
    if dataset.has_split:
        arrays |= {"test_starts": dataset.test.starts, "test_actions": dataset.test.actions}
    header = {
        "name": dataset.name,
        "layout": layout.to_dict(),
        "actions": dataset.actions,
        "takes": [asdict(take) for take in dataset.takes],
        "synthetic": dataset.synthetic,
        "scored_on": dataset.scored_on,
        **dataset.load_report.to_header(),
    }
    if dataset.short_segments:
        header["short_segments"] = [
            {"name": segment.name, "frames": len(segment.positions)} for segment in dataset.short_segments
        ]
    arrays |= {"joint_names": layout.skeleton.joint_names, "parents": layout.skeleton.parents}
    npz.write_npz(stream, "dataset", VERSION, header, fps=layout.fps, history=layout.history, **arrays)


def read_dataset(path: Path) -> Dataset:
    with npz.open_npz(path) as arrays:
        header = npz.parse_header(arrays, path, "dataset", VERSION)
        return _build_dataset(npz.parse_motion(arrays), header, arrays)


def _build_windows(motion: Motion, length: int, starts: Indices | None, actions: Indices) -> Windows:
    """Without `starts`, the positions are dense windows."""
    frames = np.ascontiguousarray(motion.positions).reshape(-1, *motion.positions.shape[-2:])
    starts = np.arange(0, len(frames), length) if starts is None else starts
    if starts.shape != actions.shape or starts.min() < 0 or starts.max() + length > len(frames):
        raise InputError(
            f"its window starts (shape {starts.shape}) or actions (shape {actions.shape}) do not fit its "
            f"positions, which have {len(frames)} frames for windows of {length}."
        )
    return Windows((frames,), starts.astype(np.int64), actions.astype(np.int64), length)


def _split_short_segments(motion: Motion, header: dict[str, Any]) -> tuple[Motion, tuple[ShortSegment, ...]]:
    """The short segments are the last frames of `positions`."""
    if not (entries := header.get("short_segments")):
        return motion, ()
    frame_counts, positions = np.array([entry["frames"] for entry in entries], np.int64), motion.positions
    if positions.ndim != 3 or not 0 < frame_counts.min() <= frame_counts.max() <= frame_counts.sum() < len(
        positions
    ):
        raise InputError("the frame counts of its short_segments do not fit its positions.")
    take_positions, *segments = np.split(positions, len(positions) - frame_counts[::-1].cumsum()[::-1])
    return replace(motion, positions=take_positions), tuple(
        ShortSegment(str(entry["name"]), segment) for entry, segment in zip(entries, segments, strict=True)
    )


def _build_dataset(motion: Motion, header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Dataset:
    layout, actions = Layout.from_dict(header["layout"]), tuple(header["actions"])
    if not layout.skeleton.has_same_tree(motion.skeleton):
        raise InputError("its joint names or parents differ from those in its 'badhmp' entry.")
    motion, short_segments = _split_short_segments(motion, header)
    train = test = _build_windows(motion, layout.length, arrays.get("train_starts"), arrays["train_actions"])
    if "test_starts" in arrays:
        test = _build_windows(motion, layout.length, arrays["test_starts"], arrays["test_actions"])
    if not all(0 <= split.actions.min() <= split.actions.max() < len(actions) for split in (train, test)):
        raise InputError(f"train_actions and test_actions must be indices into its {len(actions)} actions.")
    takes = tuple(Take(**take) for take in header["takes"])
    if any(take.frames < 0 for take in takes) or sum(take.frames for take in takes) > train.frame_count:
        raise InputError(
            f"the frame counts of its takes do not fit its positions ({train.frame_count} frames)."
        )
    return Dataset(
        header["name"],
        layout,
        actions,
        train,
        test,
        takes,
        header["synthetic"],
        header["scored_on"],
        load_report=LoadReport.from_header(header),
        short_segments=short_segments,
    )
