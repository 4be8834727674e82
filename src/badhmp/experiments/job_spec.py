"""The interface of a job: a function of its settings, its dataset and the outputs of its dependencies."""

import hashlib
import json
import platform
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from badhmp.datasets import Dataset
from badhmp.predictors.hardware import Hardware
from badhmp.training.loop import Trainer
from badhmp.version import __version__

RecordFields = dict[str, Any]
"""All or part of a record, as JSON values under the stored keys."""

RECORD_VERSION = 1


def get_versions() -> dict[str, str]:
    return {"badhmp": __version__, "torch": str(torch.__version__), "python": platform.python_version()}


def hash_settings(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class JobOutput:
    content: bytes
    """The output file, which contains the record."""
    windows_per_second: float | None = None


JobGenerator = Generator[Trainer, None, JobOutput]


class JobSpec(Protocol):
    def compute_fingerprint(self, dataset: Dataset) -> str:
        """A hash of everything that determines the output."""

    def count_steps(self, dataset: Dataset) -> int:
        """The number of training steps or, for a job without any, a number that takes about as long."""

    def decode_record(self, content: bytes, path: Path) -> RecordFields:
        """Extract the record from an output file. Raises `InputError` if `content` is invalid."""

    def run_job(
        self, dataset: Dataset, hardware: Hardware, inputs: Sequence[bytes], snapshot: bytes | None
    ) -> JobGenerator:
        """`inputs` are the outputs of the dependencies. Yields its trainer wherever a snapshot is valid."""
