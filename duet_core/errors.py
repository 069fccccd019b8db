"""The exceptions that the project raises on purpose, its logs, and the wording of both."""

import importlib
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

NAMES_FLAGS = ContextVar("NAMES_FLAGS", default=False)  # as it is during a command
# A user's quoted text and a whole command come first, so that no flag is found within them.
_FLAG = re.compile(
    r"""(?<!\w)'[^']*'|"[^"]*"|duet-export [a-z]+ [^;]*?(?:\. |$)|(?<![^\s(])--([a-z][a-z-]*)"""
    r"(?: (-?\d++(?:\.\d+)?+(?![\w:]|,\d)|(?<=missing )\S+$|\S*[\d:%/_.]\S*\w|"
    r"[.,](?= |$)|(?:all|train|linear|cuda|steps|spreadsheet|day|month|first)\b))?"
)
_KEYWORDS = {"from": "from_time", "for": "target"}
_SWITCHES = {"fill", "skip_invalid", "pad", "ignore_time", "hour_ending", "times_across", "sums"}
_SWITCHES |= {"other_category", "refit", "resume", "force", "trust", "calendar", "non_negative"}


def _as_keyword(found: re.Match[str]) -> str:
    if not (flag := found[1]):
        return found[0]
    name, value = _KEYWORDS.get(flag, flag.replace("-", "_")), found[2] or ""
    if name in _SWITCHES:
        return f"{name}=True {value}".strip()
    return f"{name}={value if re.fullmatch(r'(-?[0-9][0-9.]*)?', value) else repr(value)}"


def _for_the_reader(message: str) -> str:
    """Messages are written with the commands' flags. In Python they name the keywords instead."""
    return message if NAMES_FLAGS.get() else _FLAG.sub(_as_keyword, message)


def _reworded(record: logging.LogRecord) -> bool:
    record.msg, record.args = _for_the_reader(record.getMessage()), ()
    return True


log, export_log = LOGS = logging.getLogger("duet_core"), logging.getLogger("duet_export")
for _one in LOGS:
    _one.addHandler(logging.NullHandler())
    _one.addFilter(_reworded)


@contextmanager
def logging_to(handler: Any) -> Iterator[None]:
    """Give both packages' logs to a handler for the length of a `with` block."""
    with ExitStack() as stack:
        for one in LOGS:
            one.addHandler(handler)
            stack.callback(one.removeHandler, handler)
        yield


class DuetError(Exception):
    """Base of every error whose message is meant for the user."""

    def __str__(self) -> str:
        return _for_the_reader(super().__str__())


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


_EXTRAS = {  # and the packages that each brings
    "train": ("torch", "onnx", "tqdm"),
    "cpu": ("onnxruntime",),
    "gpu": ("cuda", "array_api_compat"),
    "tensorrt": ("tensorrt",),
    "rtx": ("tensorrt_rtx",),
    "chronos": ("chronos", "huggingface_hub"),
    "holidays": ("holidays",),
    "excel": ("python_calamine",),
    "plot": ("matplotlib",),
}
_FOR_TABLES = ("pandas", "pyarrow", "boltons", "click", "filelock", "tabulate")


@contextmanager
def require_extras(**smaller: str) -> Iterator[None]:
    """Turn a missing optional package into a message that names its extra, or a `smaller` one."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in _FOR_TABLES:
            raise BackendError(
                f"this needs {package}, which an install for arrays alone leaves out. For tables "
                f"and commands: pip install {' '.join(_FOR_TABLES)}"
            ) from error
        homes = (extra for extra, packages in _EXTRAS.items() if package in packages)
        if (extra := smaller.get(package, next(homes, None))) is None:
            raise
        raise BackendError(
            f"this needs {package}, which is not installed. Install the '{extra}' extra: "
            f'pip install ".[{extra}]" in a clone of duet-export'
        ) from error
    except ImportError as error:
        if "pyarrow requires NumPy" not in str(error):  # which it does not declare
            raise
        raise BackendError(f'{error}. Upgrade NumPy, or run: pip install "pyarrow<26"') from error


def lazy_attributes(package: str, homes: Mapping[str, str]) -> Callable[[str], object]:
    """Build a module's `__getattr__` that imports each name from its home on first use."""

    def attribute(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with require_extras():
            return getattr(importlib.import_module(homes[name]), name)

    return attribute
