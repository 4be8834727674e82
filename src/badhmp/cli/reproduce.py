from typing import Annotated

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command


def reproduce(
    out: options.OutputDirectory,
    h36m: Annotated[
        str | None, Option(metavar="DIR", help="Your copy of Human3.6M. Without it, CMU only.")
    ] = None,
    cmu: Annotated[
        str, Option(metavar="DIR", help="Your copy of the CMU split, or cmu to download it.")
    ] = "cmu",
    preset: options.Preset = "quick",
    tables: Annotated[str, Option(help="The tables to train models for.")] = "I,II,III,IV,V,VI",
    seeds: options.Seeds = 1,
    seed: Annotated[int, Option(help="The first seed.")] = 0,
    steps: options.Steps = None,
    ray: options.Ray = None,
    plan_only: Annotated[
        bool, Option("--plan-only", help="Show the jobs and the time estimate, and stop.")
    ] = False,
    report_only: Annotated[
        bool, Option("--report-only", help="Write the tables from the existing records.")
    ] = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Regenerate the paper's tables and figures."""
    run_command(
        lambda: badhmp.reproduce(
            out=out,
            h36m=h36m,
            cmu=cmu,
            preset=preset,
            tables=tables.split(","),
            seeds=seeds,
            seed=seed,
            steps=steps,
            ray=ray,
            plan_only=plan_only,
            report_only=report_only,
            device=device,
            precision=precision,
            overwrite=overwrite,
            progress=True,
        ),
        _format_result,
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result) -> str:
    if "claims" not in result:
        return "Nothing was trained. Leave out --plan-only to start."
    verdicts = [f"{claim['verdict']:<14} {claim['claim']}" for claim in result["claims"]]
    return "\n".join([*verdicts, "", *result["left_out"], *(f"Wrote {path}" for path in result["files"])])
