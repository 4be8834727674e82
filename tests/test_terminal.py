"""What the command line prints, and its exit status when printing fails."""

import io
import os
import subprocess
import sys
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

import badhmp
from badhmp import progress

CLEAR_SCREEN = "\r\x1b[2J\x9b2J"
ESCAPED_CLEAR_SCREEN = r"\r\x1b[2J\x9b2J"

# `data fetch` prints the directory that its function returns, so no slow import is needed.
_PRINT_DIRECTORY_SCRIPT = """
import badhmp.cli
badhmp.data_fetch = lambda **_: {"files": 1, "folder": "\\u0434\\u0430"}
badhmp.cli.main()
"""


def run_process(stdout, **environment):
    arguments = [sys.executable, "-c", _PRINT_DIRECTORY_SCRIPT, "data", "fetch"]
    return subprocess.run(arguments, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | environment)


def test_a_name_outside_the_output_encoding_is_escaped():
    process = run_process(subprocess.PIPE, PYTHONIOENCODING="cp1252")
    assert (process.returncode, process.stdout) == (0, b"1 files are in \\u0434\\u0430\n")


def test_a_closed_pipe_exits_with_status_2():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "wb") as stream:
        process = run_process(stream)
    assert process.returncode == 2
    assert process.stderr == b"error: could not write the result to standard output.\n"


@pytest.mark.parametrize("function", [lambda **_: {}, lambda **_: sys.exit(1)], ids=["formatting", "exit"])
def test_no_failure_exits_with_status_1(command, monkeypatch, function):
    monkeypatch.setattr(badhmp, "data_fetch", function)
    assert "Traceback" in command.run_failing("data", "fetch")


def test_control_characters_in_paths_are_escaped(tiny, tmp_path, command):
    path = tmp_path / f"{CLEAR_SCREEN}.safetensors"
    result = command("train", "--out", path)
    assert result.exit_code == 0
    for text in (result.stdout, result.stderr, command.run_failing("train", "--seed", 1, "--out", path)):
        assert ESCAPED_CLEAR_SCREEN in text
        assert text.replace("\n", "").isprintable()


def test_control_characters_in_warnings_and_tracebacks_are_escaped(command, monkeypatch):
    def warn_and_raise(**_):
        warnings.warn(CLEAR_SCREEN, stacklevel=1)
        raise RuntimeError(CLEAR_SCREEN)

    monkeypatch.setattr(badhmp, "data_fetch", warn_and_raise)
    stderr = command("data", "fetch").stderr
    assert f"warning: {ESCAPED_CLEAR_SCREEN}" in stderr
    assert f"RuntimeError: {ESCAPED_CLEAR_SCREEN}" in stderr


def test_control_characters_in_the_progress_bar_are_escaped(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress.track_progress(1, show=True) as report_progress:
        report_progress(1, CLEAR_SCREEN)
    assert ESCAPED_CLEAR_SCREEN in terminal.getvalue()


@given(st.text(st.characters()), st.sampled_from(["ascii", "cp1252", "utf-8"]))
def test_any_text_is_printable_in_any_encoding(text, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, newline="")
    progress.print_text(text, stream)
    printed = stream.buffer.getvalue().decode(encoding)
    assert printed.replace("\n", "").isprintable()
    if encoding == "utf-8" and text.isprintable():
        assert printed == f"{text}\n"
