"""The CMU download, against a server on the loopback interface."""

import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

import badhmp
from badhmp.datasets import benchmarks, download
from tests.conftest import write_benchmark


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if server.rejections:
            status, retry_after = server.rejections.pop(0)
            self.send_response(status)
            if retry_after is not None:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            return
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.supports_ranges else 0
        server.requests.append((self.path, start))
        body = server.files[self.path[1:]][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.max_body_bytes])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    directory = write_benchmark(tmp_path / "origin", name_filter="soccer")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {
            path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*.txt")
        }
        server.requests, server.max_body_bytes, server.supports_ranges = [], None, True
        server.rejections = []
        hashes = {name: download.compute_blob_hash(content) for name, content in server.files.items()}
        monkeypatch.setattr(download, "read_cmu_hashes", lambda: hashes)
        monkeypatch.setattr(download, "CMU_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("BADHMP_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_pinned_hashes_are_git_blob_hashes_of_every_take():
    assert download.compute_blob_hash(b"") == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
    assert set(download.read_cmu_hashes()) == {f"{name}.txt" for name in benchmarks.CMU.takes}


def test_each_file_is_requested_once(server, tmp_path, command):
    assert (
        command.run_json("data", "info", "cmu")["data_hash"]
        == badhmp.load_dataset(tmp_path / "origin").digest
    )
    command.run_json("data", "fetch", "cmu")
    assert len(server.requests) == len(server.files)


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_interrupted_download_resumes(server, tmp_path, command, supports_ranges):
    server.max_body_bytes = 1000
    assert "again to resume" in command.run_failing("data", "fetch", "cmu")
    assert not list((tmp_path / "cache").rglob("*.txt"))
    server.requests, server.max_body_bytes, server.supports_ranges = [], None, supports_ranges
    command.run_json("data", "fetch", "cmu")
    assert server.requests[0][1] == (3000 if supports_ranges else 0)
    assert all(
        (tmp_path / "cache/cmu" / name).read_bytes() == content for name, content in server.files.items()
    )


def test_file_with_hash_mismatch_is_deleted(server, tmp_path, command):
    server.files = dict.fromkeys(server.files, b"1,2,3")
    assert "hash" in command.run_failing("data", "fetch", "cmu")
    assert not list((tmp_path / "cache").rglob("*.txt*"))


MOCK_TIME = 1_800_000_000


@pytest.fixture
def delays(monkeypatch):
    """The arguments of `time.sleep` in the download, whose clock is fixed at `MOCK_TIME`."""
    delays = []
    monkeypatch.setattr(
        download, "time", SimpleNamespace(sleep=delays.append, time=lambda: MOCK_TIME), raising=False
    )
    return delays


@pytest.mark.parametrize(
    ("rejections", "expected_delays"),
    [
        ([(429, "7"), (503, "11")], [7, 11]),
        ([(503, formatdate(MOCK_TIME + 30, usegmt=True))], [30]),
        ([(503, time.asctime(time.gmtime(MOCK_TIME + 30)))], [30]),
        ([(503, formatdate(MOCK_TIME - 30, usegmt=True))], [0]),
        ([(429, None), (503, "soon")], [1, 2]),
    ],
)
def test_retry_delay_follows_retry_after_or_exponential_backoff(server, delays, rejections, expected_delays):
    server.rejections = list(rejections)
    directory = download.fetch_cmu()
    assert delays == expected_delays
    assert len(list(directory.rglob("*.txt"))) == len(server.files)


def test_a_long_retry_after_is_reported_without_another_request(server, delays, command):
    server.rejections = [(429, "3600")]
    assert "Retry-After asks for a delay of 60 min" in command.run_failing("data", "fetch", "cmu")
    assert (delays, server.requests) == ([], [])


def test_connection_error_names_the_cache_directory(server, tmp_path, command):
    server.shutdown()
    server.server_close()
    assert f"into {tmp_path / 'cache' / 'cmu'}" in command.run_failing("data", "info", "cmu")
