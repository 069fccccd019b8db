"""Importing a TensorRT flavour, and keeping what it logs."""

import importlib
import importlib.util
import logging
from functools import cache
from pathlib import Path
from typing import Any

from duet_core.errors import BackendError, OutputError
from duet_core.files import write_whole
from duet_core.imports import require_extras

log = logging.getLogger(__name__)

MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}


def check_rtx_runs_on(gpu_name: str, compute_capability: int) -> None:
    """Refuse a GPU that TensorRT-RTX does not target, before an engine is built or loaded."""
    if compute_capability == 75:  # Turing
        reason = f"has no float32 matrix product for the {gpu_name}, and our graphs need one"
    elif compute_capability // 10 not in (8, 12):  # Ampere, Ada and the RTX cards of Blackwell
        reason = f"does not target the {gpu_name}"
    else:
        return
    raise BackendError(
        f"TensorRT-RTX {reason}. Install the 'tensorrt' extra and build with --builder tensorrt, "
        "or use ONNX Runtime"
    )


def is_installed(module: str) -> bool:
    """Tell whether a module could be imported, without importing it."""
    return importlib.util.find_spec(module) is not None


def import_tensorrt(module: str) -> Any:
    """Import one of TensorRT's packages, or name the extra that has it."""
    with require_extras():
        return importlib.import_module(module)


@cache  # TensorRT keeps the first logger that it is given for the life of the process
def logger_for(trt: Any) -> Any:
    """Return the logger that keeps this package's errors."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif severity == trt.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", message)

        def drain(self) -> str:
            """Every error since the last call. TensorRT's calls only return None or False."""
            errors, self.errors = self.errors, []
            return "\n".join(errors)

    return Logger()


def rtx_runtime_config(rtx: Any, engine: Any, allocation: Any) -> Any:
    """RTX compiles a shape's kernels lazily, and a CUDA graph would freeze its slow stand-ins."""
    rtx_config = engine.create_runtime_config()
    eager = rtx.DynamicShapesKernelSpecializationStrategy.EAGER
    rtx_config.dynamic_shapes_kernel_specialization_strategy = eager
    rtx_config.set_execution_context_allocation_strategy(allocation)
    return rtx_config


class RuntimeCache:
    """The kernels that RTX compiled for this GPU, kept beside the engine for its next load."""

    def __init__(self, rtx_config: Any, engine_path: str | None) -> None:
        self._path = None if engine_path is None else Path(f"{engine_path}.cache")
        self._cache, self._stored = rtx_config.create_runtime_cache(), b""
        if self._path is not None and self._path.is_file():
            self._stored = self._path.read_bytes()
            if not self._cache.deserialize(self._stored):
                log.info("%s is for another GPU or version; compiling afresh", self._path)
        rtx_config.set_runtime_cache(self._cache)

    def save(self) -> None:
        """Write the cache if it has changed and the folder allows it."""
        content = bytes(self._cache.serialize())
        if self._path is None or content == self._stored:
            return
        try:
            write_whole(self._path, content)
        except OutputError as error:  # as in a read-only image
            log.info("%s, so the next load compiles its kernels again", error)
