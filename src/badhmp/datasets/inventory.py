"""Classifies the files of a directory or archive that are not read as takes."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from badhmp.datasets.load_report import SkippedFile, SkipReason
from badhmp.formats.file_collection import MAX_FILE_BYTES
from badhmp.formats.read import MOTION_SUFFIXES, get_suffix

_NON_MOTION_SUFFIXES = frozenset(
    {
        *(".md", ".rst", ".pdf", ".doc", ".docx", ".odt", ".rtf", ".tex", ".bib", ".cff", ".pptx"),
        *(".html", ".htm", ".css", ".url", ".ini", ".cfg", ".toml", ".md5", ".sha1", ".sha256", ".lock"),
        *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".svg", ".tif", ".tiff", ".webp", ".heic", ".ico"),
        *(".mp4", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".wav", ".mp3"),
        *(".py", ".pyc", ".ipynb", ".m", ".r", ".js", ".sh", ".bat", ".safetensors", ".onnx", ".asf"),
    }
)
_TEXT_SUFFIXES = frozenset({"", ".txt", ".csv", ".tsv", ".json", ".xml", ".yaml", ".yml", ".log"})
"""Files with these suffixes are classified by their content."""
_DOCUMENT_NAME_PATTERN = re.compile(r"read_?me|licen[cs]e|copying|notice|citation|changelog", re.IGNORECASE)
_SYSTEM_FILE_PATTERN = re.compile(r"(?:^|/)(?:__MACOSX/|\._|Thumbs\.db$)")
_CONTROL_BYTE_PATTERN = re.compile(rb"[\x01-\x08\x0e-\x19]")
_TOKEN_PATTERN = re.compile(rb"(\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)|[A-Za-z\x80-\xff][\w\x80-\xff]*")
_SAMPLE_BYTES = 1 << 18
_MIN_NUMBER_COUNT = 450
"""Fewer numbers are less than nine frames of 17 joints."""
_MIN_NUMBER_FRACTION = 0.2
"""Numbers as a fraction of all tokens. Prose is below it; JSON with a key per coordinate is above it."""


def is_numeric_text(content: bytes) -> bool:
    """Whether `content` has enough numbers to be motion. Ignoring NUL bytes covers UTF-16."""
    tokens = _TOKEN_PATTERN.findall(content[:_SAMPLE_BYTES].replace(b"\0", b""))
    return sum(map(bool, tokens)) >= max(_MIN_NUMBER_COUNT, _MIN_NUMBER_FRACTION * len(tokens))


def is_hidden(relative_name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part != "." for part in relative_name.split("/"))


def get_relative_name(name: str, root: Path) -> str:
    return name.removeprefix(f"{root.absolute().as_posix()}/")


class FileInventory:
    """Pass `select_file` to a `FileCollection`, and call `skip_file` for each yielded file that is not read.

    A file is presumed to contain motion unless its suffix or its content shows otherwise. `auxiliary_paths`
    are read for another purpose, such as `--offsets`.
    """

    def __init__(
        self, root: Path, is_take: Callable[[str], object], auxiliary_paths: Iterable[Path] = ()
    ) -> None:
        self._root, self._is_take = root, is_take
        self._auxiliary_names = {path.absolute().as_posix() for path in auxiliary_paths}
        self._skipped: dict[str, SkippedFile] = {}
        self._directories: set[PurePosixPath] = set()

    def select_file(self, name: str) -> bool:
        """Whether the file's content is needed. Otherwise the file is classified by its name."""
        relative_name, suffix = get_relative_name(name, self._root), get_suffix(name)
        self._directories.update(PurePosixPath(relative_name).parents)
        if name.endswith("/") or name in self._auxiliary_names or _SYSTEM_FILE_PATTERN.search(relative_name):
            return False
        if self._is_take(name):
            return True
        if is_hidden(relative_name):
            if suffix in MOTION_SUFFIXES:
                self._record_file(name, SkipReason.HIDDEN, "is a hidden file, or is in a hidden directory")
        elif suffix in _NON_MOTION_SUFFIXES:
            if suffix != ".asf":
                self._record_file(name, SkipReason.NOT_MOTION, "is not a motion file")
        elif (suffix in _TEXT_SUFFIXES or _is_document(name)) and self._can_read(name):
            return True
        else:
            self._record_file(name, SkipReason.UNSUPPORTED_FORMAT, "is not in a format that is read here")
        return False

    def skip_file(self, name: str, content: bytes, message: str) -> None:
        """`message` explains why the file was not read, and is used if it may contain motion."""
        is_binary = _CONTROL_BYTE_PATTERN.search(content, 0, _SAMPLE_BYTES) and not _is_document(name)
        if is_binary or is_numeric_text(content):
            reason = SkipReason.UNREADABLE if self._is_take(name) else SkipReason.UNSUPPORTED_FORMAT
            self._record_file(name, reason, message)
        else:
            self._record_file(name, SkipReason.NOT_MOTION, "is not a motion file")

    def list_skipped_files(self) -> list[SkippedFile]:
        """Sorted by name. A tar archive also has entries for directories, which are excluded."""
        return [
            file
            for name, file in sorted(self._skipped.items())
            if PurePosixPath(name) not in self._directories
        ]

    def _can_read(self, name: str) -> bool:
        path = Path(name)
        return not self._root.is_dir() or (path.is_file() and path.stat().st_size <= MAX_FILE_BYTES)

    def _record_file(self, name: str, reason: SkipReason, message: str) -> None:
        relative_name = get_relative_name(name, self._root).removeprefix("./")
        self._skipped[relative_name] = SkippedFile(relative_name, reason, message)


def _is_document(name: str) -> bool:
    return bool(_DOCUMENT_NAME_PATTERN.fullmatch(PurePosixPath(name).name.partition(".")[0]))
