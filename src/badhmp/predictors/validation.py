"""Per-field checks for `Architecture` and `Recipe`, which come from users' code and from files."""

import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from badhmp.errors import InputError


@dataclass(frozen=True)
class Constraint:
    description: str
    accepts: Callable[[Any], bool]

    def check_value(self, name: str, value: object) -> None:
        if not self.accepts(value):
            raise InputError(f"{name} must be {self.description}, got {reprlib.repr(value)}.")


def _is_finite(value: Any) -> bool:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return bool(is_number and abs(value) < math.inf)


def require_integer(minimum: int, maximum: float = math.inf) -> Constraint:
    range_text = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    return Constraint(
        f"an integer {range_text}",
        lambda value: _is_finite(value) and minimum <= value <= maximum and isinstance(value, Integral),
    )


def require_range(minimum: float, maximum: float) -> Constraint:
    return Constraint(
        f"a number from {minimum} to {maximum}",
        lambda value: _is_finite(value) and minimum <= value <= maximum,
    )


def require_choice(*choices: str) -> Constraint:
    return Constraint(f"one of {', '.join(choices)}", lambda value: value in choices)


def allow_none(constraint: Constraint) -> Constraint:
    return Constraint(constraint.description, lambda value: value is None or constraint.accepts(value))


BOOLEAN = Constraint("True or False", lambda value: isinstance(value, bool))
FINITE = Constraint("a finite number", _is_finite)
POSITIVE = Constraint("a finite number above 0", lambda value: _is_finite(value) and value > 0)
NON_NEGATIVE = Constraint("a finite number of at least 0", lambda value: _is_finite(value) and value >= 0)


def check_fields(instance: Any, constraints: Mapping[str, Constraint]) -> None:
    """`constraints` must have an entry for every field of the dataclass `instance`."""
    for field in fields(instance):
        name = f"{type(instance).__name__}.{field.name}"
        constraints[field.name].check_value(name, getattr(instance, field.name))
