"""Export, verify and run DUET forecasters. Only `__all__` is public."""

import logging
from typing import TYPE_CHECKING

from duet_core.errors import (
    BackendError,
    ConfigError,
    DataError,
    DuetError,
    ModelFileError,
    OutputError,
    ParityError,
)
from duet_core.imports import lazy_attributes
from duet_core.version import __version__

if TYPE_CHECKING:
    from duet_export.runtime.forecaster import Forecaster
    from duet_export.workflows.calibrate import calibrate
    from duet_export.workflows.compare import compare
    from duet_export.workflows.compress import compress
    from duet_export.workflows.engine import build_engine
    from duet_export.workflows.evaluate import evaluate
    from duet_export.workflows.library import build_library
    from duet_export.workflows.onnx_file import export_onnx
    from duet_export.workflows.triton import write_triton_repository
    from duet_export.workflows.verify import verify

__all__ = [
    "BackendError",
    "ConfigError",
    "DataError",
    "DuetError",
    "Forecaster",
    "ModelFileError",
    "OutputError",
    "ParityError",
    "__version__",
    "build_engine",
    "build_library",
    "calibrate",
    "compare",
    "compress",
    "evaluate",
    "export_onnx",
    "verify",
    "write_triton_repository",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Forecaster": "duet_export.runtime.forecaster",
            "build_engine": "duet_export.workflows.engine",
            "build_library": "duet_export.workflows.library",
            "calibrate": "duet_export.workflows.calibrate",
            "compare": "duet_export.workflows.compare",
            "compress": "duet_export.workflows.compress",
            "evaluate": "duet_export.workflows.evaluate",
            "export_onnx": "duet_export.workflows.onnx_file",
            "verify": "duet_export.workflows.verify",
            "write_triton_repository": "duet_export.workflows.triton",
        },
    )
