"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

ProgressCallback = Callable[[float, str], None]
"""Takes the completed amount, in the units of `total`, and a label for the current task."""

_LOG_INTERVAL_SECONDS = 15


def escape_text(text: str, stream: IO[str]) -> str:
    """Backslash-escape what `stream` cannot encode, and every unprintable character except the newline."""
    printable = "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    return printable.encode(encoding, "backslashreplace").decode(encoding)


def print_text(text: str, stream: IO[str]) -> None:
    """Print text that may contain users' file, action or plug-in names."""
    print(escape_text(text, stream), file=stream, flush=True)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextmanager
def track_progress(total: float, *, show: bool) -> Iterator[ProgressCallback]:
    if not show:
        yield lambda completed, label: None
    elif sys.stderr.isatty():
        yield from _show_bar(total)
    else:
        yield _create_log_callback(total)


def _show_bar(total: float) -> Iterator[ProgressCallback]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        tasks: list[progress.TaskID] = []

        def report_progress(completed: float, label: str) -> None:
            label = escape_text(label, bar.console.file)
            # The task starts at the first report, so that resumed work does not count as speed.
            if not tasks:
                tasks.append(bar.add_task(label, total=total, completed=int(completed)))
            bar.update(tasks[0], completed=completed, description=label)

        yield report_progress


def _create_log_callback(total: float) -> ProgressCallback:
    log_entries: list[tuple[float, float]] = []

    def report_progress(completed: float, label: str) -> None:
        current_time = time.monotonic()
        if log_entries and current_time - log_entries[-1][0] < _LOG_INTERVAL_SECONDS:
            return
        line = f"{label}: {completed / total:.0%}"
        first_time, first_completed = log_entries[0] if log_entries else (current_time, completed)
        if completed > first_completed:
            remaining_seconds = (
                (total - completed) * (current_time - first_time) / (completed - first_completed)
            )
            line += f", {format_duration(remaining_seconds)} left"
        log_entries.append((current_time, completed))
        print_text(line, sys.stderr)

    return report_progress
