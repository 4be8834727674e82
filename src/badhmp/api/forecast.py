"""Forecasts the frames that follow a recording."""

from pathlib import Path
from typing import Any, Unpack

import numpy as np

from badhmp import files
from badhmp.api.models import AnyModel, PredictorFactory
from badhmp.api.module_loader import Description
from badhmp.datasets import LoadKeywords, LoadOptions
from badhmp.datasets.readers import open_data
from badhmp.datasets.recordings.layout import infer_root_convention, resolve_window_timing
from badhmp.datasets.recordings.segments import segment_recording
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.formats.arrays import write_take
from badhmp.motion import Layout
from badhmp.motion.resample import resample_motion


def forecast(
    model: AnyModel,
    file: StrPath,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    out: StrPath | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Forecast the frames after the last one of `file`, in its units and axes, at the model's frame rate."""
    options = LoadOptions(**load_keywords)
    with files.reserve_output_file(Path(out) if out else None, ".npz", overwrite=overwrite):
        factory = PredictorFactory(model, device, precision, weights=weights, description=description)
        if not (recording := open_data(file, options, factory.layout, progress).get_single_recording()):
            raise InputError(f"{file}: is a dataset; expected one recording to forecast from.")
        fps, history, future = resolve_window_timing(recording, options, factory.layout)
        skeleton, gap_fill = recording.skeleton, segment_recording(recording).gap_fill
        # Resampled in reverse, so that the last resampled frame is the last recorded one.
        observed = resample_motion(gap_fill.segments[-1][1][::-1], recording.fps, fps)[::-1]
        last_index = len(recording.recording.positions) - 1
        if len(observed) < history or any(last == last_index for _, last in gap_fill.dropped_spans):
            raise InputError(
                f"{file}: does not end on {history / fps:.2f} s without a gap, which the model needs."
            )
        layout = Layout(skeleton, fps, history, future, infer_root_convention(observed, skeleton))
        predictor = factory.create_predictor(layout, file)
        positions = predictor.forecast(observed[-history:]) @ np.linalg.inv(recording.conversion_matrix)
        metadata = {
            "fps": fps,
            "units": recording.metadata["units"].value,
            "up": recording.metadata["up"].value,
        }
        if out:
            write_take(Path(out), positions, skeleton.joint_names, skeleton.parents, **metadata)
    return (
        factory.get_provenance(predictor)
        | metadata
        | {
            "out": out and str(out),
            "joint_names": list(skeleton.joint_names),
            "positions": positions.tolist(),
        }
    )
