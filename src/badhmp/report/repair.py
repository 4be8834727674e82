"""The result of a repair, as text and as a page."""

from collections.abc import Mapping
from typing import Any

from badhmp.defences.audit.findings import Audit
from badhmp.predictors import Predictor
from badhmp.report.audit import format_score_note
from badhmp.report.charts import plot_error_by_horizon
from badhmp.report.labels import format_limb_label, get_group_noun
from badhmp.report.model import format_baseline_warning, format_model_lines, format_scored_joints
from badhmp.report.page import Page, select_provenance
from badhmp.report.scenes import Scene, build_comparison_scene, replace_future
from badhmp.report.table import TextTable
from badhmp.report.trusted import format_trusted_lines


def _get_cde_curves(result: Mapping[str, Any]) -> dict[str, list[float]]:
    return {
        "before repair": result["cde"]["before"]["average"],
        "after repair": result["cde"]["after"]["average"],
        "zero-velocity": result["zero_velocity"]["cde"]["average"],
    }


def _format_audit_summary(result: Mapping[str, Any]) -> str:
    before = result["before"]
    if result["limb"]:
        return f"The audit finds a backdoor on the {format_limb_label(result['limb'])} of the new model."
    if result["untested"] not in (None, result["degraded"]):
        return f"The new model could not be audited: {result['untested']}."
    if limb := before["limb"]:
        return f"The audit no longer finds the backdoor on the {format_limb_label(limb)}, or any other."
    if reason := before["untested"]:
        return f"The audit finds no backdoor in the new model. It could not test the original: {reason}."
    return "The audit finds no backdoor, before or after."


def format_summary(result: Mapping[str, Any]) -> str:
    cde_before, cde_after, cde_baseline = _get_cde_curves(result).values()
    warning = f"The repair lost too much accuracy: {result['degraded']}. "
    return (
        f"{warning if result['degraded'] else ''}{_format_audit_summary(result)} "
        f"The clean error at {len(cde_after) * 1000 / result['fps']:.0f} ms went from "
        f"{cde_before[-1]:.1f} to {cde_after[-1]:.1f} mm, on the {result['scored_on']} windows. "
        f"Repeating the last frame gives {cde_baseline[-1]:.1f} mm."
    )


def _format_output(result: Mapping[str, Any]) -> str:
    kept_count = result["kept_weight_count"]
    if result["out_kind"] == "checkpoint":
        network = "the model's network, trained further" if kept_count is None else "a new built-in network"
        return f"Output: a checkpoint of {network}. badhmp export converts it to ONNX."
    if kept_count is None:
        return "Output: the module's state dictionary, trained further."
    kept = (
        f" Its {kept_count:,} frozen weights and constant buffer values were kept, and could hold a backdoor."
    )
    return (
        f"Output: the module's state dictionary, trained from a new initialization.{kept * bool(kept_count)}"
    )


def _format_trusted_error(errors: Mapping[str, Any]) -> str:
    role = "did not learn from" if errors["held_out"] else "learned from"
    return (
        f"Mean error on {errors['windows']:,} trusted windows that the repair {role}: "
        f"{errors['before']:.1f} mm before, {errors['after']:.1f} mm after, "
        f"and {errors['zero_velocity']:.1f} mm for repeating the last frame."
    )


def format_notes(result: Mapping[str, Any]) -> list[str]:
    cde_before, cde_after, cde_baseline = _get_cde_curves(result).values()
    # The warning suggests a wrong description, which is not the cause if only the new model is worse.
    is_baseline_better = bool(format_baseline_warning(cde_before, cde_baseline))
    return [
        *format_trusted_lines(result),
        _format_trusted_error(result["trusted_error"]),
        _format_output(result),
        *format_model_lines(result),
        format_scored_joints(result),
        *(format_baseline_warning(cde_after, cde_baseline) if is_baseline_better else ()),
    ]


def format_recommendation(result: Mapping[str, Any]) -> str:
    if result["limb"] or result["degraded"]:
        return (
            "Do not deploy it yet. Repair again with more trusted motion, "
            "or retrain on data that scan has cleaned."
        )
    if result["untested"]:
        return (
            "The new model is written, but not verified. Fix what is named above, and run badhmp audit on it."
        )
    return "Check its error on motion of your own with badhmp evaluate, and run it behind badhmp guard."


def build_text_tables(result: Mapping[str, Any]) -> list[TextTable]:
    rows = [
        {
            get_group_noun(result["scores"]): format_limb_label(limb),
            "score before": f"{result['before']['scores'][limb]:.2f}",
            "score after": f"{score:.2f}",
        }
        for limb, score in result["scores"].items()
        if limb in result["before"]["scores"]
    ]
    return [TextTable("The audit before and after", rows, format_score_note(result))]


def render_repair_page(
    result: Mapping[str, Any], initial_audit: Audit, repaired: Predictor, clean_scene: Scene
) -> str:
    scenes, layout = [], repaired.layout
    for suspect in initial_audit.backdoors:
        repaired_window = replace_future(suspect.window, repaired.forecast(suspect.window[: layout.history]))
        windows = {"before repair": suspect.window, "after repair": repaired_window}
        title = f"Forecasts under the trigger that the audit found for the {format_limb_label(suspect.limb)}"
        scenes.append(build_comparison_scene(title, layout, windows, suspect.limb))
    errors = {"cde": _get_cde_curves(result)}
    return Page(
        f"Repair of {result['model']}",
        format_summary(result),
        format_recommendation(result),
        result["verdict"],
        notes=format_notes(result),
        scenes=[*scenes, clean_scene],
        text_tables=build_text_tables(result),
        figures=[
            plot_error_by_horizon(
                errors, result["fps"], "The closer the lines before and after, the less the repair cost."
            )
        ],
        settings=select_provenance(result),
    ).render_html()
