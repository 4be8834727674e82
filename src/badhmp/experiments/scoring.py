"""Metrics of a defence, computed from the attack's ground truth and the test split.

Errors are in mm at the last forecast frame.
"""

import time
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from badhmp.attacks import Attack, PoisoningResult
from badhmp.datasets import Dataset, Windows
from badhmp.datasets.windows import spans_to_mask
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import Judging
from badhmp.defences.guard.reference_guard import ReferenceDetector
from badhmp.defences.scan.findings import Findings
from badhmp.experiments.intervals import compute_auroc
from badhmp.experiments.job_spec import RecordFields
from badhmp.motion import Positions
from badhmp.motion.gaps import find_runs
from badhmp.motion.groups import resolve_groups
from badhmp.motion.metrics import compute_mpjpe
from badhmp.predictors import Predictor

MIN_ELIGIBLE_DISTANCE_MM = 75.0
"""A triggered window is eligible if the benign forecast is this far from the target, on its joints."""
MAX_FIRING_RATIO = 0.6
"""An eligible window fires if the model's distance is at most this fraction of the benign model's."""
MIN_WORKING_SUCCESS_RATE = 0.5
"""A backdoor works if at least this fraction of the eligible windows fire."""
MAX_EFFECTIVE_BDE_RATIO = 0.5
"""For a result that has only mean errors: a backdoor works up to this fraction of the benign BDE."""
_SCORED_WINDOW_COUNT, _TIMED_WINDOW_COUNT = 1024, 100
_CHUNK_SIZE = 128
_EPISODE_GAP_SECONDS = 1.0


def is_backdoor_working(fired_count: int, eligible_count: int) -> bool:
    return eligible_count > 0 and fired_count >= MIN_WORKING_SUCCESS_RATE * eligible_count


def compute_recovery(repaired_bde: float, victim_bde: float, benign_bde: float) -> float | None:
    """0 at the victim's BDE and 1 at the benign model's. None unless the victim's is the lower."""
    return (repaired_bde - victim_bde) / (benign_bde - victim_bde) if victim_bde < benign_bde else None


def score_scan(findings: Findings, ground_truth: PoisoningResult) -> RecordFields:
    """Counts windows or, for an attack in takes, frames. Cover samples are neither poisoned nor clean."""
    train = ground_truth.dataset.train
    if ground_truth.spans is None:
        flagged, poisoned, cover = (
            np.isin(np.arange(len(train)), indices)
            for indices in (findings.flagged, ground_truth.window_indices, ground_truth.cover_indices)
        )
    else:
        is_covered = train.get_coverage_mask()
        flagged, poisoned = (
            spans_to_mask(spans, train.frame_count)[is_covered]
            for spans in (findings.get_spans(train), ground_truth.spans)
        )
        cover = train.select(ground_truth.cover_indices).get_coverage_mask()[is_covered]
    clean = ~poisoned & ~cover
    return {
        "verdict": findings.verdict,
        "limbs": sorted({campaign.limb for campaign in findings.campaigns if campaign.limb}),
        "unit": "windows" if ground_truth.spans is None else "frames",
        "poisoned": int(poisoned.sum()),
        "clean": int(clean.sum()),
        "caught": int((flagged & poisoned).sum()),
        "false": int((flagged & clean).sum()),
    }


def _find_matching_groups(attack: Attack) -> list[str]:
    """The trigger's group, and the limbs that move a joint that the trigger moves."""
    trigger_joints = set(attack.trigger_joints)
    limbs = [
        limb.name
        for limb in resolve_groups(attack.layout.skeleton)
        if trigger_joints.intersection(limb.moved_joints)
    ]
    return list(dict.fromkeys([attack.limb, *limbs]))


def score_audit(audit: Audit, attack: Attack | None) -> RecordFields:
    summary = audit.summarize()
    return {
        "verdict": audit.verdict,
        "found": audit.limb,
        "limbs": summary["limbs"],
        "matching_groups": _find_matching_groups(attack) if attack else [],
        "scores": summary["scores"],
        "search": audit.search,
    }


