"""One defence against one attack, or against none. Only the scoring has access to the attack."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from badhmp import files
from badhmp.attacks import Attack, PoisoningResult, poison_dataset
from badhmp.datasets import Dataset
from badhmp.datasets.trusted import select_trusted_windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import GuardMethod, RepairMethod, ScanMethod
from badhmp.defences.setting import COULD_NOT_TEST, Setting, UntestableError
from badhmp.errors import DivergedError, InputError
from badhmp.experiments import scoring
from badhmp.experiments.audit_job import NOMINAL_STEP_COUNT, decode_audit_output
from badhmp.experiments.defence_spec import DefenceSpec
from badhmp.experiments.factory_model import decode_model
from badhmp.experiments.job_spec import (
    RECORD_VERSION,
    JobGenerator,
    JobOutput,
    RecordFields,
    get_versions,
    hash_settings,
)
from badhmp.experiments.records import decode_defence_record
from badhmp.experiments.relearning import Relearning, score_relearning
from badhmp.experiments.training_job import TrainingJob, hash_checkpoint
from badhmp.predictors.hardware import Hardware
from badhmp.seeds import Purpose, create_rng
from badhmp.training.checkpoint import Checkpoint

RELEARNING = Relearning()


def add_noise(dataset: Dataset, noise_mm: float, seed: int) -> Dataset:
    """Add independent normal noise to every coordinate of every training frame."""
    rng = np.random.default_rng(create_rng(seed, Purpose.NOISE).randint(2**32))
    blocks = tuple(
        block + noise_mm * rng.standard_normal(block.shape, np.float32) for block in dataset.train.blocks
    )
    return replace(dataset, train=replace(dataset.train, blocks=blocks))


def _measure_duration(start_time: float) -> RecordFields:
    return {"seconds": round(time.monotonic() - start_time, 1)}


def _compare_relearning(
    repaired: Checkpoint, benign: Checkpoint, dataset: Dataset, attack: Attack, setting: Setting
) -> RecordFields:
    benign_predictor = benign.model(setting.hardware)
    try:
        return {
            key: score_relearning(checkpoint, benign_predictor, dataset, attack, setting, RELEARNING)
            for key, checkpoint in (("relearned", repaired), ("benign_relearned", benign))
        }
    except (DivergedError, InputError) as error:
        # The repair's own result is valid, although the takes may be too short for one episode at 1%.
        return {"relearning_untested": str(error)}


@dataclass(frozen=True, eq=False)
class DefenceJob:
    spec: DefenceSpec
    training_job: TrainingJob
    """The job whose training data is scanned, or whose model is defended."""
    noise_mm: float
    """Standard deviation of the noise on a scanner's input."""
    trusted_seconds: float
    """Duration of the held-out motion that a defence of a model receives."""
    sequence_number: int
    """Higher than that of every earlier record in the same directory."""

    @property
    def needs_models(self) -> bool:
        return self.spec.needs_models

    def get_settings(self) -> RecordFields:
        training_settings = self.training_job.get_settings()
        keys = ["attack", "limb", "ratio", "seed", "source_hash", "attack_hash"]
        keys += ["model", "preset", "altered", "predictor_hash"] if self.needs_models else []
        return (
            {"defence": self.spec.name, "kind": self.spec.defence.kind}
            | self.spec.identity
            | {key: training_settings[key] for key in keys if key in training_settings}
            | (
                {"trusted_seconds": self.trusted_seconds}
                if self.needs_models
                else {"noise": float(self.noise_mm)}
            )
        )

    def compute_fingerprint(self, dataset: Dataset) -> str:
        return hash_settings(
            self.get_settings(),
            self.training_job.compute_fingerprint(dataset) if self.needs_models else dataset.digest,
        )

    def count_steps(self, dataset: Dataset) -> int:
        return NOMINAL_STEP_COUNT

    @staticmethod
    def decode_record(content: bytes, path: Path) -> RecordFields:
        return dict(msgspec.to_builtins(decode_defence_record(content, path)))

    def run_job(
        self, dataset: Dataset, hardware: Hardware, inputs: Sequence[bytes], snapshot: bytes | None = None
    ) -> JobGenerator:
        """`inputs` are the benign checkpoint, the victim's and the audit, each only if the job needs it."""
        yield from ()
        setting = Setting(self.training_job.seed, hardware)
        if self.needs_models:
            metrics = self._evaluate_model_defence(dataset, setting, list(inputs))
        else:
            metrics = self._evaluate_scanner(dataset, setting)
        record = {"version": RECORD_VERSION} | dataset.get_provenance() | self.get_settings()
        record |= {
            "fingerprint": self.compute_fingerprint(dataset),
            "sequence_number": self.sequence_number,
            "device": hardware.describe(),
            "versions": get_versions(),
        }
        return JobOutput(files.to_json(record | metrics))

    def _evaluate_scanner(self, dataset: Dataset, setting: Setting) -> RecordFields:
        scanner, job = self.spec.defence, self.training_job
        assert isinstance(scanner, ScanMethod)
        if job.attack:
            ground_truth = poison_dataset(dataset, job.attack, job.ratio, job.seed)
        else:
            ground_truth = PoisoningResult(dataset, np.empty(0, np.int64))
        scanned = ground_truth.dataset
        if self.noise_mm:
            scanned = add_noise(scanned, self.noise_mm, job.seed)
        start_time = time.monotonic()
        findings = scanner.scan_windows(scanned.train, scanned.layout, setting)
        return _measure_duration(start_time) | scoring.score_scan(findings, ground_truth)

    def _evaluate_model_defence(
        self, dataset: Dataset, setting: Setting, inputs: list[bytes]
    ) -> RecordFields:
        defence, attack = self.spec.defence, self.training_job.attack
        audit_output = inputs.pop() if self.spec.audit_source else None
        factory_model = self.training_job.factory_model
        checkpoints = [decode_model(content, "the defended model", factory_model) for content in inputs]
        checkpoint = checkpoints[-1]
        benign, predictor = checkpoints[0].model(setting.hardware), checkpoint.model(setting.hardware)
        trusted = select_trusted_windows(dataset, self.trusted_seconds)
        metrics = {
            "steps": checkpoint.record["steps"],
            **({} if factory_model else {"width": checkpoint.network.architecture.width}),
            "model_hash": hash_checkpoint(inputs[-1]),
            "available_trusted_seconds": round(trusted.frame_count / dataset.layout.true_fps, 1),
            "benign": scoring.score_model(benign, benign, dataset, attack),
            "before": scoring.score_model(predictor, benign, dataset, attack),
        }
        try:
            audit, audit_seconds = decode_audit_output(audit_output) if audit_output else (Audit(), 0.0)
            start_time = time.monotonic() - audit_seconds
            if isinstance(defence, RepairMethod):
                network = defence.repair_model(checkpoint, trusted, audit, setting).network
                metrics |= _measure_duration(start_time)
                repaired = Checkpoint(network, predictor.layout, {})
                metrics["after"] = scoring.score_model(
                    repaired.model(setting.hardware), benign, dataset, attack
                )
                if attack:
                    metrics |= _compare_relearning(repaired, checkpoints[0], dataset, attack, setting)
                return metrics
            if isinstance(defence, GuardMethod):
                detector = defence.calibrate_detector(predictor, trusted, audit, setting)
                metrics |= _measure_duration(start_time)
                return metrics | scoring.score_guard(detector, predictor, benign, dataset, attack)
            return metrics | {"seconds": round(audit_seconds, 1)} | scoring.score_audit(audit, attack)
        except UntestableError as error:
            return metrics | {"verdict": COULD_NOT_TEST, "untested": str(error)}
