from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command


@options.add_load_options
def view(
    data: options.DataArgument = "builtin",
    out: Annotated[Path, Option(metavar="FILE", help="An .html page, or a .gif of the first scene.")] = Path(
        "view.html"
    ),
    take: Annotated[str | None, Option(help="Only the takes whose name contains this text.")] = None,
    start: Annotated[float, Option(help="The start time in each take, in seconds.")] = 0.0,
    window: Annotated[
        int | None, Option(help="The index of a training window to show, as scan reports it.")
    ] = None,
    model: Annotated[
        str | None, Option("--model", metavar="MODEL", help="Overlay this model's forecast on the recording.")
    ] = None,
    attack_file: Annotated[
        Path | None, Option(metavar="FILE", help="Overlay this attack on clean windows.")
    ] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Watch motion in 3D."""
    run_command(
        lambda: badhmp.view(
            data=data,
            out=out,
            take=take,
            start=start,
            window=window,
            model=model,
            attack_file=attack_file,
            device=device,
            overwrite=overwrite,
            progress=True,
            **load_keywords,
        ),
        _format_result,
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result) -> str:
    return "\n".join([*result["left_out"], f"Wrote {result['out']}"])
