"""The errors that a user can act on. The command line prints them and exits with status 2."""

from collections.abc import Iterator
from contextlib import contextmanager


class BadHMPError(Exception):
    """Base class of the errors whose message names the cause."""


class InputError(BadHMPError, ValueError):
    """A file, directory or parameter is invalid."""


class DivergedError(BadHMPError):
    """Training or a forecast produced non-finite or implausibly large values."""


@contextmanager
def prefix_errors(name: object) -> Iterator[None]:
    """Prefix the message of any `InputError` with `name`, unless it already has that prefix."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {str(error).removeprefix(f'{name}: ')}") from None
