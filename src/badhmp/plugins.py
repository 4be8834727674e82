"""Lookup by name of built-in modules and of the entry points of other packages."""

import importlib
import pkgutil
from dataclasses import dataclass
from importlib import metadata
from typing import Any

from badhmp.errors import InputError


def list_plugins(noun: str) -> list[str]:
    """Names of the entry points in the group `badhmp.<noun>s`, such as `badhmp.attacks`."""
    return sorted(metadata.entry_points(group=f"badhmp.{noun}s").names)


def find_entry_point(noun: str, name: str) -> metadata.EntryPoint | None:
    return next(iter(metadata.entry_points(group=f"badhmp.{noun}s", name=name)), None)


def load_plugin(noun: str, name: str) -> Any:
    """Import only the entry point `name`. Returns None if it does not exist."""
    entry_point = find_entry_point(noun, name)
    return None if entry_point is None else entry_point.load()


@dataclass(frozen=True)
class Registry[Kind]:
    noun: str
    """`attack` selects each module's `ATTACK` and the entry point group `badhmp.attacks`."""
    package: str

    @property
    def builtin_names(self) -> list[str]:
        search_paths = importlib.import_module(self.package).__path__
        return sorted(module.name.replace("_", "-") for module in pkgutil.iter_modules(search_paths))

    @property
    def names(self) -> list[str]:
        return [*self.builtin_names, *list_plugins(self.noun)]

    def get_module_name(self, builtin_name: str) -> str:
        return f"{self.package}.{builtin_name.replace('-', '_')}"

    def __getitem__(self, name: str) -> Kind:
        entry: Kind
        if name in self.builtin_names:
            module = importlib.import_module(self.get_module_name(name))
            entry = getattr(module, self.noun.upper())
        elif (entry := load_plugin(self.noun, name)) is None:
            raise InputError(f"unknown {self.noun} {name!r}. Choose from {', '.join(self.names)}.")
        return entry
