"""The exceptions that the project raises on purpose."""

import math
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class DuetError(Exception):
    """Base of every error whose message is meant for the user."""


class DataError(DuetError, ValueError):
    """A table or array cannot be used as given."""


class ConfigError(DuetError, ValueError):
    """A setting or argument is invalid, or contradicts another."""


class ModelFileError(DuetError):
    """A checkpoint, ONNX file or engine is missing, damaged, foreign or too new."""


class BackendError(DuetError, RuntimeError):
    """A library or device is missing, or it failed."""


class ParityError(DuetError):
    """A model does not give the forecasts that it should."""


class OutputError(DuetError, OSError):
    """A file could not be written. Whatever was there before is untouched."""


def listing(names: Iterable[object], most: int = 8) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def check_number(name: str, value: object, what: str = "a number", whole: bool = False) -> None:
    """Refuse an argument that is given, and is not a finite number."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if value is not None and not (is_number and math.isfinite(value)):  # type: ignore[arg-type]
        raise ConfigError(f"{name} is {what}, got {value!r}")


# Control characters, and those that end a line or turn the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(value: Any) -> Any:
    """`value`, with every text in it unable to steer a terminal."""
    if isinstance(value, str):
        return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], value)
    if isinstance(value, dict):
        return {printable(key): printable(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [printable(inner) for inner in value]
    return value
