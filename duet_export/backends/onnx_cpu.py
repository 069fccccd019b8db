"""ONNX Runtime: its sessions, and the runner for the CPU."""

import ctypes
import math
import os
import threading
import weakref
from typing import Any

import numpy as np
import onnxruntime

from duet_core.data.arrays import Float32, Tensors, batch_size, select
from duet_core.devices import WORTH_A_THREAD, available_threads
from duet_core.errors import BackendError, ModelFileError
from duet_core.messages import listing
from duet_export.backends.runner import LoadedModel, run_on_workers
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import MAX_BATCH, Signature
from duet_export.graph.weights import multiplications

_SPIN_MICROSECONDS = "500"
_CHUNK_VALUES = 45_000  # of input, so that a chunk stays in a core's cache
_CHUNK_ROWS = 64, 400  # but enough for full-speed products, and few for the layers after them
_ALWAYS_WHOLE = 3  # so that the gate shows a real batch to even the widest graph


def session_options(threads: int | None) -> Any:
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
    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def cpu_session(
    content: bytes, threads: int | None = None, name: str = "the model", **chosen: Any
) -> Any:
    """Open an ONNX file on the CPU or with the `chosen` providers, or say why it does not load."""
    options = chosen.get("session_options") or session_options(threads)
    providers = chosen.get("providers") or ["CPUExecutionProvider"]
    providers = [providers] if isinstance(providers, str) else providers
    names = [one if isinstance(one, str) else one[0] for one in providers]
    _check_providers(names, onnxruntime.get_available_providers(), "is not in this ONNX Runtime")
    try:
        session = onnxruntime.InferenceSession(
            content, options, providers=providers, enable_fallback=False
        )
    except Exception as error:  # its exception classes share no other base
        if "INVALID_PROTOBUF" in str(error) or "No graph" in str(error) or "opset in" in str(error):
            raise ModelFileError(f"{name} is truncated or damaged") from error
        if b"\n\x08location\x12" in content:
            raise ModelFileError(
                f"another tool moved the weights of {name} to a side file. Save it as one file, as "
                "with mlflow.onnx.log_model(..., save_as_external_data=False)"
            ) from error
        raise ModelFileError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {name}: {error}"
        ) from error
    _check_providers(names, session.get_providers(), "did not start")
    return session


def _check_providers(wanted: list[str], found: list[str], failure: str) -> None:
    if absent := [name for name in wanted if name not in found]:
        raise BackendError(f"the provider {listing(absent)} {failure}; there is {listing(found)}")


def check_signature(session: Any, signature: Signature, name: str) -> None:
    """Refuse a graph whose tensors are not those that its metadata lists."""
    tensors = [*session.get_inputs(), *session.get_outputs()]
    found = {tensor.name: tuple(tensor.shape[1:]) for tensor in tensors}
    if found != signature.tensors:
        raise ModelFileError(
            f"{name} is damaged: its metadata says {signature.tensors}, its graph {found}"
        )


def load(file: ModelFile, device: str, threads: int, **chosen: Any) -> LoadedModel:
    metadata = file.metadata
    rows = int(np.clip(_CHUNK_VALUES // metadata.model.lookback, *_CHUNK_ROWS))
    chunk = max(rows // metadata.model.channels, 1)
    work = multiplications(metadata.model)
    if chosen:  # one session, which shares out its own work
        chunk, work = MAX_BATCH, WORTH_A_THREAD
    runner = OnnxCpuRunner(file, metadata.signature, threads, chunk, work, **chosen)
    return LoadedModel(runner, metadata)


class OnnxCpuRunner:
    """A small batch of a large model splits each operator; a large batch is itself split.

    Most of ONNX Runtime's light operators use one core. With whole chunks on each core they
    run in parallel too, and working memory does not grow with the batch. A small model has no
    threads of its own, so a service can hold hundreds.
    """

    backend = "onnxruntime"

    def __init__(
        self,
        file: ModelFile,
        signature: Signature,
        threads: int,
        chunk: int,
        work: int = 1,
        **chosen: Any,
    ) -> None:
        """`work` is the multiplications for one window."""
        self._file, self._signature, self._chosen = file, signature, chosen
        self._threads, self._chunk, self._work = threads, chunk, work
        is_large = work >= WORTH_A_THREAD
        self._own_threads = threads if is_large else 1
        whole = chunk if is_large else min(chunk, 2 * WORTH_A_THREAD // work)
        self._whole = max(whole, _ALWAYS_WHOLE)
        self._outputs = list(signature.outputs)
        self._lock = threading.Lock()
        self._sessions: dict[int, Any] = {}  # by their number of threads
        _LIVE.add(self)
        check_signature(self._session(self._own_threads), signature, file.name)

    def _session(self, threads: int) -> Any:
        """Made on first use, since each holds a copy of the weights."""
        if (session := self._sessions.get(threads)) is None:
            with self._lock:
                if threads not in self._sessions:
                    self._sessions[threads] = cpu_session(
                        self._file.content, threads, self._file.name, **self._chosen
                    )
                session = self._sessions[threads]
        return session

    def _run(self, session: Any, inputs: Tensors) -> dict[str, Float32]:
        try:
            return dict(zip(self._outputs, session.run(self._outputs, inputs), strict=True))
        except Exception as error:  # its exception classes share no other base
            raise BackendError(f"ONNX Runtime failed: {error}") from error

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Run a batch, on several cores if it is large enough to repay that."""
        batch = batch_size(inputs)
        if batch <= self._whole:
            return self._run(self._session(self._own_threads), inputs)
        outputs = self._signature.empty_outputs(batch)
        workers = min(self._threads, batch, math.ceil(batch * self._work / WORTH_A_THREAD))
        if workers < self._own_threads:  # too few windows for all the threads
            workers = 1
        rounds = math.ceil(batch / (self._chunk * workers))
        size = math.ceil(batch / (rounds * workers))
        session = self._session(self._own_threads if workers == 1 else 1)

        def run_chunk(span: slice) -> None:
            for name, array in self._run(session, select(inputs, span)).items():
                outputs[name][span] = array

        run_on_workers(run_chunk, batch, size, workers)
        return outputs

    def close(self) -> None:
        with self._lock:
            self._sessions = {}

    def _after_fork(self) -> None:
        """The child has none of the parent's threads, so it starts its own sessions."""
        for session in self._sessions.values():
            # Never freed, even at exit: freeing waits for those threads, and hangs or crashes.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))
        self._lock = threading.Lock()
        self.close()


_LIVE: weakref.WeakSet[OnnxCpuRunner] = weakref.WeakSet()


def _restart_sessions() -> None:
    for runner in list(_LIVE):
        runner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_sessions)
