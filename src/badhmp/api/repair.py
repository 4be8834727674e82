"""Removes a backdoor from a model."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import msgspec
import numpy as np

from badhmp import files
from badhmp.api import module_repair, repair_errors
from badhmp.api.defence_inputs import DefenceInputs, Groups, create_setting
from badhmp.api.models import AnyModel
from badhmp.api.module_loader import Description
from badhmp.api.predictor_repair import restrict_to_modelled_joints
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions, Windows
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import AuditMethod, RepairMethod, RepairResult
from badhmp.defences.common.trusted import TrustedSampler
from badhmp.defences.kinds import resolve_defence
from badhmp.defences.setting import Setting, UntestableError, get_verdict
from badhmp.errors import InputError, prefix_errors
from badhmp.files import StrPath
from badhmp.motion import Positions
from badhmp.predictors import NetworkPredictor, Predictor
from badhmp.predictors.external.array import ArrayPredictor
from badhmp.predictors.external.interface import ModelInterface
from badhmp.predictors.external.model_spec import ModelSpec
from badhmp.predictors.external.module import ModulePredictor
from badhmp.predictors.external.module_network import ModuleNetwork
from badhmp.predictors.external.weights import encode_weights
from badhmp.predictors.hardware import Hardware
from badhmp.predictors.retarget import retarget_predictor
from badhmp.report.repair import render_repair_page
from badhmp.report.scenes import build_comparison_scene, replace_future
from badhmp.training.checkpoint import Checkpoint, encode_checkpoint

_INHERITED_KEYS = ("dataset", "synthetic", "data_hash", "model", "preset", "recipe", "interface")
_ARCHITECTURE_KEYS = ("model", "preset", "recipe")
"""They do not describe a network with another architecture."""
_SAMPLER = TrustedSampler(256)


@dataclass(frozen=True)
class _Outcome:
    """`original`, `repaired` and `trusted` have the same layout."""

    original: Predictor
    repaired: NetworkPredictor
    trusted: Windows
    repair_result: RepairResult

    @property
    def scored_windows(self) -> Windows:
        return self.repair_result.held_out or self.trusted


def _run_audit(auditor: AuditMethod, predictor: Predictor, trusted: Windows, setting: Setting) -> Audit:
    try:
        return auditor.audit_model(predictor, trusted, setting)
    except UntestableError as error:
        return Audit(untested=str(error))


def _run_method(
    method: RepairMethod, inputs: DefenceInputs, trusted: Windows, audit: Audit, setting: Setting
) -> _Outcome:
    original = inputs.predictor
    if isinstance(original, ModulePredictor):
        with module_repair.suggest_replacement():
            module_copy = module_repair.copy_as_network(original, inputs.name)
            checkpoint = module_repair.create_training_checkpoint(module_copy)
            module_repair.check_gradients(checkpoint, original.module, trusted)
        setting = replace(setting, hardware=module_copy.hardware)
        result = method.repair_model(checkpoint, trusted, audit, setting)
        network = module_repair.reload_network(module_copy.network, result.network)
    elif isinstance(original, NetworkPredictor):
        result = method.repair_model(Checkpoint.from_predictor(original), trusted, audit, setting)
        network = result.network
    else:
        with prefix_errors(inputs.name):
            original, trusted = restrict_to_modelled_joints(original, trusted)
        result = method.repair_predictor(original, trusted, audit, setting)
        network = result.network
    return _Outcome(original, NetworkPredictor(network, original.layout, setting.hardware), trusted, result)


def _build_record(
    model: AnyModel, original: Predictor, repaired: NetworkPredictor, sample: Positions
) -> dict[str, Any]:
    """What the new checkpoint records about `original`. `sample` has windows in its layout."""
    if isinstance(original, NetworkPredictor):
        is_same = repaired.network.architecture == original.network.architecture
        keys = (key for key in _INHERITED_KEYS if is_same or key not in _ARCHITECTURE_KEYS)
        return {key: original.record[key] for key in keys if key in original.record}
    if isinstance(original, ArrayPredictor):
        onnx_path = Path(model) if isinstance(model, str | Path) and _is_onnx_path(Path(model)) else None
        interface = ModelInterface.from_predictor(original, sample[:2, : original.layout.history], onnx_path)
        return {"interface": msgspec.to_builtins(interface)}
    return {}


def _is_onnx_path(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _compare_forecasts(outcome: _Outcome) -> dict[str, Positions]:
    """Of a few scored windows, the one with the median displacement, followed by each model's forecast."""
    layout, scored = outcome.repaired.layout, outcome.scored_windows
    windows = scored[:: 1 + len(scored) // 32]
    displacements = np.linalg.norm(windows[:, -1] - windows[:, layout.history - 1], axis=-1).mean(1)
    window = windows[displacements.argsort()[len(windows) // 2]]
    predictors = {"before repair": outcome.original, "after repair": outcome.repaired}
    return {"recorded": window} | {
        label: replace_future(window, predictor.forecast(window[: layout.history]))
        for label, predictor in predictors.items()
    }


def repair(
    model: AnyModel,
    data: StrPath | Dataset | None = None,
    *,
    out: StrPath,
    weights: StrPath | None = None,
    description: Description | None = None,
    method: str | RepairMethod = "unlearning",
    groups: Groups = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Write a repaired model to `out`, and a report to the same directory.

    For a `torch.nn.Module`, which is left unchanged, `out` is a safetensors file of its state dictionary.
    For any other model it is a checkpoint. The verdict is that of an audit of the new model, and is never
    `nothing-found` if its clean error is much higher.
    """
    path, hardware = Path(out), Hardware.resolve_first(device, precision)
    if _is_onnx_path(path):
        raise InputError(
            f"{path}: repair writes a safetensors file. Choose a name that ends in .safetensors, "
            "and convert that file with badhmp export."
        )
    report_name, sidecar_name = f"{path.name.removesuffix('.safetensors')}.html", f"{path.name}.json"
    may_have_description = (
        weights is not None or description is not None or isinstance(model, ModulePredictor)
    )
    names = (path.name, report_name, *[sidecar_name] * may_have_description)
    with (
        files.reserve_output_directory(
            path.parent, names, overwrite=overwrite, inputs=[model, weights, description], lock=path
        ) as staged,
        create_setting(seed, hardware, progress, groups) as requested_setting,
    ):
        assert staged
        method_name, repairer = resolve_defence(method, RepairMethod)
        # A method that needs no audit is still verified with the default one.
        auditor = repairer.auditor or resolve_defence("trigger-search", AuditMethod)[1]
        options = LoadOptions(**load_keywords)
        inputs = DefenceInputs.load(
            model, data, options, device, precision, progress, weights=weights, description=description
        )
        original, setting = inputs.predictor, inputs.resolve_setting(requested_setting)
        trusted = inputs.get_trusted_windows(setting)
        try:
            sample = _SAMPLER.sample_motion(trusted, original.layout, setting)
            audit = _run_audit(auditor, original, trusted, setting) if repairer.auditor else Audit()
            outcome = _run_method(repairer, inputs, trusted, audit, setting)
        except UntestableError as error:
            raise InputError(f"{inputs.name}: cannot be repaired, since {error}.") from None
        repaired, repair_result = outcome.repaired, outcome.repair_result
        # It differs from `repaired` if the model takes a subset of its skeleton's joints.
        full_repaired = retarget_predictor(repaired, original.layout, path.name, inputs.name)
        initial_audit = audit if repairer.auditor else _run_audit(auditor, original, trusted, setting)
        final_audit = _run_audit(auditor, full_repaired, trusted, setting)

        measurements = inputs.get_provenance(setting) | {
            "method": method_name,
            "fps": inputs.dataset.layout.fps,
        }
        measurements |= final_audit.summarize() | {"before": initial_audit.summarize()}
        measurements |= repair_errors.measure_clean_errors(inputs, original, repaired)
        measurements["trusted_error"] = repair_errors.measure_trusted_errors(
            outcome.original, repaired, outcome.scored_windows
        ) | {"held_out": bool(repair_result.held_out)}
        degraded = repair_errors.find_degradation(measurements)
        untested = final_audit.untested or degraded
        is_module = isinstance(repaired.network, ModuleNetwork)
        result = (
            {"degraded": degraded}
            | measurements
            | {
                "verdict": get_verdict(final_audit.limb, untested),
                "untested": untested,
                "out_kind": "state-dict" if is_module else "checkpoint",
                "kept_weight_count": repair_result.kept_weight_count,
            }
        )
        if isinstance(repaired.network, ModuleNetwork):
            # Without metadata, the file has the hash of the module that loads it.
            content = encode_weights(repaired.network.module)
        else:
            record = _build_record(model, original, repaired, sample) | {
                "defence": method_name,
                "repair": result,
            }
            content = encode_checkpoint(Checkpoint(repaired.network, repaired.layout, record))
        staged.write(path.name, content)
        result |= {
            "repaired_hash": hashlib.sha256(content).hexdigest(),
            "out": str(path),
            "report": str(path.with_name(report_name)),
        }
        spec = original.spec if isinstance(original, ModulePredictor) and may_have_description else None
        if spec and spec != ModelSpec(inputs.dataset.layout):
            # Without it, `weights=out` would give the module the data's layout in mm with Y up.
            staged.write(sidecar_name, json.dumps(spec.to_dict(), indent=2))
            result["description"] = str(path.with_name(sidecar_name))
        clean_scene = build_comparison_scene(
            "Forecasts of trusted motion", repaired.layout, _compare_forecasts(outcome)
        )
        staged.write(report_name, render_repair_page(result, initial_audit, full_repaired, clean_scene))
    return result
