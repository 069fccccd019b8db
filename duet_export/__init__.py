"""Export, verify and run DUET forecasters. Only `__all__` is public."""

from typing import TYPE_CHECKING

from duet_core.errors import BackendError as BackendError
from duet_core.errors import ConfigError as ConfigError
from duet_core.errors import DataError as DataError
from duet_core.errors import DuetError as DuetError
from duet_core.errors import ModelFileError as ModelFileError
from duet_core.errors import OutputError as OutputError
from duet_core.errors import ParityError as ParityError
from duet_core.extras import lazy_attributes
from duet_core.version import __version__ as __version__

# Editors and type checkers read these imports, which repeat the table below.
if TYPE_CHECKING:
    from duet_export.runtime.forecaster import Forecaster as Forecaster
    from duet_export.workflows.calibrate import calibrate as calibrate
    from duet_export.workflows.compare import compare as compare
    from duet_export.workflows.compress import compress as compress
    from duet_export.workflows.cross_validate import cross_validate as cross_validate
    from duet_export.workflows.engine import build_engine as build_engine
    from duet_export.workflows.evaluate import evaluate as evaluate
    from duet_export.workflows.fit import fit as fit
    from duet_export.workflows.forecast import forecast as forecast
    from duet_export.workflows.library import build_library as build_library
    from duet_export.workflows.module import export_module as export_module
    from duet_export.workflows.onnx_file import export_onnx as export_onnx
    from duet_export.workflows.triton import write_triton_repository as write_triton_repository
    from duet_export.workflows.verify import verify as verify

# Each name is imported on its first use, so that a program pays only for what it calls.
_MODULE_OF_NAME = {
    "Forecaster": "duet_export.runtime.forecaster",
    "build_engine": "duet_export.workflows.engine",
    "build_library": "duet_export.workflows.library",
    "calibrate": "duet_export.workflows.calibrate",
    "compare": "duet_export.workflows.compare",
    "compress": "duet_export.workflows.compress",
    "cross_validate": "duet_export.workflows.cross_validate",
    "evaluate": "duet_export.workflows.evaluate",
    "export_module": "duet_export.workflows.module",
    "export_onnx": "duet_export.workflows.onnx_file",
    "fit": "duet_export.workflows.fit",
    "forecast": "duet_export.workflows.forecast",
    "verify": "duet_export.workflows.verify",
    "write_triton_repository": "duet_export.workflows.triton",
}
_IMPORTED_AT_ONCE = [
    "BackendError",
    "ConfigError",
    "DataError",
    "DuetError",
    "ModelFileError",
    "OutputError",
    "ParityError",
    "__version__",
]

# A type checker that saw `__getattr__` would accept any name, even a mistyped one.
if not TYPE_CHECKING:
    __all__ = [*_IMPORTED_AT_ONCE, *_MODULE_OF_NAME]
    __getattr__ = lazy_attributes(__name__, _MODULE_OF_NAME)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
