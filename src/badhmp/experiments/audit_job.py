"""One audit of one model, which the audit, repair and guard jobs of that model share."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from badhmp import files
from badhmp.datasets import Dataset
from badhmp.datasets.trusted import select_trusted_windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.audit.serialization import decode_audit, encode_audit
from badhmp.defences.base import AuditMethod
from badhmp.defences.setting import Setting, UntestableError
from badhmp.errors import InputError
from badhmp.experiments.defence_spec import DefenceSpec
from badhmp.experiments.factory_model import FactoryModel, decode_model
from badhmp.experiments.job_spec import RECORD_VERSION, JobGenerator, JobOutput, RecordFields, hash_settings
from badhmp.predictors.hardware import Hardware

NOMINAL_STEP_COUNT = 500
"""The weight of an audit or a defence in the progress bar, in training steps."""


def decode_audit_output(content: bytes) -> tuple[Audit, float]:
    """The audit and its run time in seconds. Raises `UntestableError` if the auditor raised it."""
    arrays = load(content)
    record = json.loads(arrays["record"].tobytes())
    if "untested" in record:
        raise UntestableError(record["untested"])
    return decode_audit(arrays["audit"].tobytes()), record["seconds"]


@dataclass(frozen=True, eq=False)
class AuditJob:
    """It has no access to the attack. Its output contains trusted motion, so it is not a record file."""

    auditor: DefenceSpec
    model_fingerprint: str
    seed: int
    trusted_seconds: float
    factory_model: FactoryModel | None = None

    def compute_fingerprint(self, dataset: Dataset) -> str:
        return hash_settings(
            self.auditor.name,
            self.auditor.identity,
            self.model_fingerprint,
            self.seed,
            self.trusted_seconds,
            dataset.digest,
        )

    def count_steps(self, dataset: Dataset) -> int:
        return NOMINAL_STEP_COUNT

    @staticmethod
    def decode_record(content: bytes, path: Path) -> RecordFields:
        try:
            record = load(content)["record"].tobytes()
        except (SafetensorError, KeyError) as error:
            raise InputError(f"{path}: is not the output of an audit ({error}).") from None
        return files.decode_versioned(record, RecordFields, path, RECORD_VERSION)

    def run_job(
        self, dataset: Dataset, hardware: Hardware, inputs: Sequence[bytes], snapshot: bytes | None = None
    ) -> JobGenerator:
        """`inputs` is the model's checkpoint."""
        yield from ()
        auditor = self.auditor.defence
        assert isinstance(auditor, AuditMethod)
        predictor = decode_model(inputs[0], "the audited model", self.factory_model).model(hardware)
        trusted = select_trusted_windows(dataset, self.trusted_seconds)
        record: RecordFields = {"version": RECORD_VERSION, "fingerprint": self.compute_fingerprint(dataset)}
        start_time = time.monotonic()
        try:
            audit = auditor.audit_model(predictor, trusted, Setting(self.seed, hardware))
        except UntestableError as error:
            audit, record["untested"] = Audit(), str(error)
        record["seconds"] = time.monotonic() - start_time
        parts = {"record": files.to_json(record), "audit": encode_audit(audit)}
        return JobOutput(save({name: np.frombuffer(part, np.uint8) for name, part in parts.items()}))
