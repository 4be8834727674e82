from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, join_escaped_lines, run_command
from badhmp.report.model import format_baseline_warning, format_model_lines, format_scored_joints


@options.add_load_options
def evaluate(
    model: options.AnyModel,
    data: options.TestData = None,
    weights: options.Weights = None,
    description: options.Description = None,
    attack_file: Annotated[
        Path | None, Option(metavar="FILE", help="Also measure BDE under this attack.")
    ] = None,
    validation: options.Validation = False,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Measure clean error, and error under a saved attack."""
    run_command(
        lambda: badhmp.evaluate(
            model=model,
            weights=weights,
            description=description,
            data=data,
            attack_file=attack_file,
            validation=validation,
            device=device,
            precision=precision,
            progress=True,
            **load_keywords,
        ),
        _format_result,
        as_json=json,
    )


def _format_result(result: Result) -> str:
    from badhmp.report.scores import build_error_table, format_data_label
    from badhmp.report.table import to_text

    title = f"Error in mm on {result['windows']:,} windows of {format_data_label(result)}"
    title += ", in the world's frame" * (result["frame"] == "world")
    models, baseline = {result["model"]: result}, result["zero_velocity"]
    action_table = build_error_table(title, models, result["fps"], by_action=True)
    average_table = build_error_table(title, models | {"zero-velocity": baseline}, result["fps"])
    notes = join_escaped_lines(
        *format_model_lines(result),
        format_scored_joints(result),
        *format_baseline_warning(result["cde"]["average"], baseline["cde"]["average"]),
    )
    return f"{to_text(replace(action_table, rows=[*action_table.rows, *average_table.rows]))}\n\n{notes}"
