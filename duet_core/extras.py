"""Importing optional packages on first use, with a message that names the extra to install."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from duet_core.errors import BackendError

# This is the smallest extra in pyproject.toml that brings each package, by its name in an import.
_EXTRA_OF_PACKAGE = {
    "onnxruntime": "cpu",
    "onnx": "cpu",
    "torch": "train",
    "einops": "train",
    "onnxscript": "train",
    "onnx_ir": "train",
    "tqdm": "train",
    "cuda": "gpu",
    "array_api_compat": "gpu",
    "tensorrt": "tensorrt",
    "tensorrt_rtx": "rtx",
    "chronos": "chronos",
    "huggingface_hub": "chronos",
    "holidays": "holidays",
    "python_calamine": "excel",
    "matplotlib": "plot",
    "sktime": "sktime",
}

# Every ordinary install has these. One for arrays alone is made with --no-deps, and lacks them.
_FOR_TABLES = ("pandas", "pyarrow", "boltons", "click", "filelock", "tabulate")


def install_advice(extra: str) -> str:
    """Say how to install an extra."""
    return f"Install the '{extra}' extra: pip install \".[{extra}]\" in a clone of duet-export"


@contextmanager
def require_extras(**extra_of_package: str) -> Iterator[None]:
    """Turn a missing optional package into a BackendError that names the extra to install.

    A keyword names another extra than the usual one for a package, as in `onnx="calibrate"`.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package in _FOR_TABLES:
            raise BackendError(
                f"this needs {package}, which an install for arrays alone leaves out. For tables "
                f"and commands: pip install {' '.join(_FOR_TABLES)}"
            ) from error
        extra = (_EXTRA_OF_PACKAGE | extra_of_package).get(package)
        if extra is None:
            raise
        raise BackendError(
            f"this needs {package}, which is not installed. {install_advice(extra)}"
        ) from error
    except ImportError as error:
        # PyArrow 26 needs NumPy 2 and does not declare that, so pip installs it beside NumPy 1.
        if "pyarrow requires NumPy" not in str(error):
            raise
        raise BackendError(f'{error}. Upgrade NumPy, or run: pip install "pyarrow<26"') from error


def lazy_attributes(package: str, module_of_name: Mapping[str, str]) -> Callable[[str], object]:
    """Build a package's `__getattr__`, which imports each name from its module on first use."""

    def attribute(name: str) -> object:
        if name not in module_of_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        with require_extras():
            return getattr(importlib.import_module(module_of_name[name]), name)

    return attribute
