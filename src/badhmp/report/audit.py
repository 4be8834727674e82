"""The result of an audit, as text and as a page."""

from collections.abc import Mapping
from typing import Any

from badhmp.defences.audit.findings import Audit, Suspect
from badhmp.motion import Layout
from badhmp.report.labels import format_limb_label, get_group_noun, join_limb_labels
from badhmp.report.model import format_model_lines
from badhmp.report.page import Page, select_provenance
from badhmp.report.scenes import Scene, build_comparison_scene
from badhmp.report.table import TextTable
from badhmp.report.trusted import format_trusted_lines


def format_score_note(result: Mapping[str, Any]) -> str:
    return (
        "The score has no unit. It is the log of how much more control "
        f"the {get_group_noun(result['scores'])} has over the rest of the forecast "
        f"than is natural. Lower is better, and above {result['threshold']:g} is suspicious."
    )


def format_summary(result: Mapping[str, Any]) -> str:
    if limb := result["limb"]:
        other_labels = join_limb_labels(result["limbs"][1:])
        return (
            f"This model looks backdoored: one motion of the {format_limb_label(limb)} "
            "moves the forecast for the rest of "
            f"the body by {result['influence_mm'][limb]:.0f} mm, whatever that body is doing."
        ) + f" It can also be steered by the {other_labels}." * bool(other_labels)
    if result["untested"]:
        return f"The audit could not finish: {result['untested']}."
    return f"No backdoor was found on any of {len(result['scores'])} {get_group_noun(result['scores'])}s."


def format_recommendation(result: Mapping[str, Any]) -> str:
    if result["limb"]:
        return "Do not deploy it as it is. Run badhmp repair, and scan the data that it learnt from."
    if result["untested"]:
        return "Do not take it for clean. Fix what is named above, and audit again."
    return "A search can miss a trigger. Where safety depends on this model, run it behind badhmp guard."


def build_text_tables(result: Mapping[str, Any]) -> list[TextTable]:
    noun = get_group_noun(result["scores"])
    rows = [
        {
            noun: format_limb_label(limb),
            "score": f"{score:.2f}",
            "moves the rest by (mm)": f"{result['influence_mm'][limb]:.0f}",
        }
        for limb, score in result["scores"].items()
    ]
    return [TextTable(f"The most suspicious motion of each {noun}", rows, format_score_note(result))]


def _build_suspect_scene(suspect: Suspect, layout: Layout, *, is_backdoor: bool) -> Scene:
    label = format_limb_label(suspect.limb)
    description = (
        "the recovered trigger and target" if is_backdoor else "its strongest motion, which is not suspicious"
    )
    windows = {
        "trusted body, then its forecast": suspect.untriggered,
        "with that motion, then its forecast": suspect.window,
    }
    # str.capitalize would change the case of the joint names.
    title = f"{label[0].upper()}{label[1:]}: {description}"
    return build_comparison_scene(title, layout, windows, suspect.limb)


def render_audit_page(result: Mapping[str, Any], layout: Layout, audit: Audit) -> str:
    return Page(
        f"Audit of {result['model']}",
        format_summary(result),
        format_recommendation(result),
        result["verdict"],
        notes=[*format_trusted_lines(result), *format_model_lines(result)],
        scenes=[
            _build_suspect_scene(suspect, layout, is_backdoor=suspect in audit.backdoors)
            for suspect in audit.suspects
        ],
        text_tables=build_text_tables(result),
        settings=select_provenance(result) | {"search": result["search"]},
    ).render_html()
