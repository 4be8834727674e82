"""Atomic, locked output files that survive a crash, a full disk or a second run; and versioned JSON."""

import glob
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
from platformdirs import user_cache_path

from badhmp.errors import InputError

StrPath = str | os.PathLike[str]

STALE_SUFFIX = ".stale"


def _create_temporary_path(path: Path) -> Path:
    """A unique path in the directory of `path`. Deletes the temporary files of a killed process."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for orphaned_path in path.parent.glob(f".{glob.escape(path.name)}.????????.draft"):
        orphaned_path.unlink(missing_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")


class StagedFiles:
    """Files that are renamed into place once all are written. On failure the existing files remain."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.temporary_paths: dict[Path, Path] = {}

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        temporary_path = self.temporary_paths[self._directory / name] = _create_temporary_path(
            self._directory / name
        )
        with temporary_path.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def write(self, name: str, content: bytes | str) -> None:
        with self.open(name) as stream:
            stream.write(content.encode(errors="replace") if isinstance(content, str) else content)


@contextmanager
def stage_files(directory: Path) -> Iterator[StagedFiles]:
    staged = StagedFiles(directory)
    try:
        yield staged
        for path, temporary_path in staged.temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in staged.temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """A stream whose content atomically replaces `path` on success."""
    with stage_files(path.parent) as staged, staged.open(path.name) as stream:
        yield stream


def write_file(path: Path, content: bytes | str) -> None:
    with stage_files(path.parent) as staged:
        staged.write(path.name, content)


def write_json(path: Path, value: Any) -> None:
    write_file(path, to_json(value))


def to_json(value: Any) -> bytes:
    """One top-level key per line, which keeps long lists of numbers compact and diffs readable."""
    lines = [f" {json.dumps(key)}: {json.dumps(item, allow_nan=False)}" for key, item in value.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_versioned[Schema](path: Path, schema: type[Schema], max_version: int = 1) -> Schema:
    """Read a hand-written JSON file of at most 1 MiB with `decode_versioned`."""
    if (size := path.stat().st_size) > 1 << 20:
        raise InputError(f"{path}: is larger than the limit of 1 MiB ({size:,} bytes).")
    return decode_versioned(path.read_bytes(), schema, path, max_version)


def decode_versioned[Schema](
    content: bytes | str, schema: type[Schema], path: StrPath, max_version: int = 1
) -> Schema:
    """Decode a JSON object as `schema`, after checking its `version`, which is 1 if it is absent."""
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON ({error}).") from None
    if isinstance(fields, dict):
        check_version(path, fields.get("version", 1), max_version)
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}.") from None


def check_version(path: StrPath, version: object, max_version: int) -> None:
    if type(version) is not int or not 1 <= version <= max_version:
        raise InputError(
            f"{path}: format version {version!r} is unknown to this release, "
            f"which reads up to {max_version}. Upgrade badhmp."
        )


def _check_parents(path: Path) -> None:
    if file_parent := next((parent for parent in path.parents if parent.is_file()), None):
        raise InputError(f"{file_parent}: is a file, expected a directory.")


def check_output_available(*paths: Path, overwrite: bool, reason: str = "already exists") -> None:
    """Raise `InputError` if a path cannot be a file, or if it exists and `overwrite` is false."""
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path}: is a directory, expected a file.")
        _check_parents(path)
        if path.exists() and not overwrite:
            raise InputError(f"{path}: {reason}. Choose another --out, or pass --overwrite.")


@contextmanager
def lock_output(output: Path, *, is_directory: bool = False) -> Iterator[None]:
    """Lock `output`, or raise `InputError` if another process holds the lock.

    The lock file is inside an output directory and next to an output file, so every user and container that
    can write the output sees it. It is removed on exit, as are the directories created for it, if empty.
    """
    from filelock import FileLock, Timeout

    lock_path = output / ".badhmp.lock" if is_directory else output.parent / f".{output.name}.badhmp.lock"
    _check_parents(lock_path)
    created_directories = [parent for parent in lock_path.parents if not parent.exists()]
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            # The mode lets another user take over the file of a killed process.
            stack.enter_context(FileLock(lock_path, mode=0o666, blocking=False))
        except Timeout:
            raise InputError(f"{output}: another badhmp command is writing there now.") from None
        try:
            yield
        finally:
            # Unlinked while locked: filelock rejects an unlinked inode, so there are never two holders.
            # Windows refuses this, and there filelock unlinks the file on release.
            with suppress(OSError):
                lock_path.unlink()
            stack.close()
            with suppress(OSError):
                for directory in created_directories:
                    directory.rmdir()


def get_stale_path(path: Path) -> Path:
    return path.with_name(path.name + STALE_SUFFIX)


def mark_stale(path: Path) -> None:
    """Rename `path`, if it exists, so that it is kept but cannot be mistaken for a current result."""
    with suppress(FileNotFoundError):
        path.replace(get_stale_path(path))


@contextmanager
def replace_outputs(directory: Path, names: Sequence[str]) -> Iterator[StagedFiles]:
    """Replace the files `names` in `directory` with those that the caller stages.

    Existing files are marked stale on entry, and deleted once the new ones are written. After an error or a
    kill, no earlier result is lost, and none has the name of a current one.
    """
    stale_paths = [get_stale_path(directory / name) for name in names]
    for name in names:
        mark_stale(directory / name)
    try:
        with stage_files(directory) as staged:
            yield staged
    except BaseException as error:
        if any(path.exists() for path in stale_paths):
            error.add_note(f"The previous outputs are kept in {directory}, with the suffix {STALE_SUFFIX}.")
        raise
    for path in stale_paths if staged.temporary_paths else ():
        path.unlink(missing_ok=True)


@contextmanager
def reserve_output_file(path: Path | None, suffix: str, *, overwrite: bool) -> Iterator[None]:
    """Check the suffix and availability of `path` and lock it, unless it is None."""
    if path is None:
        yield
        return
    if path.suffix.lower() != suffix:
        raise InputError(f"{path}: the output name must end in {suffix}, got {path.suffix!r}.")
    with lock_output(path):
        check_output_available(path, overwrite=overwrite)
        yield


@contextmanager
def reserve_output_directory(
    out: StrPath | None,
    names: Sequence[str],
    *,
    overwrite: bool,
    inputs: Sequence[object] = (),
    lock: Path | None = None,
) -> Iterator[StagedFiles | None]:
    """Lock the directory `out`, or only the file `lock`, and replace `names` there with `replace_outputs`."""
    if out is None:
        yield None
        return
    paths = [Path(out) / name for name in names]
    for input_path in (Path(source).expanduser() for source in inputs if isinstance(source, str | Path)):
        for path in paths:
            if input_path.exists() and path.resolve().is_relative_to(input_path.resolve()):
                raise InputError(f"{path}: would change the input {input_path}. Choose another --out.")
    with lock_output(lock or Path(out), is_directory=lock is None):
        check_output_available(*paths, overwrite=overwrite)
        with replace_outputs(Path(out), names) as staged:
            yield staged


def get_cache_directory(name: str) -> Path:
    """Create the subdirectory `name` of `$BADHMP_CACHE`, or else of the user's cache directory."""
    directory = Path(os.environ.get("BADHMP_CACHE") or user_cache_path("badhmp")) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory
