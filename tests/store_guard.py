"""Writes a small guard of the current format, and its results: python -m tests.store_guard DIRECTORY"""

import json
import sys
from pathlib import Path

import numpy as np

import badhmp
from badhmp.datasets import Dataset
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.guard.serialization import encode_guard
from badhmp.defences.reference.distillation import Distillation
from badhmp.predictors import build_network

SOURCE = Path(__file__).with_name("stored") / "1"
CPU_OPTIONS = {"device": "cpu", "precision": "float32"}


class SmallDistillation(Distillation):
    def train_reference(self, teacher, learned, setting):
        student = build_network(teacher.network.architecture, teacher.layout, setting.seed)
        return self.train_student(student, teacher, learned, setting)


def compute_results(path):
    """For a clean history, a noisy one and one with a hidden joint."""
    guard = badhmp.load_guard(path, **CPU_OPTIONS)
    histories = badhmp.load_dataset(SOURCE / "set.npz").train[:3][:, : guard.layout.history]
    histories[1] += np.random.RandomState(0).normal(0, 15, histories.shape[1:])
    histories[2, :, -1] = np.nan
    statuses = guard.classify_histories(histories)
    return {
        "scores": [status.score for status in statuses],
        "positions": [value for status in statuses for value in status.forecast[-1, -1].tolist()],
    }


if __name__ == "__main__":
    method = ReferenceGuard(distillation=SmallDistillation(history_count=256, step_count=20))
    source = badhmp.load_dataset(SOURCE / "set.npz")
    windows = np.concatenate([scale * source.train[:] for scale in (0.98, 1.0, 1.02)])
    guard = badhmp.calibrate_guard(
        SOURCE / "simlpe.safetensors",
        Dataset.from_windows("set", source.layout, windows),
        method=method,
        **CPU_OPTIONS,
    )
    (path := Path(sys.argv[1]) / "guard.safetensors").write_bytes(encode_guard(guard))
    path.with_name("guard-expected.json").write_text(json.dumps(compute_results(path)) + "\n")
