"""The files of a directory or an archive. Archives are read in memory and never extracted to disk."""

import contextlib
import hashlib
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from badhmp.errors import InputError, prefix_errors

MAX_FILE_BYTES = 512 << 20
MAX_UNPACKED_BYTES = 16 << 30
MAX_ENTRIES = 200_000
_MAX_HEADER_BYTES = 1 << 20
_MAX_COMPRESSION_RATIO, _RATIO_EXEMPT_BYTES = 200, 8 << 20
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".txz", ".bz2", ".tbz2", ".zst")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".p")
CONVERSION_ADVICE = (
    "Export the motion as BVH, C3D, TRC or CSV, or save its frames × joints × 3 array with "
    "numpy.savez(path, positions=array)."
)

ARCHIVE_ERRORS: tuple[type[Exception], ...] = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error),
    *(EOFError, OSError, RuntimeError),
)
"""The exceptions that reading a corrupt archive can raise."""
with contextlib.suppress(ImportError):  # Python can be built without Zstandard.
    from compression.zstd import ZstdError

    ARCHIVE_ERRORS += (ZstdError,)


def _check_file_size(name: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"{name}: exceeds the limit of {MAX_FILE_BYTES >> 20} MiB for a take.")


def check_compression_ratio(uncompressed_size: int, compressed_size: int) -> None:
    """Rejects a decompression bomb. Motion data has a compression ratio of about 5."""
    if uncompressed_size > max(_MAX_COMPRESSION_RATIO * compressed_size, _RATIO_EXEMPT_BYTES):
        raise InputError(f"decompresses to more than the limit of {_MAX_COMPRESSION_RATIO} times its size.")


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    _check_file_size(path, path.stat().st_size)
    return path.read_bytes()


class _BoundedTarInfo(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Overrides `tarfile`'s subclass hook, which would read a long name or pax header of any size."""
        if not self.isfile() and self.size > _MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header exceeds the limit of 1 MiB")
        member: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member


def _hash_file(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _is_zip(path: Path) -> bool:
    """`zipfile.is_zipfile` also accepts an uncompressed tar whose last member is an `.npz`."""
    with path.open("rb") as stream:
        return zipfile.is_zipfile(path) and stream.read(tarfile.BLOCKSIZE)[257:262] != b"ustar"


def _raise_error(error: OSError) -> None:
    raise error


class FileCollection:
    """The files whose names `name_filter` accepts. A name is the absolute path, with forward slashes."""

    def __init__(self, path: Path, name_filter: Callable[[str], object]) -> None:
        self.path, self._name_filter = path, name_filter
        self._entry_count = self._total_bytes = 0

    def compute_digest(self) -> str:
        """Hashes the contents, which is much faster than parsing or decompressing them."""
        self._accept_entry("", 0 if self.path.is_dir() else self.path.stat().st_size)
        paths = self._list_files() if self.path.is_dir() else [self.path]
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(_hash_file, paths)
        names = (os.fsencode("/".join(path.absolute().parts[-3:])) for path in paths)
        return hashlib.sha256(
            b"".join(name + digest for name, digest in zip(names, hashes, strict=True))
        ).hexdigest()

    def __iter__(self) -> Iterator[tuple[str, bytes]]:
        if self.path.is_dir():
            yield from ((path.absolute().as_posix(), path.read_bytes()) for path in self._list_files())
            return
        self._entry_count = self._total_bytes = 0
        try:
            yield from self._iterate_zip() if _is_zip(self.path) else self._iterate_tar()
        except ARCHIVE_ERRORS as error:
            raise InputError(f"{self.path}: {self._describe_error(error)}") from None

    def _describe_error(self, error: Exception) -> str:
        suffix = self.path.suffix.lower()
        if isinstance(error, PermissionError):
            return f"{error.strerror}."
        if self._entry_count or suffix in _ARCHIVE_SUFFIXES:
            reason = str(error).partition("\n")[0].rstrip(":")
            return f"is truncated or damaged, or is not a zip or tar archive ({reason})."
        if suffix in _PICKLE_SUFFIXES:
            return f"is a pickle, which is never loaded because it can run code. {CONVERSION_ADVICE}"
        return f"has an unsupported format ({suffix or 'no suffix'}). {CONVERSION_ADVICE}"

    def _accept_entry(self, name: str, size: int) -> bool:
        self._entry_count += 1
        self._total_bytes += size
        if self._entry_count > MAX_ENTRIES or self._total_bytes > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.path}: exceeds the limit of {MAX_ENTRIES} files or {MAX_UNPACKED_BYTES >> 30} GiB."
            )
        if self.path.is_file():
            with prefix_errors(self.path):
                check_compression_ratio(self._total_bytes, self.path.stat().st_size)
        if not self._name_filter(name):
            return False
        _check_file_size(name, size)
        return True

    def _list_files(self) -> list[Path]:
        self._entry_count = self._total_bytes = 0
        paths, visited = [], set()
        for directory, children, names in os.walk(self.path, onerror=_raise_error, followlinks=True):
            visited.add(Path(directory).resolve())
            children[:] = [
                child for child in sorted(children) if Path(directory, child).resolve() not in visited
            ]
            for path in (Path(directory, name) for name in sorted(names)):
                name = path.absolute().as_posix()
                if self._accept_entry(name, path.stat().st_size if self._name_filter(name) else 0):
                    paths.append(path)
        return paths

    def _get_member_path(self, member_name: str) -> str:
        """Some Windows tools write backslashes between the directories of a member's name."""
        return f"{self.path.absolute().as_posix()}/{member_name.replace('\\', '/')}"

    def _iterate_zip(self) -> Iterator[tuple[str, bytes]]:
        with zipfile.ZipFile(self.path) as archive:
            members: dict[str, zipfile.ZipInfo] = {}
            for member in archive.infolist():
                name = self._get_member_path(member.filename)
                if (
                    self._accept_entry(name, member.file_size)
                    and members.setdefault(name, member).CRC != member.CRC
                ):
                    raise InputError(f"{name}: is the name of two different members. Rename or remove one.")
            for name, member in members.items():
                with archive.open(member) as stream:
                    # Without a size, `read` decompresses beyond the declared size before it checks the CRC.
                    yield name, stream.read(member.file_size)

    def _iterate_tar(self) -> Iterator[tuple[str, bytes]]:
        with tarfile.open(self.path, tarinfo=_BoundedTarInfo) as archive:
            for member in archive:
                name = self._get_member_path(member.name)
                if (
                    self._accept_entry(name, member.size)
                    and member.isfile()
                    and (stream := archive.extractfile(member))
                ):
                    yield name, stream.read()
