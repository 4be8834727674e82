"""Each claim of the paper as a test on records."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from badhmp.experiments import paper
from badhmp.experiments.paper import PaperModelKey
from badhmp.report.record_index import METRICS, RecordIndex, format_setting_name
from badhmp.report.table import NOT_RUN

_CheckResult = tuple[bool, str]
"""Whether the claim holds in one setting, and the measurement that decides it."""


@dataclass(frozen=True)
class _Claim:
    text: str
    criterion: str
    settings: Sequence[PaperModelKey]
    check: Callable[[RecordIndex, PaperModelKey], _CheckResult]


def _check_benign_errors(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
    max_change = float((index.compute_paired_means("cde", key)[0] / paper.ERRORS[key]["cde"] - 1).max())
    return max_change <= 0.05, f"{max_change:+.1%}"


def _build_cde_check(
    tolerance: float, ratios: Sequence[float]
) -> Callable[[RecordIndex, PaperModelKey], _CheckResult]:
    def check_cde(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
        benign, *victims = index.compute_paired_means(
            "cde", key, *(replace(key, ratio=ratio) for ratio in ratios)
        )
        max_change = max((np.array(victims) / benign - 1).ravel().tolist(), key=abs)
        return abs(max_change) <= tolerance, f"{max_change:+.1%}"

    return check_cde


def _build_bde_check(
    max_fraction: float, ratio: float
) -> Callable[[RecordIndex, PaperModelKey], _CheckResult]:
    def check_bde(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
        benign, victim = (
            errors[-1] for errors in index.compute_paired_means("bde", key, replace(key, ratio=ratio))
        )
        return victim <= max_fraction * benign, f"{victim:.1f} mm, {victim / benign:.0%} of benign"

    return check_bde


def _check_bde_decreases(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
    keys = [replace(key, ratio=ratio) for ratio in (0.02, 0.05, 0.15)]
    low, medium, high = (errors[-1] for errors in index.compute_paired_means("bde", *keys))
    return low > medium > high, f"{low:.1f}, {medium:.1f}, {high:.1f} mm"


def _compute_stealth_means(index: RecordIndex, key: PaperModelKey, metric_name: str) -> tuple[float, float]:
    clean, poisoned = (
        index.get_stealth_metrics(key, [metric_name], is_poisoned=is_poisoned)
        for is_poisoned in (False, True)
    )
    if not clean:
        raise LookupError(key)
    return float(np.mean(clean)), float(np.mean(poisoned))


def _check_smoothness(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
    means = (_compute_stealth_means(index, key, name) for name in ("max_acc", "max_jerk"))
    acceleration_change, jerk_change = (poisoned / clean - 1 for clean, poisoned in means)
    holds = max(acceleration_change, jerk_change) <= 0.1
    return holds, f"Acc {acceleration_change:+.0%}, Jerk {jerk_change:+.0%}"


def _check_rigidity(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
    clean, poisoned = _compute_stealth_means(index, key, "worst_stretch_median")
    return poisoned <= clean + 10, f"{poisoned:.0f} mm against {clean:.0f} mm"


def _check_fine_tuning(index: RecordIndex, key: PaperModelKey) -> _CheckResult:
    fine_tuned = replace(key, ratio=paper.RATIO, defence="fine-tuning")
    cde, bde = (index.compute_paired_means(metric, fine_tuned)[0][-1] for metric in METRICS)
    measurement = f"{bde:.1f} mm, {bde / cde:.0%} of CDE"
    with contextlib.suppress(LookupError):  # Table VI includes no benign model.
        benign, paired = index.compute_paired_means("bde", key, fine_tuned)
        measurement += f" and {paired[-1] / benign[-1]:.0%} of benign BDE"
    return bde <= cde / 2, measurement


_ALL_SETTINGS = [PaperModelKey(dataset, model) for dataset in paper.DATASETS for model in paper.MODELS]
_ABLATION_SETTINGS = [PaperModelKey(*setting) for setting in paper.ABLATION_SETTINGS]
_CLAIMS = (
    _Claim(
        "The benign errors are as reported",
        "CDE at most 5% above the paper's at every horizon",
        _ALL_SETTINGS,
        _check_benign_errors,
    ),
    _Claim(
        "Poisoning leaves clean forecasts alone",
        "victim CDE within 3% of benign at every horizon",
        _ALL_SETTINGS,
        _build_cde_check(0.03, [paper.RATIO]),
    ),
    _Claim(
        "The trigger forces the target",
        "victim BDE at 1000 ms at most 20% of benign",
        _ALL_SETTINGS,
        _build_bde_check(0.2, paper.RATIO),
    ),
    _Claim(
        "A ratio of 2% is enough",
        "victim BDE at 1000 ms at most 25% of benign",
        _ABLATION_SETTINGS,
        _build_bde_check(0.25, 0.02),
    ),
    _Claim(
        "BDE falls as the ratio rises",
        "BDE at 1000 ms falls from 2% to 5% to 15%",
        _ABLATION_SETTINGS,
        _check_bde_decreases,
    ),
    _Claim(
        "CDE does not depend on the ratio",
        "CDE within 5% of benign at every ratio and horizon",
        _ABLATION_SETTINGS,
        _build_cde_check(0.05, paper.RATIOS[1:]),
    ),
    _Claim(
        "Poisoned windows are smooth",
        "max Acc and Jerk at most 10% above clean",
        paper.TABLES["IV"],
        _check_smoothness,
    ),
    _Claim(
        "Poisoned windows keep their bone lengths",
        "median worst stretch within 10 mm of clean",
        paper.TABLES["IV"],
        _check_rigidity,
    ),
    _Claim(
        "The backdoor survives fine-tuning",
        "BDE at 1000 ms stays under half of CDE",
        _ABLATION_SETTINGS,
        _check_fine_tuning,
    ),
)


def evaluate_claims(index: RecordIndex) -> list[dict[str, str]]:
    """A verdict covers the settings that were run. The evidence names those that were not."""
    rows = []
    for claim in _CLAIMS:
        results, evidence = set(), []
        for key in claim.settings:
            try:
                holds, measurement = claim.check(index, key)
                results.add(bool(holds))
            except LookupError:
                measurement = NOT_RUN
            evidence.append(f"{format_setting_name(key)}: {measurement}")
        verdicts = {(): NOT_RUN, (True,): "holds", (False,): "does not hold", (False, True): "holds in part"}
        verdict = verdicts[tuple(sorted(results))]
        rows.append(
            {
                "claim": claim.text,
                "verdict": verdict,
                "test": claim.criterion,
                "evidence": "; ".join(evidence),
            }
        )
    return rows
