from pathlib import Path
from typing import Annotated, Any

from typer import Option

import badhmp
from badhmp.cli import options
from badhmp.cli.output import Result, join_escaped_lines, run_command
from badhmp.report.model import format_model_lines
from badhmp.report.table import format_truncated_list
from badhmp.report.trusted import format_trusted_lines


@options.add_load_options
def guard(
    model: options.AnyModel,
    data: Annotated[
        str | None,
        Option(
            "--data",
            metavar="DATA",
            help="Motion that you trust. Required unless MODEL has a saved guard or was trained on builtin.",
        ),
    ] = None,
    weights: options.Weights = None,
    description: options.Description = None,
    guard_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="A saved guard for MODEL, if MODEL is a factory or an ONNX file."),
    ] = None,
    input: Annotated[
        Path | None, Option(metavar="FILE", help="A recording to replay through the guard.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Save the guard as safetensors, with the model if it is a checkpoint."),
    ] = None,
    false_alarms_per_hour: Annotated[
        float | None,
        Option(metavar="RATE", help="The target rate of alarm episodes on motion like the trusted data."),
    ] = None,
    max_deviation_mm: Annotated[
        float | None,
        Option(metavar="MM", help="The limit on each forecast joint's distance from the reference's."),
    ] = None,
    groups: options.Groups = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    precision: options.Precision = "auto",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
    **load_keywords: Any,
) -> None:
    """Calibrate the live guard, replay a recording through it, and save it."""
    run_command(
        lambda: badhmp.guard(
            model=model,
            weights=weights,
            description=description,
            data=data,
            guard_file=guard_file,
            input=input,
            out=out,
            false_alarms_per_hour=false_alarms_per_hour,
            max_deviation_mm=max_deviation_mm,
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


def _format_calibration(result: Result) -> list[str]:
    from badhmp.report.labels import join_limb_labels

    groups = join_limb_labels(result["groups"])
    if result["max_deviation_mm"] is None:
        lines = [
            f"The guard watches every limb{f' and the {groups}' * bool(groups)}. It has no reference, so its "
            "forecast has no bound. Pass --data to recalibrate it."
        ]
    else:
        lines = [
            f"Every forecast joint stays within {result['max_deviation_mm']:g} mm of the reference's.",
            f"The threshold is set for {result['false_alarms_per_hour']:g} false alarms an hour, on "
            f"{result['held_out_seconds']:,.0f} s of held-out motion.",
            *[f"An alarm can also name the {groups}."] * bool(groups),
        ]
    if result["backdoored_limbs"]:
        lines.append(f"The audit found a backdoor on the {join_limb_labels(result['backdoored_limbs'])}.")
    if result["audit_untested"]:
        lines.append(f"The audit could not test the model: {result['audit_untested']}.")
    return lines


def _format_result(result: Result) -> str:
    from badhmp.report.labels import format_limb_label

    lines = _format_calibration(result)
    if flagged := result["flagged"]:
        location = f"in the {format_limb_label(result['limb'])}: {format_truncated_list(flagged, ', ', 10)}"
        lines.append(f"Alarm on {len(flagged):,} of {result['frames']:,} frames, {location}.")
    elif result["input_verdict"]:
        lines.append(f"No alarm on the {result['judged']:,} of {result['frames']:,} frames that were judged.")
    if result.get("imputed_frames"):
        joints = format_truncated_list(list(result["imputed_joints"]), ", ", 10)
        lines.append(f"Missing joints were imputed in {result['imputed_frames']:,} frames: {joints}.")
    if result.get("untested"):
        lines.append(f"The recording is not cleared: {result['untested']}.")
    if "trusted_seconds" in result:
        lines += format_trusted_lines(result)
    lines += format_model_lines(result)
    if result["out"]:
        lines.append(f"Wrote {result['out']}")
    return join_escaped_lines(*lines)
