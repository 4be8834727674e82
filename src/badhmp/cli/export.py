from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command


def export(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A checkpoint (badhmp's or the authors'), or package.module:factory."),
    ],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The output file.")],
    weights: options.Weights = None,
    description: options.Description = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a model as ONNX, for deployment."""
    run_command(
        lambda: badhmp.export(
            model=model, weights=weights, description=description, out=out, overwrite=overwrite, progress=True
        ),
        _format_result,
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result) -> str:
    summary = f"{result['out']}: within {result['difference_mm']:.4f} mm of the model."
    if "description" in result:
        summary += f"\nWrote {result['description']}"
    if not result["guard_omitted"]:
        return summary
    return f"{summary}\nONNX cannot hold the guard. Keep MODEL, and call badhmp.load_guard(MODEL, ONNX_FILE)."
