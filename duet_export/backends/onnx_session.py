"""Opening and running sessions of ONNX Runtime, with its silent fallbacks turned into errors."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnxruntime

from duet_core.data.arrays import Float32, Tensors, batch_size
from duet_core.devices import available_threads
from duet_core.errors import BackendError, ModelFileError
from duet_core.logs import export_log
from duet_core.messages import listing
from duet_export.backends.runner import NO_CHOICES, Provider, SessionChoices
from duet_export.formats.signature import Signature

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
NVIDIA_PROVIDERS = frozenset(
    {CUDA_PROVIDER, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider"}
)

# ONNX Runtime logs only at this severity, since its errors reach us as exceptions anyway.
_FATAL = 4

# Idle workers spin for many milliseconds by default. This bridges the calls of a tight loop only.
_SPIN_MICROSECONDS = 500
_FIRST_WITH_SPIN_DURATION = (1, 27)

# ONNX Runtime's error has one of these phrases if the file is no whole ONNX model.
_SIGNS_OF_DAMAGE = ("INVALID_PROTOBUF", "No graph", "opset in")

# This is how protobuf writes the key by which a tensor names its side file.
_EXTERNAL_DATA_KEY = b"\n\x08location\x12"


def runtime_version() -> tuple[int, ...]:
    """Return the major and the minor version of ONNX Runtime."""
    return tuple(int(part) for part in onnxruntime.__version__.split(".")[:2])


def session_options(threads: int | None) -> Any:
    """Return our default options for a session with this many threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or available_threads()
    options.log_severity_level = _FATAL
    if runtime_version() >= _FIRST_WITH_SPIN_DURATION:
        spin = str(_SPIN_MICROSECONDS)
        options.add_session_config_entry("session.intra_op.spin_duration_us", spin)
    else:
        # Earlier releases can only stop spinning as each run ends.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def preload_cuda_libraries() -> None:
    """Load the CUDA and cuDNN that pip installed, which the system's loader would not find."""
    if not hasattr(onnxruntime, "preload_dlls"):
        return
    with redirect_stdout(io.StringIO()) as printed:
        onnxruntime.preload_dlls()
    export_log.debug("ONNX Runtime: %s", printed.getvalue())


def cpu_session(
    content: bytes,
    threads: int | None = None,
    name: str = "the model",
    choices: SessionChoices = NO_CHOICES,
) -> Any:
    """Open an ONNX file on the CPU or as the user chose, or say why it does not load."""
    options = choices.session_options or session_options(threads)
    providers = _providers_for(choices)
    wanted = [_name_of(provider) for provider in providers]
    _check_providers(wanted, onnxruntime.get_available_providers(), "is not in this ONNX Runtime")
    if NVIDIA_PROVIDERS.intersection(wanted):
        preload_cuda_libraries()
    try:
        session = onnxruntime.InferenceSession(
            content, options, providers=providers or None, enable_fallback=False
        )
    except Exception as error:  # Its exception classes share no other base.
        raise _explain_failed_load(error, content, name) from error
    _check_providers(wanted, session.get_providers(), "did not start")
    return session


def _providers_for(choices: SessionChoices) -> list[Provider]:
    """Return the providers to ask for. An empty list leaves the choice to the session's options."""
    if isinstance(choices.providers, str):
        return [_without_tf32(choices.providers)]
    if choices.providers:
        return [_without_tf32(provider) for provider in choices.providers]
    # Any provider that we named would override those that the user added to the options.
    # Older releases lack this method, and cannot add providers in that way either.
    has_providers = getattr(choices.session_options, "has_providers", None)
    if has_providers is not None and has_providers():
        return []
    return [CPU_PROVIDER]


def _name_of(provider: Provider) -> str:
    return provider if isinstance(provider, str) else provider[0]


def _without_tf32(provider: Provider) -> Provider:
    """Turn off the CUDA provider's TF32, which fails the self-test, unless the user has set it."""
    if _name_of(provider) != CUDA_PROVIDER:
        return provider
    settings = {} if isinstance(provider, str) else provider[1]
    return CUDA_PROVIDER, {"use_tf32": "0", **settings}


def _check_providers(wanted: list[str], found: list[str], failure: str) -> None:
    if absent := [name for name in wanted if name not in found]:
        raise BackendError(f"the provider {listing(absent)} {failure}; there is {listing(found)}")


def _explain_failed_load(error: Exception, content: bytes, name: str) -> ModelFileError:
    if any(sign in str(error) for sign in _SIGNS_OF_DAMAGE):
        return ModelFileError(f"{name} is truncated or damaged")
    if _EXTERNAL_DATA_KEY in content:
        return ModelFileError(
            f"another tool moved the weights of {name} to a side file. Save it as one file, as "
            "with mlflow.onnx.log_model(..., save_as_external_data=False)"
        )
    return ModelFileError(f"ONNX Runtime {onnxruntime.__version__} cannot load {name}: {error}")


def check_signature(session: Any, signature: Signature, name: str) -> None:
    """Refuse a graph whose tensors are not those that its metadata lists."""
    tensors = [*session.get_inputs(), *session.get_outputs()]
    found = {tensor.name: tuple(tensor.shape[1:]) for tensor in tensors}
    if found != signature.tensors:
        raise ModelFileError(
            f"{name} is damaged: its metadata says {signature.tensors}, its graph {found}"
        )


def fixed_batch(session: Any) -> int | None:
    """Return the one batch size that a graph takes, if another tool has fixed it."""
    size = session.get_inputs()[0].shape[0]
    return size if isinstance(size, int) else None


def run_in_fixed_batches(
    session: Any, names: Sequence[str], inputs: Tensors, size: int
) -> list[Float32]:
    """Return the named outputs for any number of windows, from a graph that takes `size` only.

    Each output's first axis must hold the same number of rows for every window.
    """
    batch = batch_size(inputs)
    pieces = []
    for start in range(0, batch, size):
        # The last window is repeated to fill the last run.
        windows = np.minimum(np.arange(start, start + size), batch - 1)
        pieces.append(session.run(names, {name: array[windows] for name, array in inputs.items()}))

    outputs = []
    for pieces_of_output in zip(*pieces, strict=True):
        rows_per_window = len(pieces_of_output[0]) // size
        outputs.append(np.concatenate(pieces_of_output)[: batch * rows_per_window])
    return outputs
