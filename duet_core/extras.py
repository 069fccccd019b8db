"""Importing optional packages on first use, with a message that names the extra to install."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from duet_core.errors import BackendError

_EXTRAS = {  # and the packages that each brings
    "train": ("torch", "onnx", "tqdm", "einops"),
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
