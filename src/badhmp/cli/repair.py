from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, format_report, run_command


@options.add_load_options
def repair(
    model: options.AnyModel,
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="The new checkpoint, or a module's weights. The report is written next to it.",
        ),
    ],
    data: options.TrustedData = None,
    weights: options.Weights = None,
    description: options.Description = None,
    method: Annotated[
        str,
        Option(help="unlearning, the baselines fine-tuning, fine-pruning and sharpness-aware, or a plug-in."),
    ] = "unlearning",
    groups: options.Groups = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Remove a backdoor from any model, and audit the result."""
    run_command(
        lambda: badhmp.repair(
            model=model,
            weights=weights,
            description=description,
            out=out,
            data=data,
            method=method,
            groups=groups,
            seed=seed,
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=True,
            **load_keywords,
        ),
        _format_result,
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result) -> str:
    from badhmp.report import repair as report

    return format_report(report, result, result["out"], result["report"], notes=report.format_notes(result))
