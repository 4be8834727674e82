from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, format_report, run_command


@options.add_load_options
def scan(
    data: options.DataArgument = "builtin",
    out: options.FindingsDirectory = None,
    method: Annotated[
        str, Option(help="campaigns, the baselines spectral and clustering, or a plug-in.")
    ] = "campaigns",
    groups: options.Groups = None,
    description: options.DataDescription = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Find poisoned samples in every split of the data, and write a cleaned copy."""
    run_command(
        lambda: badhmp.scan(
            data=data,
            out=out,
            method=method,
            groups=groups,
            description=description,
            seed=seed,
            device=device,
            overwrite=overwrite,
            progress=True,
            **load_keywords,
        ),
        lambda result: _format_result(result, out),
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result, output_directory: Path | None) -> str:
    from badhmp.report import scan as report

    return format_report(
        report, result, result.get("cleaned"), output_directory and output_directory / "report.html"
    )
