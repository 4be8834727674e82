from typing import Annotated, Any

from typer import Argument

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, join_escaped_lines, run_command
from badhmp.report.model import format_model_lines


@options.add_load_options
def forecast(
    model: options.AnyModel,
    file: Annotated[str, Argument(metavar="FILE", help="The recording whose last frames are the history.")],
    out: options.NpzOutput,
    weights: options.Weights = None,
    description: options.Description = None,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Forecast the motion after a recording, in the recording's units and axes."""
    run_command(
        lambda: badhmp.forecast(
            model=model,
            weights=weights,
            description=description,
            file=file,
            out=out,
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
    summary = f"{result['out']}: {len(result['positions'])} frames at {result['fps']:g} a second."
    return join_escaped_lines(summary, *format_model_lines(result))
