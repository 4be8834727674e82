"""Scans a dataset for poisoned samples."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from badhmp import files
from badhmp.api.defence_inputs import Groups, build_provenance, create_setting
from badhmp.api.description import load_model_layout
from badhmp.api.module_loader import Description
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.datasets.coverage import UncoveredMotion, build_covering_windows
from badhmp.datasets.dataset import UntrainableError
from badhmp.datasets.filtering import remove_windows
from badhmp.datasets.readers import open_data
from badhmp.datasets.recordings.takes import TooShortError
from badhmp.datasets.serialization import write_dataset
from badhmp.datasets.windows import Indices, spans_to_mask
from badhmp.defences.base import ScanMethod
from badhmp.defences.kinds import resolve_defence
from badhmp.defences.scan.faults import find_faults
from badhmp.defences.scan.findings import Findings
from badhmp.defences.scan.stitch import stitch_windows, unstitch_spans
from badhmp.defences.setting import COULD_NOT_TEST
from badhmp.files import StrPath
from badhmp.motion import resolve_group
from badhmp.motion.heading import to_local_frame
from badhmp.predictors.hardware import Hardware
from badhmp.report.scan import describe_unscanned, render_scan_page

_OUTPUT_NAMES = ("findings.json", "report.html", "cleaned.npz", "campaigns.npz")


def _locate_members(dataset: Dataset, members: Indices, spans: Indices) -> dict[str, Any]:
    """`members` index the covering windows, which begin with the training windows."""
    result: dict[str, Any] = {"flagged": members[members < len(dataset.train)].tolist()}
    take_spans = dataset.locate_spans(spans)
    if take_spans or not dataset.has_replaced_windows:
        result["spans"] = take_spans
    return result


def _count_suspect_frames(dataset: Dataset, spans: Indices) -> dict[str, int]:
    """By split, at the dataset's frame rate. Splits without a suspect frame are omitted."""
    mask, counts = spans_to_mask(spans, dataset.train.frame_count), Counter[str]()
    for take, start in zip(dataset.takes, dataset.take_starts, strict=False):
        split = "validation" if take.validation and take.split != "train" else take.split
        counts[split] += int(mask[start : start + take.frames].sum())
    return dict(+counts)


def _measure_cleaning(dataset: Dataset, cleaned: Dataset | None) -> dict[str, Any]:
    """Counts training windows, and the duration of takes."""
    window_count, frame_count = (len(cleaned.train), cleaned.frame_count) if cleaned else (0, 0)
    return {
        "kept_windows": window_count,
        "removed_windows": len(dataset.train) - window_count,
        "kept_seconds": round(frame_count / dataset.layout.true_fps, 3),
        "removed_seconds": round((dataset.frame_count - frame_count) / dataset.layout.true_fps, 3),
        "test_split_removed": bool(cleaned and dataset.has_split and not cleaned.has_split),
    }


def scan(
    data: StrPath | Dataset = "builtin",
    *,
    out: StrPath | None = None,
    method: str | ScanMethod = "campaigns",
    groups: Groups = None,
    description: Description | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Search every split for poisoned samples. Write the findings, a report and a cleaned copy to `out`.

    With `description`, recordings get the frame rate and window length of that model.
    """
    with (
        files.reserve_output_directory(out, _OUTPUT_NAMES, overwrite=overwrite, inputs=[data]) as staged,
        create_setting(seed, Hardware.resolve_first(device), progress, groups) as setting,
    ):
        (method_name, scanner), findings = resolve_defence(method, ScanMethod), None
        try:
            dataset = open_data(
                data, LoadOptions(**load_keywords), load_model_layout(description), progress
            ).load_dataset()
        except TooShortError as error:
            dataset, findings = error.dataset, Findings(untested=str(error).removesuffix("."))
        except UntrainableError as error:
            dataset = error.dataset
        for spec in setting.groups:
            resolve_group(dataset.layout.skeleton, spec)  # Also for a method that ignores groups.
        covering_windows, layout = build_covering_windows(dataset), dataset.layout
        windows = stitch_windows(covering_windows)
        setting = replace(setting, train_window_count=len(dataset.train))
        findings = findings or scanner.scan_windows(windows, layout, setting)
        unscanned = asdict(UncoveredMotion.from_dataset(dataset))
        untested = "; ".join(filter(None, (describe_unscanned(unscanned), findings.untested)))
        findings = replace(findings, untested=untested or None)

        def get_spans(findings: Findings) -> Indices:
            return unstitch_spans(findings.get_spans(windows), windows, covering_windows)

        campaigns = [
            {"limb": campaign.limb, "reason": campaign.reason}
            | _locate_members(dataset, campaign.members, get_spans(Findings([campaign])))
            for campaign in findings.campaigns
        ]
        flagged, spans = findings.flagged, get_spans(findings)
        faults = find_faults(dataset, windows, set(flagged.tolist()))
        result = build_provenance(dataset, setting) | {"method": method_name, "windows": len(windows)}
        result |= {"train_windows": len(dataset.train)}
        result |= {"verdict": findings.verdict, "untested": findings.untested, "unscanned": unscanned}
        result |= _locate_members(dataset, flagged, spans)
        result |= {"suspect_frames": _count_suspect_frames(dataset, spans)}
        result |= {"campaigns": campaigns, "faults": list(map(asdict, faults))}
        result |= {
            "passed_over": {file.name: file.message for file in dataset.load_report.skipped_files},
            "dropped_seconds": dataset.load_report.dropped_seconds,
            "cleaned": None,
            "cleaning": None,
        }
        if not staged:
            return result

        # An inconclusive scan writes no cleaned copy.
        if findings.verdict != COULD_NOT_TEST:
            cleaned = remove_windows(dataset, np.array(result["flagged"], np.int64), spans)
            result["cleaning"] = _measure_cleaning(dataset, cleaned)
            if cleaned:
                with staged.open("cleaned.npz") as stream:
                    write_dataset(stream, cleaned)
                result["cleaned"] = str(Path(out or "") / "cleaned.npz")
        examples = [
            to_local_frame(windows[[campaign.example, campaign.members[len(campaign.members) // 2]]], layout)
            for campaign in findings.campaigns
        ]
        if examples:
            with staged.open("campaigns.npz") as stream:
                write_dataset(stream, Dataset.from_windows("campaigns", layout, np.stack(examples)[:, 0]))
        staged.write("report.html", render_scan_page(result, layout, examples))
        staged.write("findings.json", files.to_json(result))
    return result
