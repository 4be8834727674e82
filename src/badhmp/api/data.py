"""Describes, converts and downloads data."""

from pathlib import Path
from typing import Any, Unpack

from badhmp import files
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.datasets.description import describe_dataset
from badhmp.datasets.download import fetch_cmu, read_cmu_hashes
from badhmp.datasets.readers import open_data
from badhmp.datasets.recordings.layout import resolve_window_timing
from badhmp.datasets.recordings.metadata import ResolvedRecording
from badhmp.datasets.recordings.reader import RecordingCollection
from badhmp.datasets.recordings.segments import SegmentedRecording, segment_recording
from badhmp.datasets.recordings.takes import build_load_report
from badhmp.datasets.serialization import write_dataset
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.formats.arrays import write_take


def data_info(
    data: StrPath | Dataset = "builtin", *, progress: bool = False, **load_keywords: Unpack[LoadKeywords]
) -> dict[str, Any]:
    """Describe the contents of `data` and how it was read.

    For one recording, `frames`, `fps` and `joints` are the file's. A window set's `frames` is one window.
    """
    return open_data(data, LoadOptions(**load_keywords), progress=progress).describe_data()


def _write_recorded_points(path: Path, recording: ResolvedRecording) -> dict[str, Any]:
    positions, joint_names, parents = recording.get_recorded_points()
    write_take(path, positions, joint_names, parents, recording.fps)
    return {"frames": len(positions), "fps": recording.fps, "joints": len(joint_names)}


def _write_resampled_take(path: Path, segmented: SegmentedRecording, options: LoadOptions) -> dict[str, Any]:
    recording = segmented.resolved
    skeleton, fps = recording.skeleton, resolve_window_timing(recording, options).fps
    (positions,) = segmented.resample_segments(fps)
    write_take(path, positions, skeleton.joint_names, skeleton.parents, fps)
    report = build_load_report(RecordingCollection.from_recording(recording), [segmented])
    return {"frames": len(positions), "fps": fps, "joints": len(skeleton)} | report.to_dict()


def data_convert(
    data: StrPath,
    *,
    out: StrPath,
    keep_world: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Write `data` to `out` in mm with Y up: as models see it or, with `keep_world`, as recorded."""
    path, options = Path(out), LoadOptions(**load_keywords)
    result = {"out": str(path)}
    with files.reserve_output_file(path, ".npz", overwrite=overwrite):
        reader = open_data(data, options, progress=progress)
        recording = reader.get_single_recording()
        if keep_world:
            if not recording:
                raise InputError(f"{data}: is a dataset, and --keep-world converts one recording.")
            return result | _write_recorded_points(path, recording)
        # A take file stores one segment and no joint groups. A dataset file stores both.
        if recording and not recording.skeleton.groups:
            segmented = segment_recording(recording)
            if len(segmented.gap_fill.segments) == 1:
                return result | _write_resampled_take(path, segmented, options)
        dataset = reader.load_dataset()
        with files.open_atomic(path) as stream:
            write_dataset(stream, dataset)
        return result | describe_dataset(dataset)


def data_fetch(name: str = "cmu", *, url: str | None = None, progress: bool = False) -> dict[str, Any]:
    """Download the CMU split unless it is cached. `url` is a mirror of the same files."""
    if name != "cmu":
        raise InputError(
            f"cannot fetch {name!r}: only cmu may be downloaded. For Human3.6M, pass your own copy."
        )
    return {
        "dataset": name,
        "folder": str(fetch_cmu(url=url, show_progress=progress)),
        "files": len(read_cmu_hashes()),
    }
