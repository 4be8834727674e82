from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command


@options.add_load_options
def train(
    out: Annotated[Path, Option(metavar="FILE", help="The checkpoint to write, a .safetensors file.")],
    data: options.DataArgument = "builtin",
    model: options.Model = "ltd",
    description: options.Description = None,
    preset: options.Preset = "quick",
    epochs: options.Epochs = None,
    steps: options.Steps = None,
    learning_rate: options.LearningRate = None,
    validation: options.Validation = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Train one model."""
    run_command(
        lambda: badhmp.train(
            out=out,
            data=data,
            model=model,
            description=description,
            preset=preset,
            epochs=epochs,
            steps=steps,
            learning_rate=learning_rate,
            validation=validation,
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
    from badhmp.report.scores import format_data_label, format_model_label

    throughput = result["windows_per_second"]
    throughput_clause = f" at {throughput:,.0f} windows a second" if throughput else ""
    model_label = f"{format_model_label(result['model'])} after {result['steps']:,} steps"
    return f"{result['out']}: {model_label} on {format_data_label(result)}{throughput_clause}."
