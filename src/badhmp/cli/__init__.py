"""The command line: parse, call, print. Heavy imports happen inside a command."""

import io
import os
import sys

import typer

from badhmp.cli import (
    audit,
    benchmark,
    data,
    evaluate,
    export,
    forecast,
    guard,
    poison,
    repair,
    reproduce,
    run,
    scan,
    train,
    view,
)

app = typer.Typer(
    help="A backdoor toolkit for 3D human motion prediction.",
    epilog=(
        "Exit status: 0 done or nothing found, 1 suspicious, 2 bad input or could not test, 130 interrupted."
    ),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    scan.scan,
    audit.audit,
    repair.repair,
    guard.guard,
    view.view,
    train.train,
    evaluate.evaluate,
    forecast.forecast,
    export.export,
    poison.poison,
    reproduce.reproduce,
    benchmark.benchmark,
):
    app.command()(command)
app.add_typer(data.app, name="data")


def main() -> None:
    # OpenMP's threads spin for milliseconds while they wait, which on a busy machine slows training 50-fold.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if isinstance(sys.stdout, io.TextIOWrapper):  # For Typer's help and plug-ins' output, as on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="badhmp")
