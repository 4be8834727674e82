"""Selects the reader for a motion file by its suffix."""

import io
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from badhmp.errors import InputError, prefix_errors
from badhmp.formats import acclaim, arrays, npz, table
from badhmp.formats.angles import read_numbers
from badhmp.formats.bvh import read_bvh
from badhmp.formats.c3d import read_c3d
from badhmp.formats.columns import read_columns
from badhmp.formats.file_collection import CONVERSION_ADVICE, read_file
from badhmp.formats.recording import NotMotionError, Recording

MOTION_SUFFIXES = (".bvh", ".amc", ".c3d", ".trc", ".csv", ".tsv", ".npz", ".npy")
_MAX_LISTED_KEYS = 10
_SNIFFED_BYTES = 64


def get_suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()


def _parse_take(members: arrays.Arrays) -> Recording:
    if "positions" in members and members["positions"].ndim == 4:
        raise NotMotionError("is a set of windows, not a take. Pass it alone.")
    return arrays.parse_positions(members)


def _read_npz(name: str, content: bytes, offsets: NDArray[np.float32] | None) -> Recording:
    with npz.open_npz(io.BytesIO(content), name, arrays.KEYS) as members:
        if "badhmp" in members:
            arrays.check_take_header(members, name)
        if {"poses", "trans"} <= set(members):
            return arrays.parse_amass(members, offsets)
        if "positions" in members:
            return _parse_take(members)
    keys = [
        repr(key) + " (pickled objects, which are never loaded)" * dtype.hasobject
        for key, dtype in npz.read_dtypes(io.BytesIO(content), name).items()
    ]
    raise NotMotionError(
        f"has no array 'positions', nor AMASS's 'poses' and 'trans'. Its arrays: "
        f"{', '.join(keys[:_MAX_LISTED_KEYS]) or 'none'}. {CONVERSION_ADVICE}"
    )


def _read_text(content: bytes, parse: Callable[[bytes], Recording]) -> Recording:
    """Calls `parse`. Raises an encoding error if `content` is not UTF-8 and this affects the result."""
    if b"\0" in content[:_SNIFFED_BYTES]:
        raise NotMotionError("contains NUL bytes, as UTF-16 text and binary data do. Save it as UTF-8 text.")
    recording = parse(content)
    for joint_name in recording.names or ():
        if "\N{REPLACEMENT CHARACTER}" in joint_name:
            raise InputError(
                f"the joint name {joint_name!r} is in an encoding other than UTF-8, such as Shift-JIS or "
                "Windows-1252. Save the file as UTF-8."
            )
    return recording


def read_recording(
    name: str,
    content: bytes,
    find_asf: Callable[[str], acclaim.Asf],
    offsets: NDArray[np.float32] | None = None,
    fps: float | None = None,
) -> Recording:
    """`find_asf` returns the ASF for an AMC file's name. `offsets` are the SMPL offsets for an AMASS file."""
    with prefix_errors(name):
        match get_suffix(name):
            case ".bvh":
                return _read_text(content, read_bvh)
            case ".amc":
                return _read_text(content, partial(acclaim.read_amc, asf=find_asf(name)))
            case ".c3d":
                return read_c3d(content)
            case ".npy":
                return _parse_take({"positions": npz.read_array(io.BytesIO(content), name, len(content))})
            case ".npz":
                return _read_npz(name, content, offsets)
            case _:
                return _read_text(content, partial(read_columns, fps=fps))


def read_offsets(path: Path) -> NDArray[np.float32]:
    """Reads SMPL offsets from a table, a JSON list, or the `.npz` of a body model or published predictor."""
    content, keys = read_file(path), ("offsets", "J", "p3d0")
    with prefix_errors(path):
        try:
            match get_suffix(path.name):
                case ".npz":
                    with npz.open_npz(io.BytesIO(content), path, keys) as members:
                        rows = members[next((key for key in keys if key in members), keys[0])]
                case ".npy":
                    rows = npz.read_array(io.BytesIO(content), path, len(content))
                case ".json":
                    value = json.loads(table.decode_text(content))
                    rows = np.array(value["offsets"] if isinstance(value, dict) else value)
                case _:
                    rows = read_numbers(content, path.name, 3)
        except (ValueError, KeyError, RecursionError) as error:
            raise InputError(
                str(error) if isinstance(error, InputError) else f"contains no offsets ({error})."
            ) from None
        return arrays.parse_smpl_offsets(rows)
