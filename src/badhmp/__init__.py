"""A backdoor toolkit for 3D human motion prediction. Each command is a function of the same name here."""

import importlib
from typing import TYPE_CHECKING, Any

from badhmp.errors import BadHMPError, DivergedError, InputError
from badhmp.version import __version__ as __version__

if TYPE_CHECKING:
    from badhmp.api.audit import audit
    from badhmp.api.benchmark import benchmark
    from badhmp.api.data import data_convert, data_fetch, data_info
    from badhmp.api.evaluate import evaluate
    from badhmp.api.export import export
    from badhmp.api.forecast import forecast
    from badhmp.api.guard import calibrate_guard, guard, load_guard
    from badhmp.api.models import load_model, wrap
    from badhmp.api.poison import poison
    from badhmp.api.repair import repair
    from badhmp.api.reproduce import reproduce
    from badhmp.api.run import run
    from badhmp.api.scan import scan
    from badhmp.api.torch_data import apply_trigger, load_torch_dataset
    from badhmp.api.train import train
    from badhmp.api.view import view
    from badhmp.datasets import load_dataset
    from badhmp.defences.guard.stream import Guard, Status
    from badhmp.motion import Motion, Skeleton


__all__ = [
    "BadHMPError",
    "DivergedError",
    "Guard",
    "InputError",
    "Motion",
    "Skeleton",
    "Status",
    "apply_trigger",
    "audit",
    "benchmark",
    "calibrate_guard",
    "data_convert",
    "data_fetch",
    "data_info",
    "evaluate",
    "export",
    "forecast",
    "guard",
    "load_dataset",
    "load_guard",
    "load_model",
    "load_torch_dataset",
    "poison",
    "repair",
    "reproduce",
    "run",
    "scan",
    "train",
    "view",
    "wrap",
]

# Loaded on first use, so that importing the package does not import PyTorch.
_LAZY_IMPORTS = {
    "Motion": "motion",
    "Skeleton": "motion",
    "data_fetch": "api.data",
    "data_info": "api.data",
    "evaluate": "api.evaluate",
    "load_dataset": "datasets",
    "load_model": "api.models",
    "wrap": "api.models",
    "apply_trigger": "api.torch_data",
    "load_torch_dataset": "api.torch_data",
    "data_convert": "api.data",
    "export": "api.export",
    "forecast": "api.forecast",
    "poison": "api.poison",
    "reproduce": "api.reproduce",
    "run": "api.run",
    "train": "api.train",
    "audit": "api.audit",
    "benchmark": "api.benchmark",
    "calibrate_guard": "api.guard",
    "guard": "api.guard",
    "load_guard": "api.guard",
    "repair": "api.repair",
    "scan": "api.scan",
    "view": "api.view",
    "Guard": "defences.guard.stream",
    "Status": "defences.guard.stream",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'badhmp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"badhmp.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
