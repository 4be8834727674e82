"""The training records of one preset, indexed by the paper's models."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from badhmp.experiments.paper import PaperModelKey
from badhmp.experiments.records import TrainingRecord
from badhmp.report.scores import DATASET_NAMES, get_horizon_errors
from badhmp.training.evaluation import ForecastErrors

Metric = Literal["cde", "bde"]
METRICS: tuple[Metric, ...] = ("cde", "bde")


def format_setting_name(key: PaperModelKey) -> str:
    return f"{DATASET_NAMES[key.dataset]} {key.model.upper()}"


def _get_metric_errors(record: TrainingRecord, metric: Metric) -> ForecastErrors:
    return record.cde if metric == "cde" else record.bde


class RecordIndex:
    def __init__(self, preset: str, records: Iterable[TrainingRecord]) -> None:
        self.records = [record for record in records if record.preset == preset]
        self.label = f"{preset}, altered" if any(record.is_altered for record in self.records) else preset
        self._records_by_key: dict[PaperModelKey, list[TrainingRecord]] = defaultdict(list)
        for record in self.records:
            self._records_by_key[record.model_key].append(record)

    def __getitem__(self, key: PaperModelKey) -> list[TrainingRecord]:
        """One record for each seed."""
        return self._records_by_key.get(key, [])

    def get_errors(self, key: PaperModelKey, action: str | None = None) -> list[list[float]]:
        """For each seed, CDE at each horizon and then BDE."""
        return [
            get_horizon_errors(record.cde, record.fps, action)
            + get_horizon_errors(record.bde, record.fps, action)
            for record in self[key]
        ]

    def get_stealth_metrics(
        self, key: PaperModelKey, metric_names: Sequence[str], *, is_poisoned: bool
    ) -> list[list[float]]:
        """For each seed, the metrics of the poisoned windows or of the clean ones that they replace."""
        measured = [record.stealth for record in self[key] if record.stealth]
        selected = [stealth.poisoned if is_poisoned else stealth.clean for stealth in measured]
        return [[metrics[name] for name in metric_names] for metrics in selected if metrics]

    def compute_frame_means(self, metric: Metric, key: PaperModelKey) -> list[float]:
        """The mean over seeds at each future frame."""
        return list(np.mean([_get_metric_errors(record, metric)["average"] for record in self[key]], axis=0))

    def compute_paired_means(self, metric: Metric, *keys: PaperModelKey) -> list[NDArray[np.float64]]:
        """Each model's mean at each horizon, over the seeds that all have. Raises `LookupError` for none."""
        seeds = set.intersection(*({record.seed for record in self[key]} for key in keys))
        if not seeds:
            raise LookupError(keys)

        def compute_mean(key: PaperModelKey) -> NDArray[np.float64]:
            records = [record for record in self[key] if record.seed in seeds]
            errors = [
                get_horizon_errors(_get_metric_errors(record, metric), record.fps) for record in records
            ]
            return np.asarray(np.mean(errors, axis=0))

        return list(map(compute_mean, keys))
