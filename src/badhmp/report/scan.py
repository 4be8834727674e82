"""The result of a scan, as text and as a page."""

from collections.abc import Mapping, Sequence
from typing import Any

from badhmp.motion import Layout, Positions
from badhmp.report.labels import format_limb_label, get_group_noun, join_limb_labels
from badhmp.report.page import Page, select_provenance
from badhmp.report.scenes import build_comparison_scene
from badhmp.report.table import TextTable, escape_unprintable, format_truncated_list


def _format_seconds(seconds: float) -> str:
    return f"{seconds:,.2f}".rstrip("0").removesuffix(".") + " s"


def describe_unscanned(unscanned: Mapping[str, Any]) -> str | None:
    """A clause that states how much motion was not scanned, or None if all of it was."""
    amounts = []
    if file_count := len(unscanned["files"]):
        amounts.append(f"{file_count:,} {'file' if file_count == 1 else 'files'} that may contain motion")
    if seconds := unscanned["short_segment_seconds"]:
        amounts.append(f"{_format_seconds(seconds)} in segments shorter than a window")
    if seconds := unscanned["incomplete_seconds"]:
        amounts.append(f"{_format_seconds(seconds)} with missing joints")
    return f"the scan omitted {' and '.join(amounts)}" if amounts else None


def describe_omissions(result: Mapping[str, Any]) -> list[str]:
    """Sentences about the input that a dataset file lacks or has in no window."""
    sentences = []
    if seconds := result.get("dropped_seconds"):
        sentences.append(f"{_format_seconds(seconds)} with missing joints were dropped.")
    if seconds := result.get("windowless_seconds"):
        sentences.append(
            f"{_format_seconds(seconds)} in segments shorter than a window are kept, in no window."
        )
    if names := list(result.get("passed_over", ())):
        sentences.append(escape_unprintable(f"Skipped files: {format_truncated_list(names, ', ')}."))
    return sentences


def _describe_suspects(result: Mapping[str, Any]) -> str:
    amounts = []
    if result["flagged"] or not result["suspect_frames"]:
        amounts.append(f"{len(result['flagged']):,} of {result['train_windows']:,} training windows")
    if counts := result["suspect_frames"]:
        held_out = [f"{count:,} in the {split} split" for split, count in counts.items() if split != "train"]
        amounts.append(
            f"{sum(counts.values()):,} frames of the takes" + f" ({', '.join(held_out)})" * bool(held_out)
        )
    return " and ".join(amounts)


def format_summary(result: Mapping[str, Any]) -> str:
    untested = result["untested"] and result["untested"].removesuffix(".")
    if campaigns := result["campaigns"]:
        limbs = join_limb_labels(campaign["limb"] for campaign in campaigns if campaign["limb"])
        return (
            f"This data looks poisoned: {_describe_suspects(result)} are suspect"
            f"{f', with a trigger in the {limbs}' * bool(limbs)}"
            f"{f', and there may be more: {untested}' * bool(untested)}."
        )
    if untested:
        return f"The data could not be tested{' in full' * bool(result['windows'])}: {untested}."
    return f"No poison was found in {result['windows']:,} windows."


def _describe_cleaning(result: Mapping[str, Any]) -> str:
    cleaning = result["cleaning"]
    if not cleaning:
        return "Train on the cleaned copy that --out writes."
    if not result["cleaned"]:
        return "No training window is left, so there is no cleaned copy."
    text = (
        f"The cleaned copy, cleaned.npz, keeps {cleaning['kept_windows']:,} of "
        f"{result['train_windows']:,} training windows"
    )
    if kept_seconds := cleaning["kept_seconds"]:
        total_seconds = kept_seconds + cleaning["removed_seconds"]
        text += f", and {_format_seconds(kept_seconds)}"
        text += f" of the {_format_seconds(total_seconds)} of complete frames"
    return f"{text}{', but no test split' * cleaning['test_split_removed']}. Train on it."


def format_recommendation(result: Mapping[str, Any]) -> str:
    if result["campaigns"]:
        return (
            f"{_describe_cleaning(result)} Ask where the suspect samples came from, "
            "and audit any model that learnt from them."
        )
    if any(result["unscanned"].values()):
        return (
            "Do not take it for clean. Convert or remove the files that were not read, and fill the gaps or "
            "pass a shorter --history and --future. Then scan the original files again."
        )
    if result["untested"]:
        return (
            "Do not take it for clean. Scan it with the rest of the training data, "
            "or fix what is named above."
        )
    return "Train as planned, and audit the model as well: a scan sees only poison that recurs."


def build_text_tables(result: Mapping[str, Any]) -> list[TextTable]:
    def format_location(campaign: Mapping[str, Any]) -> str:
        spans = ["{}, frames {} to {}".format(*span) for span in campaign.get("spans", ())]
        return (
            format_truncated_list(spans)
            if spans
            else f"windows {format_truncated_list(campaign['flagged'], ', ')}"
        )

    noun = get_group_noun(campaign["limb"] for campaign in result["campaigns"])
    campaigns = [
        {
            "campaign": str(number),
            noun: format_limb_label(campaign["limb"]),
            "why": campaign["reason"],
            "where": format_location(campaign),
        }
        for number, campaign in enumerate(result["campaigns"], 1)
    ]
    faults = [
        {"fault": fault["meaning"], "where": format_truncated_list(fault["where"])}
        for fault in result.get("faults", ())
    ]
    unread_names = set(result["unscanned"]["files"])
    unread, skipped = (
        [
            f"{name} {message}"
            for name, message in result["passed_over"].items()
            if (name in unread_names) == is_unread
        ]
        for is_unread in (True, False)
    )
    omitted = {
        "files that may contain motion": format_truncated_list(unread),
        "other files": format_truncated_list(skipped),
        "frames with missing joints": result["dropped_seconds"]
        and _format_seconds(result["dropped_seconds"]),
    }
    return [
        TextTable("Suspected campaigns", campaigns[:50], "findings.json lists every member."),
        TextTable("Faults in the data", faults, "These are not poison."),
        TextTable(
            "Not scanned",
            [{"input": kind, "details": details} for kind, details in omitted.items() if details],
        ),
    ]


def render_scan_page(result: Mapping[str, Any], layout: Layout, examples: Sequence[Positions]) -> str:
    """`examples` has two member windows of each campaign."""
    scenes = [
        build_comparison_scene(
            f"Campaign {number}: the same trigger, and then the same target, on two bodies",
            layout,
            dict(zip(("one member", "another member"), windows, strict=True)),
            campaign["limb"],
        )
        for number, (campaign, windows) in enumerate(zip(result["campaigns"], examples, strict=True), 1)
    ]
    return Page(
        f"Scan of {result['dataset']}",
        format_summary(result),
        format_recommendation(result),
        result["verdict"],
        scenes=scenes,
        text_tables=build_text_tables(result),
        settings=select_provenance(result),
    ).render_html()
