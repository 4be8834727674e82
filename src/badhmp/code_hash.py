"""A hash of the code and parameters of a plug-in or a factory, for use in fingerprints.

It covers the source files of the tracked modules that a value refers to, and the values of their globals. A
module is tracked if it is in the plug-in's package, or is outside badhmp, the standard library and
site-packages. Files that the code reads while it runs are not covered.
"""

import argparse
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import json
import pickle
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from badhmp.plugins import find_entry_point

_SCALAR_TYPES = (types.NoneType, int, float, complex, str, bytes, range, PurePath, enum.Enum, np.generic)
_NAMED_CONSTANT_TYPES = (torch.dtype, torch.device, np.dtype, np.ufunc)
_PARAMETER_HOLDER_TYPES = (types.SimpleNamespace, argparse.Namespace, torch.nn.Module)
_CODE_SUFFIXES = (".py", ".so", ".pyd")
_SCRIPT_MODULE = "__main__"
"""The globals of a script or notebook include its results, so only those that a function reads are hashed."""


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def get_package_name(module_name: object) -> str:
    """The name of the top-level package."""
    return str(module_name).partition(".")[0]


def _find_locations(package_name: str) -> list[Path]:
    """The file of a module or the directories of a package, without importing it."""
    if package_name in sys.stdlib_module_names:
        return []
    module = sys.modules.get(package_name)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package_name)
    if spec is None:
        return []
    return [Path(location) for location in spec.submodule_search_locations or [spec.origin] if location]


