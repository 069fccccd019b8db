"""Opening ONNX Runtime sessions, and checking their tensors."""

from typing import Any

import onnxruntime

from duet_core.devices import available_threads
from duet_core.errors import ModelFileError
from duet_export.formats.signature import Signature

_SPIN_MICROSECONDS = "500"


def session_options(threads: int | None) -> Any:
    """Return our options for an ONNX Runtime session with so many threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or available_threads()
    options.log_severity_level = 4  # its errors reach us as exceptions
    # Idle workers spin for many milliseconds by default. This bridges the calls of a tight loop,
    # and no more. Releases that lack the key stop spinning when a run ends.
    if runtime_version() >= (1, 27):
        options.add_session_config_entry("session.intra_op.spin_duration_us", _SPIN_MICROSECONDS)
    else:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def runtime_version() -> tuple[int, ...]:
    """Return ONNX Runtime's major and minor version."""
    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def cpu_session(content: bytes, threads: int | None = None, name: str = "the model") -> Any:
    """Open an ONNX file on the CPU, or say why it does not load."""
    options = session_options(threads)
    try:
        return onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # its exception classes share no other base
        if "INVALID_PROTOBUF" in str(error) or "No graph" in str(error) or "opset in" in str(error):
            raise ModelFileError(f"{name} is truncated or damaged") from error
        raise ModelFileError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {name}: {error}"
        ) from error


def check_signature(session: Any, signature: Signature, name: str) -> None:
    """Refuse a graph whose tensors are not those that its metadata lists."""
    tensors = [*session.get_inputs(), *session.get_outputs()]
    found = {tensor.name: tuple(tensor.shape[1:]) for tensor in tensors}
    if found != signature.tensors:
        raise ModelFileError(
            f"{name} is damaged: its metadata says {signature.tensors}, its graph {found}"
        )
