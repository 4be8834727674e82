"""Reads a window set. It is never resampled, gap-filled, split or reordered."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from badhmp.datasets.dataset import Dataset
from badhmp.datasets.options import LoadOptions
from badhmp.datasets.recordings.layout import infer_root_convention
from badhmp.datasets.recordings.metadata import infer_metadata, resolve_metadata
from badhmp.datasets.recordings.reader import RecordingCollection
from badhmp.datasets.recordings.takes import build_load_report
from badhmp.errors import InputError
from badhmp.formats import npz
from badhmp.formats.arrays import parse_positions
from badhmp.motion import Layout


def read_window_set(path: Path, arrays: Mapping[str, NDArray[Any]], options: LoadOptions) -> Dataset:
    window_count, length = npz.require_finite(arrays["positions"]).shape[:2]
    declared_history = int(arrays["history"].item()) if "history" in arrays else None
    future = options.future
    history = options.history or (declared_history if future is None else length - future)
    if history is None or history + (future or length - history) != length:
        hint = " If it is one take with a batch axis, save positions[0]." * (window_count == 1)
        raise InputError(
            f"holds windows of {length} frames. Pass a --history that fits, or store one in it.{hint}"
        )
    resolved = infer_metadata(str(path), replace(parse_positions(arrays), is_measured=False), options)
    resolve_metadata([resolved])
    skeleton, frames = resolved.skeleton, np.ascontiguousarray(resolved.get_positions())
    layout = Layout(
        skeleton, resolved.fps, history, length - history, infer_root_convention(frames, skeleton)
    )
    dataset = Dataset.from_windows(path.name, layout, frames.reshape(window_count, length, -1, 3))
    return replace(dataset, load_report=build_load_report(RecordingCollection.from_recording(resolved), []))
