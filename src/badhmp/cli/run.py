from pathlib import Path
from typing import Any

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, run_command


@options.add_load_options
def run(
    out: options.OutputDirectory,
    data: options.Data = "builtin",
    model: options.Model = "ltd",
    description: options.Description = None,
    preset: options.Preset = "quick",
    attack: options.Attack = "badhmp",
    source: options.Source = None,
    target_source: options.TargetSource = None,
    limb: options.Limb = "left_arm",
    ratio: options.Ratio = 0.1,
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
    """Poison, train a benign and a victim model, and report."""
    run_command(
        lambda: badhmp.run(
            out=out,
            data=data,
            model=model,
            description=description,
            preset=preset,
            attack=attack,
            source=source,
            target_source=target_source,
            limb=limb,
            ratio=ratio,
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
        lambda result: _format_result(result, out),
        as_json=json,
        output_path=out,
    )


def _format_result(result: Result, output_directory: Path) -> str:
    from badhmp.report.run import build_run_tables, format_summary
    from badhmp.report.table import escape_unprintable, to_text

    return "\n\n".join(
        [
            *map(to_text, build_run_tables(result)[:-1]),
            escape_unprintable(format_summary(result)),
            f"Report: {output_directory / 'report.html'}",
        ]
    )
