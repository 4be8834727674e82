"""Reads and writes `.npz` files of positions in chunks."""

import json
import math
import os
import tempfile
import zipfile
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike, NDArray

from badhmp import files
from badhmp.errors import InputError, prefix_errors
from badhmp.formats.file_collection import ARCHIVE_ERRORS, check_compression_ratio
from badhmp.motion import Motion, Positions, Skeleton

MAX_ARRAY_BYTES = 256 << 30
MAX_MEMBERS = 1000
_MAX_MM = 1e9
_CHUNK_BYTES = 1 << 22
_IN_MEMORY_BYTES = 1 << 30


@dataclass(frozen=True)
class ChunkedArray:
    """A float32 array given as chunks along its first axis."""

    shape: tuple[int, ...]
    chunks: Iterable[Positions]


def read_header(stream: IO[bytes], name: object) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        read_array_header = (
            npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        )
        return read_array_header(stream)
    except (ValueError, SyntaxError, TokenError, TypeError) as error:
        raise InputError(f"{name}: not a NumPy array ({error}).") from None


def _open_scratch_file() -> IO[bytes]:
    """Prefers the cache directory, because the system's temporary directory may be backed by memory."""
    try:
        return tempfile.TemporaryFile(dir=files.get_cache_directory("scratch"))
    except OSError:
        return tempfile.TemporaryFile()


