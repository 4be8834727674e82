"""Plain functions as defences, and the registry of defences."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from badhmp.code_hash import hash_plugin
from badhmp.datasets import Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import (
    AuditMethod,
    Defence,
    GuardMethod,
    Judging,
    RepairMethod,
    RepairResult,
    ScanMethod,
)
from badhmp.defences.scan.findings import Findings
from badhmp.defences.setting import Setting
from badhmp.errors import InputError
from badhmp.motion import Layout
from badhmp.plugins import Registry
from badhmp.predictors import Network, Predictor
from badhmp.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class Scanner(ScanMethod):
    scan: Callable[[Windows, Layout, Setting], Findings]

    def scan_windows(self, windows: Windows, layout: Layout, setting: Setting) -> Findings:
        return self.scan(windows, layout, setting)


@dataclass(frozen=True)
class Auditor(AuditMethod):
    audit: Callable[[Predictor, Windows, Setting], Audit]

    def audit_model(self, predictor: Predictor, trusted: Windows, setting: Setting) -> Audit:
        return self.audit(predictor, trusted, setting)


@dataclass(frozen=True)
class Repairer(RepairMethod):
    repair: Callable[[Checkpoint, Windows, Setting], Network]

    def repair_model(
        self, checkpoint: Checkpoint, trusted: Windows, audit: Audit, setting: Setting
    ) -> RepairResult:
        return RepairResult(self.repair(checkpoint, trusted, setting))


@dataclass(frozen=True)
class Watcher(GuardMethod):
    calibrate: Callable[[Predictor, Windows, Setting], Judging]

    def calibrate_detector(
        self, predictor: Predictor, trusted: Windows, audit: Audit, setting: Setting
    ) -> Judging:
        return self.calibrate(predictor, trusted, setting)


DEFENCES: Registry[Defence] = Registry("defence", "badhmp.defences.methods")


def get_defence_identity(name: str) -> dict[str, object]:
    """The record fields that change when the code or the parameters of the defence `name` change."""
    defence = DEFENCES[name]
    identity = {"defence_version": defence.version, "defence_parameters": defence.get_parameters()}
    if name in DEFENCES.builtin_names:
        return identity
    return identity | {"defence_hash": hash_plugin(DEFENCES.noun, name, ["badhmp.defences"])}


def resolve_defence[Stage: Defence](method: str | Stage, stage: Callable[..., Stage]) -> tuple[str, Stage]:
    """The name and the instance for `method`: a registered name, or an instance of the class `stage`."""
    stage_class = cast(type[Stage], stage)  # mypy rejects an abstract class as a `type[Stage]` argument.
    defence = DEFENCES[method] if isinstance(method, str) and method in DEFENCES.names else method
    if isinstance(defence, stage_class):
        return method if isinstance(method, str) else type(defence).__name__, defence
    names = [name for name in DEFENCES.names if isinstance(DEFENCES[name], stage_class)]
    raise InputError(f"unknown method {method!r}. Choose from {', '.join(names)}.")