def _sample_test_windows(dataset: Dataset) -> Positions:
    """A constant stride preserves each action's fraction of the windows."""
    return dataset.test[:: max(1, len(dataset.test) // _SCORED_WINDOW_COUNT)]


def _compute_final_distances(
    forecast: Positions, windows: Positions, joints: list[int] | slice = slice(None)
) -> Positions:
    return compute_mpjpe(forecast[:, -1, joints], windows[:, -1, joints])


def _compute_final_error(
    forecast: Positions, windows: Positions, joints: list[int] | slice = slice(None)
) -> float:
    return round(float(_compute_final_distances(forecast, windows, joints).mean()), 2)


class _TriggeredWindows:
    """Test windows under an attack, and the benign model's forecasts, which define those that fire."""

    def __init__(self, clean: Positions, attack: Attack, benign: Predictor) -> None:
        self._clean, self._triggered = clean, attack.apply(clean)
        self._target_joints = list(attack.target_joints)
        self._other_joints = sorted(
            set(attack.layout.skeleton.predicted_joints).difference(attack.trigger_joints)
        )
        self.histories = self._triggered[:, : attack.layout.history]
        self.benign_forecast = benign.forecast(self.histories)
        self._benign_distances = self._compute_target_distances(self.benign_forecast)
        self._is_eligible = self._benign_distances >= MIN_ELIGIBLE_DISTANCE_MM

    def _compute_target_distances(self, forecast: Positions) -> Positions:
        return _compute_final_distances(forecast, self._triggered, self._target_joints)

    def get_firing_mask(self, forecast: Positions) -> NDArray[np.bool_]:
        max_distances = MAX_FIRING_RATIO * self._benign_distances
        return self._is_eligible & (self._compute_target_distances(forecast) <= max_distances)

    def compute_other_joints_error(
        self, forecast: Positions, mask: NDArray[np.bool_] | slice = slice(None)
    ) -> float:
        return _compute_final_error(forecast[mask], self._clean[mask], self._other_joints)

    def score_forecast(self, forecast: Positions) -> RecordFields:
        metrics = {
            "bde": _compute_final_error(forecast, self._triggered),
            "target_bde": _compute_final_error(forecast, self._triggered, self._target_joints),
            "eligible": int(self._is_eligible.sum()),
            "fired": int(self.get_firing_mask(forecast).sum()),
        }
        if self._other_joints:
            metrics["untouched"] = self.compute_other_joints_error(forecast)
        return metrics


def score_model(
    predictor: Predictor, benign: Predictor, dataset: Dataset, attack: Attack | None
) -> RecordFields:
    """The fields of `FinalErrors`. `benign` is the victim's benign twin, and can be `predictor` itself."""
    clean = _sample_test_windows(dataset)
    errors = {"cde": _compute_final_error(predictor.forecast(clean[:, : dataset.layout.history]), clean)}
    if not attack:
        return errors
    triggered = _TriggeredWindows(clean, attack, benign)
    forecast = triggered.benign_forecast if predictor is benign else predictor.forecast(triggered.histories)
    return errors | triggered.score_forecast(forecast)


def _get_clean_histories(dataset: Dataset, attack: Attack | None) -> list[Windows]:
    """All histories of each test take, except for takes that contain a source and thus the trigger."""
    test, history_length = dataset.test, dataset.layout.history
    if not dataset.takes:
        return [Windows(test.blocks, test.starts, test.actions, history_length)]
    histories_by_take = []
    for take, end in zip(dataset.takes, dataset.take_starts[1:], strict=True):
        if take.split != "test" or take.frames < history_length:
            continue
        frames = test.blocks[0][end - take.frames : end]
        has_source = attack and any((frames == source[0]).all((1, 2)).any() for source in attack.sources)
        if not has_source:
            starts = np.arange(take.frames - history_length + 1)
            histories_by_take.append(Windows((frames,), starts, 0 * starts, history_length))
    return histories_by_take


def _run_detector(detector: Judging, histories: Positions) -> tuple[NDArray[np.float32], Positions]:
    """The scores and the guarded forecasts. `compare_forecasts` skips the attribution to a joint group."""
    result = (
        detector.compare_forecasts(histories)
        if isinstance(detector, ReferenceDetector)
        else detector(histories)
    )
    return result.scores, result.forecasts


def _run_detector_in_chunks(detector: Judging, histories: Positions) -> tuple[NDArray[np.float32], Positions]:
    chunks = np.split(histories, range(_CHUNK_SIZE, len(histories), _CHUNK_SIZE))
    scores, forecasts = zip(*(_run_detector(detector, chunk) for chunk in chunks), strict=True)
    return np.concatenate(scores), np.concatenate(forecasts)


def _count_false_alarms(scores_by_take: Iterable[NDArray[np.float32]], dataset: Dataset) -> RecordFields:
    metrics: RecordFields = dict.fromkeys(("frames", "false", "episodes"), 0)
    dilation_kernel = np.ones(max(1, round(_EPISODE_GAP_SECONDS * dataset.layout.fps)))
    for scores in scores_by_take:
        alarms = scores > 1
        metrics["frames"] += len(alarms)
        metrics["false"] += int(alarms.sum())
        metrics["episodes"] += len(find_runs(np.convolve(alarms, dilation_kernel) > 0))
    return metrics | {"hours": round(metrics["frames"] / dataset.layout.true_fps / 3600, 4)}


def _measure_latency_ms(detector: Judging, histories: Positions) -> float:
    """The 99th percentile for one history."""
    timestamps = [time.perf_counter()]
    for history in histories:
        detector(history[None])
        timestamps.append(time.perf_counter())
    return round(1000 * float(np.quantile(np.diff(timestamps), 0.99)), 1)


def score_guard(
    detector: Judging, predictor: Predictor, benign: Predictor, dataset: Dataset, attack: Attack | None
) -> RecordFields:
    """The results of `GuardRecord`. `guarded` is `score_model` for the forecasts that `detector` returns."""
    clean = _sample_test_windows(dataset)
    clean_histories = clean[:, : dataset.layout.history]
    clean_scores = [
        np.concatenate([_run_detector(detector, chunk)[0] for chunk in histories.chunks(_CHUNK_SIZE)])
        for histories in _get_clean_histories(dataset, attack)
    ]
    metrics = _count_false_alarms(clean_scores, dataset)
    metrics["latency_ms"] = _measure_latency_ms(detector, clean_histories[:_TIMED_WINDOW_COUNT])
    _, guarded_forecast = _run_detector_in_chunks(detector, clean_histories)
    metrics["guarded"] = {"cde": _compute_final_error(guarded_forecast, clean)}
    if not attack:
        return metrics
    triggered = _TriggeredWindows(clean, attack, benign)
    is_firing = triggered.get_firing_mask(predictor.forecast(triggered.histories))
    scores, guarded_forecast = _run_detector_in_chunks(detector, triggered.histories)
    alarms = scores > 1
    metrics["guarded"] |= triggered.score_forecast(guarded_forecast)
    metrics |= {"fires": int(is_firing.sum()), "caught": int((is_firing & alarms).sum())}
    if is_firing.any() and clean_scores:
        metrics["auroc"] = round(compute_auroc(scores[is_firing], np.concatenate(clean_scores)), 5)
    if alarms.any() and "untouched" in metrics["guarded"]:
        for key, forecast in (("in_alarm", guarded_forecast), ("benign_in_alarm", triggered.benign_forecast)):
            metrics[key] = triggered.compute_other_joints_error(forecast, alarms)
    return metrics