def read_array(stream: IO[bytes], name: object, size: int) -> NDArray[Any]:
    """Reads an `.npy` of `size` bytes. Floats become float32, and a large array is memory-mapped."""
    shape, is_fortran_order, dtype = read_header(stream, name)
    element_count = math.prod(shape)
    if dtype.kind not in "fiubUS" or not dtype.itemsize:
        raise InputError(
            f"{name}: holds Python objects or records ({dtype}), which are never loaded. "
            "Save numbers as one numeric array."
        )
    if element_count * dtype.itemsize > MAX_ARRAY_BYTES:
        raise InputError(f"{name}: exceeds the limit of {MAX_ARRAY_BYTES >> 30} GiB.")
    if element_count * dtype.itemsize > size - stream.tell() or min(shape, default=0) < 0:
        raise InputError(f"{name}: is truncated. It is too short for an array of shape {shape}.")

    output_dtype = np.dtype(np.float32) if dtype.kind == "f" and shape else dtype
    if element_count * output_dtype.itemsize <= _IN_MEMORY_BYTES:
        flat = np.empty(element_count, output_dtype)
    else:
        with _open_scratch_file() as scratch_file:
            flat = np.memmap(scratch_file, output_dtype, "w+", shape=element_count)
    chunk_length = max(1, _CHUNK_BYTES // dtype.itemsize)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, element_count, chunk_length):
            chunk = flat[start : start + chunk_length]
            chunk[:] = np.frombuffer(stream.read(len(chunk) * dtype.itemsize), dtype)
    return flat.reshape(shape, order="F" if is_fortran_order else "C")


def _iterate_members(source: Path | IO[bytes]) -> Iterator[tuple[str, IO[bytes], int]]:
    """An `.npy` file is treated as an archive whose only member is `positions`."""
    if isinstance(source, Path) and source.suffix.lower() == ".npy":
        with source.open("rb") as stream:
            yield "positions", stream, source.stat().st_size
        return
    with zipfile.ZipFile(source) as archive:
        members = archive.infolist()
        if len(members) > MAX_MEMBERS:
            raise InputError(f"has {len(members):,} arrays, which exceeds the limit of {MAX_MEMBERS:,}.")
        compressed_size = source.stat().st_size if isinstance(source, Path) else source.seek(0, os.SEEK_END)
        check_compression_ratio(sum(member.file_size for member in members), compressed_size)
        for member in members:
            with archive.open(member) as member_stream:
                yield member.filename.removesuffix(".npy"), member_stream, member.file_size


def read_shapes(path: Path) -> dict[str, tuple[int, ...]]:
    """Returns each array's shape from the headers alone, or {} if the suffix is not `.npz` or `.npy`."""
    if path.suffix.lower() not in (".npz", ".npy"):
        return {}
    with _translate_errors(path):
        return {key: read_header(stream, repr(key))[0] for key, stream, _ in _iterate_members(path)}


def read_dtypes(source: IO[bytes], name: object) -> dict[str, np.dtype[Any]]:
    """Returns each array's dtype from the headers alone."""
    with _translate_errors(name):
        return {key: read_header(stream, repr(key))[2] for key, stream, _ in _iterate_members(source)}


@contextmanager
def open_npz(
    source: Path | IO[bytes], name: object = None, keys: Container[str] | None = None
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yields all arrays, or only `keys`. Errors, including those in the `with` body, name the file."""
    with _translate_errors(name or source):
        members = (member for member in _iterate_members(source) if keys is None or member[0] in keys)
        yield {key: read_array(stream, repr(key), size) for key, stream, size in members}


@contextmanager
def _translate_errors(path: object) -> Iterator[None]:
    try:
        with prefix_errors(path):
            yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except ARCHIVE_ERRORS as error:
        raise InputError(f"{path}: is truncated, or is not an .npz file ({error}).") from None
    except KeyError as error:
        raise InputError(f"{path}: lacks the key {error}.") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InputError(f"{path}: {error}") from None


def require_numeric(array: NDArray[Any], key: str) -> NDArray[np.float32]:
    if array.dtype.kind not in "fiu" or not array.size:
        raise InputError(
            f"{key} must be a non-empty numeric array, got {array.dtype} of shape {array.shape}."
        )
    return array.astype(np.float32, copy=False)


def require_finite(array: NDArray[Any]) -> Positions:
    positions = require_numeric(array, "positions")
    if not -_MAX_MM < positions.min() <= positions.max() < _MAX_MM:
        first_invalid = next(
            index for index, row in enumerate(positions) if not (np.abs(row) < _MAX_MM).all()
        )
        raise InputError(f"positions[{first_invalid}] holds NaN, infinity or a value beyond {_MAX_MM:g} mm.")
    return positions


def parse_motion(arrays: Mapping[str, NDArray[Any]]) -> Motion:
    """Requires `positions`, `joint_names`, `parents` and `fps`."""
    names = tuple(arrays["joint_names"].astype(str).tolist())
    skeleton = Skeleton(names, tuple(int(parent) for parent in arrays["parents"]))
    return Motion(require_finite(arrays["positions"]), skeleton, float(arrays["fps"].item()))


def parse_header(arrays: Mapping[str, NDArray[Any]], path: Path, kind: str, version: int) -> dict[str, Any]:
    """Returns the header that `write_npz` stored, after checking `kind` and `version`."""
    header: dict[str, Any] = json.loads(arrays["badhmp"].item()) if "badhmp" in arrays else {"kind": None}
    if header["kind"] != kind:
        raise InputError(f"is not a badhmp {kind} file.")
    files.check_version(path, arrays["version"].item(), version)
    return header


def write_npz(
    stream: IO[bytes], kind: str, version: int, header: Mapping[str, Any], **arrays: ArrayLike | ChunkedArray
) -> None:
    """The output bytes are deterministic."""
    arrays |= {"version": version, "badhmp": json.dumps({"kind": kind, **header})}
    with zipfile.ZipFile(stream, "w") as archive:
        for key, value in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                if isinstance(value, ChunkedArray):
                    fields = {"descr": "<f4", "fortran_order": False, "shape": value.shape}
                    npy.write_array_header_1_0(member, fields)
                    for chunk in value.chunks:
                        member.write(np.ascontiguousarray(chunk, "<f4").ravel().data.cast("B"))
                else:
                    npy.write_array(member, np.asarray(value), allow_pickle=False)
