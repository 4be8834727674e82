from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, format_report, run_command


@options.add_load_options
def audit(
    model: options.AnyModel,
    data: options.TrustedData = None,
    weights: options.Weights = None,
    description: options.Description = None,
    out: options.FindingsDirectory = None,
    method: Annotated[str, Option(help="trigger-search, gradient-free, or a plug-in.")] = "trigger-search",
    max_seconds: Annotated[
        float, Option(help="The timeout, after which the verdict is could-not-test.")
    ] = 3600,
    groups: options.Groups = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Find a backdoor in a model."""
    run_command(
        lambda: badhmp.audit(
            model=model,
            weights=weights,
            description=description,
            data=data,
            out=out,
            method=method,
            max_seconds=max_seconds,
            groups=groups,
            seed=seed,
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=True,
            **load_keywords,
        ),
        lambda result: _format_result(result, out),
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result, output_directory: Path | None) -> str:
    from badhmp.report import audit as report
    from badhmp.report.model import format_model_lines
    from badhmp.report.trusted import format_trusted_lines

    return format_report(
        report,
        result,
        output_directory and output_directory / "report.html",
        notes=[*format_trusted_lines(result), *format_model_lines(result)],
    )
