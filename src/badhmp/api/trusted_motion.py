"""The part of a user's data that a defence of a model may trust, and its conversion to the model's layout."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from badhmp.datasets import Dataset, Windows
from badhmp.datasets.trusted import hold_out_trusted, select_trusted_windows
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.setting import Setting, UntestableError
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.predictors import NetworkPredictor, Predictor
from badhmp.predictors.external.weights import is_safetensors_file
from badhmp.predictors.retarget import RetargetedPredictor
from badhmp.progress import ProgressCallback
from badhmp.training.checkpoint import decode_record

_CHUNK_FRAME_COUNT = 4096
_SAMPLER = TrustedSampler(256)


def read_training_hash(predictor: Predictor, weights: StrPath | None) -> str | None:
    """The `data_hash` in the record of a checkpoint, or of a module's `weights`."""
    if isinstance(predictor, NetworkPredictor):
        return predictor.record.get("data_hash")
    if weights is not None and is_safetensors_file(Path(weights)):
        with suppress(InputError):  # The file is a plain state dictionary.
            return decode_record(Path(weights).read_bytes(), weights).get("data_hash")
    return None


def _find_training_dataset(dataset: Dataset, training_hash: str | None) -> Dataset | None:
    """`dataset`, with the takes that training left out as `spare`, or None if the model had other data."""
    if training_hash is None:
        return None
    if training_hash == dataset.digest:
        return dataset
    # `benchmark` and `train --validation` hold out takes, which changes the hash.
    with suppress(InputError):
        held_out = hold_out_trusted(dataset)
        if training_hash == held_out.digest or training_hash == dataset.with_validation_split().digest:
            return held_out
    return None


@dataclass(frozen=True)
class TrustedMotion:
    windows: Windows
    true_fps: float
    split: str = "train"
    is_in_training: bool = False
    """Whether the model is known to have been trained on `windows`."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, training_hash: str | None) -> Self:
        """The training split or, if the model was trained on it, the validation takes that it left out."""
        fps = dataset.layout.true_fps
        if (training_dataset := _find_training_dataset(dataset, training_hash)) is None:
            return cls(dataset.train, fps)
        with suppress(InputError, UntestableError):  # There are no such takes, or they are too short.
            windows = select_trusted_windows(training_dataset, dataset.frame_count / fps)
            _SAMPLER.sample_motion(windows, dataset.layout, Setting())
            return cls(windows, fps, "validation")
        return cls(dataset.train, fps, is_in_training=True)

    def summarize(self) -> dict[str, Any]:
        frame_count = int(np.count_nonzero(self.windows.get_coverage_mask()))
        return {
            "trusted_seconds": round(frame_count / self.true_fps, 1),
            "trusted_split": self.split,
            "trusted_in_training": self.is_in_training,
        }


def retarget_windows(windows: Windows, predictor: RetargetedPredictor, report: ProgressCallback) -> Windows:
    """Converts each frame in a window once, so the windows keep their order and their overlaps."""
    is_covered = windows.get_coverage_mask()
    indices = np.flatnonzero(is_covered)
    single_frames = Windows(windows.blocks, indices, np.zeros_like(indices), 1)
    frames = np.empty((len(indices), len(predictor.base_predictor.layout.skeleton), 3), np.float32)
    for start in range(0, len(indices), _CHUNK_FRAME_COUNT):
        chunk = slice(start, start + _CHUNK_FRAME_COUNT)
        frames[chunk] = predictor.to_model_space(single_frames[chunk][:, 0])
        report(start / len(indices), "retargeting")
    return replace(windows, blocks=(frames,), starts=np.searchsorted(indices, windows.starts))
