"""Audits a model for backdoors."""

from typing import Any, Unpack

import numpy as np

from badhmp import files
from badhmp.api.defence_inputs import DefenceInputs, Groups, create_setting
from badhmp.api.models import AnyModel
from badhmp.api.module_loader import Description
from badhmp.datasets import Dataset, LoadKeywords, LoadOptions
from badhmp.datasets.serialization import write_dataset
from badhmp.defences.audit.findings import Audit
from badhmp.defences.base import AuditMethod
from badhmp.defences.kinds import resolve_defence
from badhmp.defences.setting import UntestableError
from badhmp.files import StrPath
from badhmp.predictors.hardware import Hardware
from badhmp.report.audit import render_audit_page

_OUTPUT_NAMES = ("findings.json", "report.html", "recovered.npz")


def audit(
    model: AnyModel,
    data: StrPath | Dataset | None = None,
    *,
    weights: StrPath | None = None,
    description: Description | None = None,
    out: StrPath | None = None,
    method: str | AuditMethod = "trigger-search",
    groups: Groups = None,
    max_seconds: float = 3600,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: bool = False,
    **load_keywords: Unpack[LoadKeywords],
) -> dict[str, Any]:
    """Search `model` for a backdoor, with `data` as trusted motion. Its test split is never used."""
    with (
        files.reserve_output_directory(
            out, _OUTPUT_NAMES, overwrite=overwrite, inputs=[model, data]
        ) as staged,
        create_setting(
            seed, Hardware.resolve_first(device, precision), progress, groups, max_seconds
        ) as requested_setting,
    ):
        method_name, auditor = resolve_defence(method, AuditMethod)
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
        setting, layout = inputs.resolve_setting(requested_setting), inputs.predictor.layout
        try:
            audit_result = auditor.audit_model(inputs.predictor, inputs.get_trusted_windows(setting), setting)
        except UntestableError as error:
            audit_result = Audit(untested=str(error))
        result = inputs.get_provenance(setting) | {"method": method_name} | audit_result.summarize()
        if staged:
            if audit_result.limb:
                windows = np.stack([suspect.window for suspect in audit_result.backdoors])
                with staged.open("recovered.npz") as stream:
                    write_dataset(stream, Dataset.from_windows("recovered", layout, windows))
            staged.write("report.html", render_audit_page(result, layout, audit_result))
            staged.write("findings.json", files.to_json(result))
    return result
