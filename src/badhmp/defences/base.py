"""The four stages of defence. A defence is a frozen dataclass whose fields are its parameters."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.guard.judge import Judgement
from badhmp.defences.scan.findings import Findings
from badhmp.defences.setting import Setting, UntestableError
from badhmp.motion import Layout, Positions
from badhmp.predictors import Network, Predictor
from badhmp.training.checkpoint import Checkpoint


def _serialize_parameter(value: object) -> Any:
    if is_dataclass(value):
        serialized = {item.name: _serialize_parameter(getattr(value, item.name)) for item in fields(value)}
        return {"class": type(value).__name__} | serialized if isinstance(value, Defence) else serialized
    if isinstance(value, tuple | list):
        return [_serialize_parameter(item) for item in value]
    if isinstance(value, dict):
        return {str(_serialize_parameter(key)): _serialize_parameter(item) for key, item in value.items()}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    # Functions, arrays and other objects are identified by the hash of a plug-in's code and data.
    return getattr(value, "__qualname__", type(value).__qualname__)


@dataclass(frozen=True, kw_only=True)
class Defence(ABC):
    kind: ClassVar[str]
    """The stage, as records store it."""
    version: int = 1
    """Incremented when the same parameters give another result."""

    def get_parameters(self) -> dict[str, Any]:
        """The fields other than `version`, as JSON values. They include those of an `auditor`."""
        return {
            item.name: _serialize_parameter(getattr(self, item.name))
            for item in fields(self)
            if item.name != "version"
        }


@dataclass(frozen=True, kw_only=True)
class ScanMethod(Defence):
    kind = "scanner"

    @abstractmethod
    def scan_windows(self, windows: Windows, layout: Layout, setting: Setting) -> Findings:
        """Find poisoned samples among untrusted `windows`."""


@dataclass(frozen=True, kw_only=True)
class AuditMethod(Defence):
    kind = "auditor"

    @abstractmethod
    def audit_model(self, predictor: Predictor, trusted: Windows, setting: Setting) -> Audit:
        """Search `predictor` for a backdoor."""


@dataclass(frozen=True, kw_only=True)
class AuditConsumer(Defence):
    """A defence that takes an audit as an argument, so that one audit can serve several defences."""

    auditor: AuditMethod | None = None
    """The caller passes the result of this method, or an empty `Audit()` for None."""

    def run_auditor(self, predictor: Predictor, trusted: Windows, setting: Setting) -> Audit:
        return self.auditor.audit_model(predictor, trusted, setting) if self.auditor else Audit()


@dataclass(frozen=True)
class RepairResult:
    network: Network
    held_out: Windows | None = field(default=None, kw_only=True)
    """The trusted windows that `network` did not learn from, if there are any."""
    kept_weight_count: int | None = field(default=None, kw_only=True)
    """Values that a newly initialized `network` kept from the model. None for further training."""


@dataclass(frozen=True, kw_only=True)
class RepairMethod(AuditConsumer):
    kind = "repairer"

    @abstractmethod
    def repair_model(
        self, checkpoint: Checkpoint, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        """Train a new network. That of `checkpoint` is left unchanged."""

    def repair_predictor(
        self, predictor: Predictor, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        """Train a built-in network that replaces a model without trainable weights. Optional."""
        raise UntestableError(
            "it has no trainable weights, which this method needs. The default method, unlearning, needs none"
        )


class Judging(Protocol):
    def __call__(self, histories: Positions) -> Judgement: ...


@dataclass(frozen=True, kw_only=True)
class GuardMethod(AuditConsumer):
    kind = "watcher"

    @abstractmethod
    def calibrate_detector(
        self, predictor: Predictor, trusted: Windows, audit: Audit, setting: Setting
    ) -> Judging:
        """Build a detector of triggered histories."""