def _iterate_operands(code: types.CodeType, operation: str) -> Iterator[str]:
    """The operand of each instruction named `operation` in `code` and its nested functions."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == operation:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_operands(constant, operation)


def _reduce_object(value: object) -> object:
    """The constructor, arguments, state and items that pickle would store, or the name of a global."""
    reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return (
        reduced if isinstance(reduced, str) else (*reduced[:3], *(list(part or ()) for part in reduced[3:5]))
    )


class _Describer:
    """Converts a value, and the tracked code that it refers to, to JSON types."""

    def __init__(self, plugin_package: str, *, reduces_objects: bool = False) -> None:
        self._plugin_package = plugin_package
        self._reduces_objects = reduces_objects
        """Whether a library's object, such as a configuration, is described by what pickle would store."""
        self._visited: dict[int, tuple[int, object]] = {}
        """The visit index of each object, with a reference that keeps its `id` from being reused."""
        self.source_hashes: dict[str, object] = {}
        self.module_globals: dict[str, object] = {}

    def _is_tracked(self, module_name: object) -> bool:
        package_name = get_package_name(module_name)
        if package_name in ("", "badhmp"):
            return False
        return package_name in (self._plugin_package, _SCRIPT_MODULE) or any(
            path.exists() and {"site-packages", "dist-packages"}.isdisjoint(path.parts)
            for path in _find_locations(package_name)
        )

    def _add_package_sources(self, module_name: str) -> None:
        """The whole top-level package, since a function can import any part of it when it is called."""
        package_name = get_package_name(module_name)
        if package_name not in self.source_hashes:
            self.source_hashes[package_name] = {
                path.relative_to(root.parent).as_posix(): _hash_bytes(
                    path.read_bytes().replace(b"\r\n", b"\n")
                )
                for root in _find_locations(package_name)
                for path in (root, *sorted(root.rglob("*")))
                if path.suffix in _CODE_SUFFIXES and path.is_file()
            }

    def add_module(self, name: str) -> None:
        if name in (_SCRIPT_MODULE, *self.module_globals) or not (
            name in sys.modules and self._is_tracked(name)
        ):
            return
        self.module_globals[name] = None
        self._add_package_sources(name)
        # Which submodules are attributes depends on what else has been imported.
        namespace = vars(sys.modules[name])
        # Among a module's globals, such objects are mostly state: generators, clients and the environment.
        reduces_objects, self._reduces_objects = self._reduces_objects, False
        self.module_globals[name] = self._describe_namespace(
            {key: value for key, value in namespace.items() if f"{name}.{key}" not in sys.modules}
        )
        self._reduces_objects = reduces_objects

    def _describe_namespace(self, namespace: Mapping[str, object]) -> dict[str, object]:
        """Omits the interpreter's entries, and private containers, which are assumed to be caches."""
        return {
            name: self.describe_value(value)
            for name, value in namespace.items()
            if not name.startswith("__") or isinstance(value, types.FunctionType)
            if not (name.startswith("_") and isinstance(value, dict | list | set))
            if not name.startswith("__annotate")
        }

    def _describe_definition(self, definition: type | types.FunctionType) -> object:
        """Includes bytecode, which distinguishes a plug-in that was edited but not reloaded."""
        if not self._is_tracked(definition.__module__):
            return definition.__qualname__
        self.add_module(definition.__module__)
        if isinstance(definition, type):
            return [self.describe_value(definition.__bases__), self._describe_namespace(vars(definition))]
        code = definition.__code__
        for module_name in filter(self._is_tracked, _iterate_operands(code, "IMPORT_NAME")):
            self._add_package_sources(module_name)
        closure = [cell.cell_contents for cell in definition.__closure__ or () if cell != types.CellType()]
        referenced_globals = {
            name: definition.__globals__.get(name)
            for name in _iterate_operands(code, "LOAD_GLOBAL")
            if definition.__module__ == _SCRIPT_MODULE
        }
        return [
            self.describe_value((code, definition.__defaults__, definition.__kwdefaults__, closure)),
            self._describe_namespace(referenced_globals),
        ]

    def _describe_object(self, value: Any) -> object:
        if isinstance(value, type | types.FunctionType):
            return self._describe_definition(value)
        if isinstance(value, dict | types.MappingProxyType):
            return [self.describe_value(item) for item in value.items()]
        if isinstance(value, list):
            return [self.describe_value(item) for item in value]
        if isinstance(value, functools.partial):
            return self.describe_value((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self.describe_value((value.__func__, value.__self__))
        if isinstance(value, staticmethod | classmethod):
            return self.describe_value(value.__func__)
        if isinstance(value, property):
            return self.describe_value((value.fget, value.fset))
        if isinstance(value, functools.cached_property):
            return self.describe_value(value.func)
        if isinstance(value, types.BuiltinFunctionType):
            return value.__qualname__
        if isinstance(value, _PARAMETER_HOLDER_TYPES) or self._is_tracked(type(value).__module__):
            return self.describe_value((type(value), object.__getstate__(value)))
        if dataclasses.is_dataclass(value):
            field_values = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return self.describe_value((type(value), field_values))
        # Any other object of a library is opaque, unless it is a decorator such as `functools.cache`.
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        if wrapped is None and self._reduces_objects:
            with contextlib.suppress(TypeError, RuntimeError, pickle.PicklingError):
                return self.describe_value(_reduce_object(value))
        return self.describe_value(wrapped)

    def describe_value(self, value: Any) -> object:
        if isinstance(value, (*_SCALAR_TYPES, *_NAMED_CONSTANT_TYPES)):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe_value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(self.describe_value(item)) for item in value)
        if isinstance(value, torch.Tensor):
            return [
                value.shape,
                self.describe_value(value.detach().cpu().flatten().view(torch.uint8).numpy()),
            ]
        if isinstance(value, np.ndarray):
            return [value.shape, _hash_bytes(value.tobytes())]
        if isinstance(value, types.CodeType):
            return [value.co_code.hex(), value.co_names, self.describe_value(value.co_consts)]
        if isinstance(value, types.ModuleType):
            self.add_module(value.__name__)
            return value.__name__
        if id(value) in self._visited:
            return self._visited[id(value)][0]
        self._visited[id(value)] = len(self._visited), value
        return self._describe_object(value)


def hash_code(
    value: object, module_name: str, versions: Iterable[str | None] = (), *, reduces_objects: bool = False
) -> str:
    """Hash `value` and `versions`. The package of the module `module_name` is tracked."""
    describer = _Describer(get_package_name(module_name), reduces_objects=reduces_objects)
    description = describer.describe_value(value)
    describer.add_module(module_name)
    parts = [description, describer.source_hashes, describer.module_globals, list(versions)]
    return _hash_bytes(json.dumps(parts).encode())


def hash_factory(factory: object, versions: Iterable[str | None] = ()) -> str:
    """Hash a callable with its arguments. The package that defines it is tracked, unless that is PyTorch."""
    function = factory
    while isinstance(function, functools.partial):
        function = function.func
    module_name = getattr(function, "__module__", None) or ""
    module_name = "" if get_package_name(module_name) == "torch" else module_name
    return hash_code(factory, module_name, versions, reduces_objects=True)


def find_local_modules(value: object) -> list[types.ModuleType]:
    """The imported modules outside site-packages that `value` refers to, directly or through each other."""
    describer = _Describer("")
    describer.describe_value(value)
    return [sys.modules[name] for name in describer.module_globals]


def get_plugin_version(noun: str, name: str) -> str | None:
    """The version of the distribution that has the entry point `name` of `badhmp.{noun}s`."""
    entry_point = find_entry_point(noun, name)
    return entry_point.dist.version if entry_point and entry_point.dist else None


def hash_plugin(noun: str, name: str, libraries: Iterable[str] = ()) -> str:
    """Hash the entry point `name` of `badhmp.{noun}s`, and the version of its distribution.

    `libraries` are imported modules that it may call. The `__version__` of their packages is included.
    """
    entry_point = find_entry_point(noun, name)
    assert entry_point is not None
    library_versions = [sys.modules[get_package_name(library)].__version__ for library in libraries]
    versions = [get_plugin_version(noun, name), *library_versions]
    return hash_code(entry_point.load(), entry_point.module, versions)
