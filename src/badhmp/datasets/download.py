"""Downloads the CMU benchmark split from a pinned commit of a public copy."""

import hashlib
import json
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from badhmp import files, progress
from badhmp.errors import BadHMPError

if TYPE_CHECKING:
    import httpx

CMU_URL = "https://raw.githubusercontent.com/qil1/AFANAT/e9cefc7ed01ad8caa10d08f3d92a54d2e1e71fee/data/cmu"
_MAX_BYTES = 32 << 20
_MAX_ATTEMPTS = 3
_MAX_RETRY_DELAY_SECONDS = 120


def read_cmu_hashes() -> dict[str, str]:
    """Each file's path in the split, and its Git blob hash."""
    hashes: dict[str, str] = json.loads(
        resources.files("badhmp.datasets").joinpath("cmu_hashes.json").read_text()
    )
    return hashes


def compute_blob_hash(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def fetch_cmu(*, url: str | None = None, show_progress: bool = False) -> Path:
    """Download the missing files of the split, and return its cache directory."""
    directory = files.get_cache_directory("cmu")
    fetch_files(url or CMU_URL, read_cmu_hashes(), directory, show_progress=show_progress)
    return directory


def fetch_files(url: str, hashes: Mapping[str, str], directory: Path, *, show_progress: bool = False) -> None:
    """A file gets its final name only after its hash is verified, so existing files need no request."""
    if all((directory / name).exists() for name in hashes):
        return
    import httpx
    from filelock import FileLock

    # A byte range of a compressed response would not be a range of the file.
    client = httpx.Client(headers={"Accept-Encoding": "identity"}, follow_redirects=True, timeout=20)
    with (
        FileLock(directory / ".lock"),
        client,
        progress.track_progress(len(hashes), show=show_progress) as report_progress,
    ):
        for completed_count, (name, expected_hash) in enumerate(hashes.items()):
            if (directory / name).exists():
                continue
            report_progress(completed_count, "downloading CMU")
            if error_message := _fetch_file(
                client, f"{url.rstrip('/')}/{name}", directory / name, expected_hash
            ):
                raise BadHMPError(
                    f"could not download {name}: {error_message}. Run the command again to resume, or copy "
                    f"the directories train and test from {url} into {directory}, or pass the path of a "
                    "local copy."
                )
        report_progress(len(hashes), "downloading CMU")


def _get_retry_delay(response: "httpx.Response", attempt: int) -> float:
    """Seconds before the next request: `Retry-After` (RFC 9110, section 10.2.3), or exponential backoff."""
    retry_after = response.headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    try:
        date = parsedate_to_datetime(retry_after)
    except (ValueError, OverflowError):
        return 2.0**attempt if response.status_code == 429 or response.is_server_error else 0.0
    return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())


def _fetch_file(client: "httpx.Client", url: str, path: Path, expected_hash: str) -> str | None:
    """Return the error message of the last attempt, or None on success."""
    import httpx

    partial_path = path.with_name(f"{path.name}.part")
    partial_path.parent.mkdir(parents=True, exist_ok=True)
    error_message = None
    for attempt in range(_MAX_ATTEMPTS):
        try:
            _resume_download(client, url, partial_path)
        except httpx.HTTPError as error:
            error_message = (str(error) or type(error).__name__).splitlines()[0]
            if isinstance(error, httpx.HTTPStatusError) and attempt + 1 < _MAX_ATTEMPTS:
                delay = _get_retry_delay(error.response, attempt)
                if delay > _MAX_RETRY_DELAY_SECONDS:
                    return f"the server's Retry-After asks for a delay of {progress.format_duration(delay)}"
                time.sleep(delay)
            continue
        if (actual_hash := compute_blob_hash(partial_path.read_bytes())) == expected_hash:
            partial_path.replace(path)
            return None
        partial_path.unlink()
        error_message = f"its Git blob hash is {actual_hash}, expected {expected_hash}"
    return error_message


def _resume_download(client: "httpx.Client", url: str, partial_path: Path) -> None:
    offset = partial_path.stat().st_size if partial_path.exists() else 0
    with client.stream("GET", url, headers={"Range": f"bytes={offset}-"} if offset else {}) as response:
        if offset and response.status_code == 416:
            return
        response.raise_for_status()
        with partial_path.open("ab" if response.status_code == 206 else "wb") as stream:
            for chunk in response.iter_bytes():
                stream.write(chunk)
                if stream.tell() > _MAX_BYTES:
                    return
