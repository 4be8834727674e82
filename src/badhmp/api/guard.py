"""Calibrates, saves and loads the run-time guard."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from badhmp import files
from badhmp.api.defence_inputs import DefenceInputs, Groups, create_setting
from badhmp.api.models import AnyModel, PredictorFactory
from badhmp.api.module_loader import Description
from badhmp.api.replay import replay_input, summarize_statuses
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions, Windows
from badhmp.datasets.readers import is_fixed_dataset
from badhmp.defences.audit.findings import Audit
from badhmp.defences.guard import serialization
from badhmp.defences.guard.reference_guard import ReferenceDetector, ReferenceGuard
from badhmp.defences.guard.stream import Guard
from badhmp.defences.kinds import resolve_defence
from badhmp.defences.setting import SUSPICIOUS, Setting, UntestableError, get_verdict
from badhmp.errors import InputError
from badhmp.files import StrPath
from badhmp.predictors import Predictor
from badhmp.predictors.hardware import Hardware
from badhmp.training.metadata import read_metadata

_DEFAULT_METHOD = "limb-swap"


def _resolve_method(
    method: str | ReferenceGuard, false_alarms_per_hour: float | None, max_deviation_mm: float | None
) -> ReferenceGuard:
    _, resolved = resolve_defence(method, ReferenceGuard)
    if false_alarms_per_hour is not None:
        resolved = replace(resolved, false_alarms_per_hour=false_alarms_per_hour)
    return resolved if max_deviation_mm is None else replace(resolved, max_deviation_mm=max_deviation_mm)


def _run_audit(method: ReferenceGuard, predictor: Predictor, trusted: Windows, setting: Setting) -> Audit:
    """The guard does not depend on the audit, so one that cannot run is only reported."""
    if not method.auditor:
        return Audit(untested="the method has no auditor")
    try:
        return method.run_auditor(predictor, trusted, setting)
    except UntestableError as error:
        return Audit(untested=str(error))


def _calibrate_guard(
    inputs: DefenceInputs,
    method: ReferenceGuard,
    groups: Groups,
    seed: int,
    hardware: Hardware,
    progress: bool,
) -> Guard:
    with create_setting(seed, hardware, progress, groups) as requested_setting:
        setting = inputs.resolve_setting(requested_setting)
        try:
            trusted = inputs.get_trusted_windows(setting)
            audit = _run_audit(method, inputs.predictor, trusted, setting)
            detector = method.calibrate_detector(inputs.predictor, trusted, audit, setting)
        except UntestableError as error:
            raise InputError(f"{inputs.name}: cannot be guarded, since {error}.") from None
    return Guard.from_trusted_windows(detector, inputs.dataset.layout, inputs.trusted_motion.windows)


def calibrate_guard(
    model: AnyModel,
    data: StrPath | Dataset | None = None,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    method: str | ReferenceGuard = _DEFAULT_METHOD,
    false_alarms_per_hour: float | None = None,
    max_deviation_mm: float | None = None,
    groups: Groups = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> Guard:
    """Audit `model`, and calibrate a guard for the layout of `data` on its training split.

    `false_alarms_per_hour` and `max_deviation_mm` override those of `method`. The load keywords describe
    `data`. The guard takes mm with Y up, which `Guard.with_coordinates` changes.
    """
    guard_method = _resolve_method(method, false_alarms_per_hour, max_deviation_mm)
    inputs = DefenceInputs.load(
        model,
        data,
        LoadOptions(**load_keywords),
        device,
        precision,
        progress,
        weights=weights,
        description=description,
    )
    return _calibrate_guard(
        inputs, guard_method, groups, seed, Hardware.resolve_first(device, precision), progress
    )


def _restore_guard(
    path: Path,
    model: AnyModel | None,
    weights: StrPath | None,
    description: Description | None,
    max_deviation_mm: float | None,
    device: str,
    precision: str,
) -> tuple[Guard, PredictorFactory]:
    if not (tensors := serialization.read_calibration(path)):
        raise InputError(f"{path}: holds no guard. badhmp guard MODEL --data DATA --out FILE creates one.")
    if model is None and "badhmp" not in read_metadata(path.read_bytes()):
        raise InputError(
            f"{path}: contains a guard without its model. Run badhmp guard MODEL --guard-file {path}, or "
            "call load_guard(path, model). For a module, MODEL is package.module:factory --weights FILE."
        )
    factory = PredictorFactory(
        path if model is None else model, device, precision, weights=weights, description=description
    )
    restored_guard = serialization.restore_guard(
        path,
        tensors,
        lambda layout: factory.create_predictor(factory.layout or layout, path),
        Hardware.resolve_first(device, precision),
    )
    if max_deviation_mm is not None:
        if not isinstance(restored_guard.detector, ReferenceDetector):
            raise InputError(
                f"{path}: its guard has no reference, so max_deviation_mm does not apply. Recalibrate it "
                "with badhmp guard MODEL --data DATA --out FILE."
            )
        restored_guard.detector = replace(restored_guard.detector, max_deviation_mm=max_deviation_mm)
    return restored_guard, factory


def load_guard(
    path: StrPath,
    model: AnyModel | None = None,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    units: str | float = "mm",
    up: str = "y",
    max_deviation_mm: float | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Guard:
    """Load a saved guard. A module, ONNX model or function is not stored with it, so pass that as `model`.

    Its frames and forecasts have these `units` and `up` axis. `"model"` selects the model's own.
    """
    restored_guard, _ = _restore_guard(
        Path(path), model, weights, description, max_deviation_mm, device, precision
    )
    return restored_guard.with_coordinates(units=units, up=up)


def _describe_guard(calibrated_guard: Guard) -> dict[str, Any]:
    """The values that a guard without a reference lacks are None."""
    detector = calibrated_guard.detector
    reference = detector if isinstance(detector, ReferenceDetector) else None
    audit_untested = reference and reference.audit_untested
    return {
        "groups": list(detector.group_specs),
        "backdoored_limbs": list(detector.suspect_limbs),
        "audit_verdict": get_verdict(detector.suspect_limbs, audit_untested),
        "audit_untested": audit_untested,
        "false_alarms_per_hour": reference and reference.threshold.false_alarms_per_hour,
        "max_deviation_mm": reference and float(reference.max_deviation_mm),
        "held_out_seconds": reference and round(reference.held_out_seconds, 1),
        "joint_names": list(calibrated_guard.layout.skeleton.joint_names),
    }


def _find_saved_guard(model: AnyModel) -> Path | None:
    path = Path(model) if isinstance(model, str | Path) else None
    return path if path and path.is_file() and serialization.read_calibration(path) else None


def guard(
    model: AnyModel,
    data: StrPath | Dataset | None = None,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    guard_file: StrPath | None = None,
    input: StrPath | Dataset | None = None,
    out: StrPath | None = None,
    method: str | ReferenceGuard = _DEFAULT_METHOD,
    false_alarms_per_hour: float | None = None,
    max_deviation_mm: float | None = None,
    groups: Groups = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Calibrate on `data`, replay `input`, and save to `out`.

    Without `data`, the guard in `guard_file`, or one that is saved with `model`, is used, and only its
    `max_deviation_mm` can change. With `input`, the load keywords apply to whichever of `data` and `input`
    accepts them. The verdict is `suspicious` if the audit found a backdoor or `input` raised an alarm.
    """
    if guard_file and data is not None:
        raise InputError(f"{guard_file}: is already calibrated, so --data does not apply. Pass one of them.")
    with contextlib.ExitStack() as stack:
        if out:
            stack.enter_context(files.lock_output(Path(out)))
            files.check_output_available(Path(out), overwrite=overwrite)
        if data is None and (saved_path := Path(guard_file) if guard_file else _find_saved_guard(model)):
            calibration_options = {
                "--groups": groups,
                "--false-alarms-per-hour": false_alarms_per_hour is not None,
                "method": method != _DEFAULT_METHOD,
            }
            if option := next((name for name, is_set in calibration_options.items() if is_set), None):
                raise InputError(
                    f"{saved_path}: its saved guard is already calibrated, so {option} does not apply. "
                    "Pass --data to recalibrate it."
                )
            if not input:
                LoadOptions(**load_keywords).require_unset(saved_path, "neither --data nor --input is given")
            calibrated_guard, factory = _restore_guard(
                saved_path,
                model if guard_file else None,
                weights,
                description,
                max_deviation_mm,
                device,
                precision,
            )
            provenance: Mapping[str, Any] = factory.get_provenance(calibrated_guard.detector.predictor)
        else:
            data_keywords: LoadKeywords = (
                {} if input and (data is None or is_fixed_dataset(data)) else load_keywords
            )
            guard_method = _resolve_method(method, false_alarms_per_hour, max_deviation_mm)
            inputs = DefenceInputs.load(
                model,
                data,
                LoadOptions(**data_keywords),
                device,
                precision,
                progress,
                weights=weights,
                description=description,
            )
            hardware = Hardware.resolve_first(device, precision)
            provenance = {**inputs.model_provenance, **inputs.trusted_motion.summarize()}
            calibrated_guard = _calibrate_guard(inputs, guard_method, groups, seed, hardware, progress)
        result: dict[str, Any] = {"verdict": None, "flagged": []}
        if input:
            options = LoadOptions() if data and is_fixed_dataset(input) else LoadOptions(**load_keywords)
            result = summarize_statuses(replay_input(calibrated_guard, input, options))
        if out:
            files.write_file(Path(out), serialization.encode_guard(calibrated_guard))
    return result | {
        **provenance,
        **_describe_guard(calibrated_guard),
        "verdict": SUSPICIOUS if calibrated_guard.detector.suspect_limbs else result["verdict"],
        "input_verdict": result["verdict"],
        "out": out and str(out),
    }
