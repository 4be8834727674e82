from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command
from badhmp.report.table import TextTable, format_text_table


@options.add_load_options
def benchmark(
    out: options.OutputDirectory,
    data: options.Data = "builtin",
    model: options.Model = "ltd",
    description: options.Description = None,
    preset: options.Preset = "quick",
    attacks: Annotated[
        str, Option(help="Comma-separated names, or TRIGGER+TARGET. none is no attack. [default: all names]")
    ] = "",
    defences: Annotated[str, Option(help="Comma-separated names. [default: all]")] = "",
    limb: options.Limb = "left_arm",
    ratio: options.Ratio = 0.1,
    noise: Annotated[float, Option(help="Joint noise in mm, added to the scanners' input.")] = 0.0,
    trusted_seconds: Annotated[
        float, Option(help="Duration of the held-out motion that a defence of a model gets.")
    ] = 300.0,
    steps: options.Steps = None,
    seeds: options.Seeds = 1,
    validation: options.Validation = False,
    ray: options.Ray = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Recompute the requested cells and their models.")
    ] = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Run every attack against every defence."""
    run_command(
        lambda: badhmp.benchmark(
            out=out,
            data=data,
            model=model,
            description=description,
            preset=preset,
            attacks=attacks.replace(",", " ").split(),
            defences=defences.replace(",", " ").split(),
            limb=limb,
            ratio=ratio,
            noise=noise,
            trusted_seconds=trusted_seconds,
            steps=steps,
            seeds=seeds,
            validation=validation,
            ray=ray,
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
    tables = [format_text_table(TextTable(*table)) for table in result["tables"].items()]
    lines = [f"Wrote {path}" for path in result["files"]]
    if superseded_count := result["superseded"]:
        lines.insert(0, f"Superseded records, which the tables omit: {superseded_count:,}.")
    return "\n\n".join([*tables, "\n".join(lines)])
