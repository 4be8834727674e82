"""The sentences that identify the model of a result, and compare it with the last-frame baseline."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from badhmp.report.table import format_truncated_list

_HASH_SUBJECTS = {"file": "its file", "module": "its weights", "factory": "its weights"}
_MAX_LISTED_JOINT_COUNT = 40


def _format_identity(result: Mapping[str, Any]) -> str:
    source = result["weights_source"]
    if result["model_hash"]:
        weights = f"SHA-256 of {_HASH_SUBJECTS[source]}: {result['model_hash']}."
    elif source == "none":
        weights = "It has no weights that badhmp can read, and so no hash."
    else:
        weights = "Its state is not all dense tensors, so it has no hash."
    factory_note = " No --weights was given: these are the weights that the factory returned."
    return f"Model: {result['model']}. {weights}{factory_note * (source == 'factory')}"


def _format_input(result: Mapping[str, Any]) -> str:
    model_input, device = result["model_input"], result["device"]
    units = model_input["units"]
    return (
        f"Input: {model_input['history']} frames of {len(model_input['joint_names'])} joints at "
        f"{model_input['fps']:g} fps, in {units if isinstance(units, str) else f'units of {units:g} mm'}, "
        f"{model_input['up']} up, {'with' if model_input['root'] == 'world' else 'without'} root motion"
        + (f", as {model_input['input_layout']}" if "input_layout" in model_input else "")
        + f". Device: {device['name']}, {device['precision']}."
    )


def format_model_lines(result: Mapping[str, Any]) -> list[str]:
    lines = [_format_identity(result), _format_input(result)]
    if "repaired_hash" in result:
        lines.insert(1, f"SHA-256 of the repaired file: {result['repaired_hash']}.")
    return lines


def format_scored_joints(result: Mapping[str, Any]) -> str:
    joint_names = result["joint_names"]
    return (
        f"Scored: {result['windows']:,} windows, on {len(joint_names)} joints "
        f"({format_truncated_list(joint_names, ', ', _MAX_LISTED_JOINT_COUNT)})."
    )


def format_baseline_warning(errors: Sequence[float], baseline_errors: Sequence[float]) -> list[str]:
    """One line if the mean of `errors` over the future frames is above the baseline's, or else none."""
    if (error := fmean(errors)) <= (baseline_error := fmean(baseline_errors)):
        return []
    return [
        f"The model is worse than repeating the last frame: {error:.1f} mm against {baseline_error:.1f} mm, "
        "averaged over the future frames. If it expects another input than the one stated, describe that "
        "with badhmp.wrap or --description. --units, --up and --fps describe only the data's files."
    ]
