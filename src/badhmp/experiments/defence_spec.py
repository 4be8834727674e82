"""A defence with the name and identity under which its results are recorded."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from badhmp.code_hash import get_package_name, get_plugin_version, hash_code
from badhmp.defences.base import AuditConsumer, AuditMethod, Defence, ScanMethod
from badhmp.defences.guard.reference_guard import ReferenceGuard
from badhmp.defences.kinds import DEFENCES, get_defence_identity
from badhmp.errors import InputError
from badhmp.experiments.job_spec import RecordFields
from badhmp.version import __version__


@dataclass(frozen=True, eq=False)
class DefenceSpec:
    name: str
    identity: RecordFields
    """The version, parameters and hash. It is computed once, so a later edit cannot relabel a result."""
    instance: Defence | None = None
    """None for a registered defence, which a Ray worker loads by `name` and need not unpickle."""
    auditor: "DefenceSpec | None" = None
    """The method whose audit the defence takes as an argument."""

    @property
    def defence(self) -> Defence:
        return self.instance or DEFENCES[self.name]

    @property
    def needs_models(self) -> bool:
        return not isinstance(self.defence, ScanMethod)

    @property
    def audit_source(self) -> "DefenceSpec | None":
        """The method of the `AuditJob` that the defence depends on."""
        return self if isinstance(self.defence, AuditMethod) else self.auditor


def flatten_parameters(parameters: Mapping[str, Any]) -> dict[str, str]:
    """The JSON text of each leaf by its dotted path, such as `auditor.schedule.stages.0.step_count`."""
    leaves: dict[str, str] = {}
    for name, value in parameters.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if isinstance(value, dict):
            leaves |= {f"{name}.{path}": text for path, text in flatten_parameters(value).items()}
        else:
            leaves[name] = json.dumps(value, ensure_ascii=False)
    return leaves


def _is_builtin(value: object) -> bool:
    """Whether `value` consists only of badhmp's dataclasses and of values that `get_parameters` stores."""
    if is_dataclass(value):
        return get_package_name(type(value).__module__) == "badhmp" and all(
            _is_builtin(getattr(value, field.name)) for field in fields(value)
        )
    if isinstance(value, tuple | list):
        return all(map(_is_builtin, value))
    if isinstance(value, dict):
        return all(map(_is_builtin, value.items()))
    if isinstance(value, np.generic):
        value = value.item()
    return value is None or isinstance(value, str | int | float)


def _find_nearest_builtin_name(defence: Defence) -> str | None:
    """The built-in defence of the same class from which the fewest parameters differ."""
    parameters = flatten_parameters(defence.get_parameters()).items()
    difference_counts = {
        name: len(parameters - flatten_parameters(DEFENCES[name].get_parameters()).items())
        for name in DEFENCES.builtin_names
        if type(DEFENCES[name]) is type(defence)
    }
    return min(difference_counts, key=difference_counts.__getitem__, default=None)


def _normalize_identity(identity: RecordFields) -> RecordFields:
    """Replace infinity and NaN, which a JSON record cannot store, with their names."""
    return dict(json.loads(json.dumps(identity), parse_constant=str))


def _build_instance_spec(defence: Defence, parent_hash: str | None = None) -> DefenceSpec:
    """`parent_hash` is the `defence_hash` of the defence whose auditor this is."""
    identity = {"defence_version": defence.version, "defence_parameters": defence.get_parameters()}
    builtin_name = _find_nearest_builtin_name(defence) if _is_builtin(defence) else None
    if not _is_builtin(defence):
        identity["defence_hash"] = hash_code(defence, type(defence).__module__, [__version__, parent_hash])
    return DefenceSpec(builtin_name or type(defence).__name__, _normalize_identity(identity), defence)


def _build_spec(method: str | Defence) -> DefenceSpec:
    defence = DEFENCES[method] if isinstance(method, str) else method
    if not isinstance(defence, Defence):
        raise InputError(f"defence {method!r} has type {type(defence).__name__}; expected a Defence.")
    if not isinstance(method, str):
        return _build_instance_spec(defence)
    identity = get_defence_identity(method)
    if "defence_hash" in identity and (version := get_plugin_version(DEFENCES.noun, method)):
        identity["distribution_version"] = version
    return DefenceSpec(method, _normalize_identity(identity))


def resolve_defence_specs(methods: Iterable[str | Defence]) -> list[DefenceSpec]:
    """A spec for each distinct name or instance. Defences with the same auditor share its spec."""
    specs: dict[str, DefenceSpec] = {}
    for spec in map(_build_spec, methods):
        key = json.dumps([spec.name, spec.identity["defence_parameters"]])
        if specs.setdefault(key, spec).identity != spec.identity:
            raise InputError(
                f"two defences have the name {spec.name} and the same recorded parameters, but different "
                "code or versions. Give each a distinct class, function name or string or numeric field."
            )
    auditors = {id(spec.defence): spec for spec in specs.values()}

    def attach_auditor(spec: DefenceSpec) -> DefenceSpec:
        if not isinstance(spec.defence, AuditConsumer) or (auditor := spec.defence.auditor) is None:
            return spec
        if type(spec.defence) is ReferenceGuard:
            return spec  # It reports the audit to the user, and no score or forecast depends on it.
        if id(auditor) not in auditors:
            auditors[id(auditor)] = _build_instance_spec(auditor, spec.identity.get("defence_hash"))
        return replace(spec, auditor=auditors[id(auditor)])

    return list(map(attach_auditor, specs.values()))
