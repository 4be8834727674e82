"""Imports and calls a factory of modules, which the user names as `package.module:factory`."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import nn

from badhmp.errors import InputError
from badhmp.motion import Layout

ModuleFactory = Callable[..., nn.Module]
"""Takes no argument, or the `Layout`."""


def is_factory_name(name: object) -> bool:
    """Whether `name` is `package.module:factory`, and is neither an existing path nor a Windows path."""
    if not isinstance(name, str) or name.count(":") != 1 or PureWindowsPath(name).drive:
        return False
    return all(map(str.isidentifier, name.replace(":", ".").split("."))) and not os.path.lexists(name)


def _import_module(module_name: str) -> Any:
    """The current directory has priority during this import only, so that it shadows no later one."""
    directory = str(Path.cwd())
    sys.path.insert(0, directory)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(module_name)
    finally:
        sys.path.remove(directory)
        if directory not in sys.path:
            sys.path.append(directory)


def import_factory(name: str) -> ModuleFactory:
    """Import the callable `package.module:factory`, from the current directory or an installed package."""
    if not is_factory_name(name):
        raise InputError(f"{name}: is not the name of a factory; expected package.module:factory.")
    module_name, _, attribute_path = name.partition(":")
    try:
        python_module = _import_module(module_name)
    except ModuleNotFoundError as error:
        hint = " Omit the suffix .py." * module_name.endswith(".py")
        raise InputError(f"{name}: is not a file, and cannot be imported: {error}.{hint}") from None
    try:
        factory: ModuleFactory = functools.reduce(getattr, attribute_path.split("."), python_module)
    except AttributeError as error:
        raise InputError(f"{name}: {error}.") from None
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(
            f"{name}: is a {type(factory).__name__} instance; expected a function or class that returns a "
            "torch.nn.Module."
        )
    return factory


def build_module(factory: ModuleFactory, layout: Layout) -> nn.Module:
    """Call `factory`, with `layout` if it has one required parameter or a parameter named `layout`."""
    name, parameters = getattr(factory, "__name__", "the factory"), inspect.signature(factory).parameters
    required = [
        parameter
        for parameter in parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(required) > 1:
        raise InputError(
            f"{name} requires the arguments {', '.join(parameter.name for parameter in required)}; "
            "expected a factory that takes no argument, or only the Layout."
        )
    parameter = required[0] if required else parameters.get("layout")
    if parameter is None:
        module = factory()
    else:
        try:
            is_positional = parameter.kind is parameter.POSITIONAL_ONLY
            module = factory(layout) if is_positional else factory(**{parameter.name: layout})
        except Exception as error:
            error.add_note(f"{name} received the Layout as its argument {parameter.name!r}.")
            raise
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} returned a {type(module).__name__}; expected a torch.nn.Module.")
    return module
