"""Calling a public function, and printing its result or its error."""

import json
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import typer

import badhmp
from badhmp.progress import print_text
from badhmp.report.table import TextTable, escape_unprintable, format_text_table

Result = dict[str, Any]

_EXIT_STATUSES = {"suspicious": 1, "could-not-test": 2}


def _try_print(text: str, stream: IO[str]) -> bool:
    """Return False if `stream` is a closed pipe or is on a full disk."""
    try:
        print_text(text, stream)
    except OSError:
        # Otherwise the interpreter flushes the buffer again on exit, and replaces the exit status with 120.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    return True


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    _try_print(f"warning: {message}", sys.stderr)


def _format_error(error: BaseException, output_path: Path | None) -> str:
    notes = getattr(error, "__notes__", [])
    if isinstance(error, KeyboardInterrupt):
        return " ".join(["Interrupted. Nothing is lost: run the same command again.", *notes])
    if isinstance(error, OSError) and error.strerror:
        return " ".join([f"{error.filename or output_path or 'badhmp'}: {error.strerror}.", *notes])
    if isinstance(error, badhmp.BadHMPError | OSError | MemoryError):
        return " ".join([str(error) or "out of memory.", *notes])
    return "".join(traceback.format_exception(error)).rstrip()


def run_command(
    call_function: Callable[[], Result],
    format_result: Callable[[Result], str],
    *,
    as_json: bool,
    output_path: Path | None = None,
) -> None:
    """`call_function` looks up the public function too, so that an interrupt during its import is handled.

    Every failure exits with status 2. Python's and Typer's default is 1, which here means suspicious.
    An `OSError` without a file name is attributed to `output_path`.
    """
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            result = call_function()
        text = json.dumps(result) if as_json else format_result(result)
    except KeyboardInterrupt as error:
        _try_print(_format_error(error, output_path), sys.stderr)
        raise typer.Exit(130) from None
    except BaseException as error:  # Includes a plug-in's SystemExit and a Rust extension's PanicException.
        message = _format_error(error, output_path)
        _try_print(f"error: {message}", sys.stderr)
        if as_json:
            _try_print(json.dumps({"error": message}), sys.stdout)
        raise typer.Exit(2) from None
    if not _try_print(text, sys.stdout):
        _try_print("error: could not write the result to standard output.", sys.stderr)
        raise typer.Exit(2)
    raise typer.Exit(_EXIT_STATUSES.get(result.get("verdict") or "", 0))


def join_escaped_lines(*lines: str) -> str:
    return "\n".join(map(escape_unprintable, lines))


class ReportModule(Protocol):
    """A module of `badhmp.report` for the result of one defence."""

    def format_summary(self, result: Result) -> str: ...

    def build_text_tables(self, result: Result) -> Sequence[TextTable]: ...

    def format_recommendation(self, result: Result) -> str: ...


def format_report(
    report: ReportModule, result: Result, *output_paths: Path | str | None, notes: Sequence[str] = ()
) -> str:
    summary = join_escaped_lines(report.format_summary(result), *notes)
    tables = [format_text_table(table) for table in report.build_text_tables(result) if table.rows]
    path_lines = [f"Wrote {escape_unprintable(str(path))}" for path in output_paths if path]
    return "\n\n".join([summary, *tables, "\n".join([report.format_recommendation(result), *path_lines])])
