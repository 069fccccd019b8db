"""ONNX Runtime on the CPU."""

import ctypes
import math
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.data.tensors import Tensors, batch_size, select
from duet_core.errors import BackendError
from duet_export.backends.runner import LoadedModel
from duet_export.backends.sessions import check_signature, cpu_session
from duet_export.formats.file import ModelFile
from duet_export.formats.signature import Signature

_CHUNK_VALUES = 45_000  # of input, so that a chunk stays in a core's cache
_CHUNK_ROWS = 64, 400  # but enough for full-speed products, and few for the layers after them
_ALWAYS_WHOLE = 3  # so that the gate shows a real batch to even the widest graph


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    metadata = file.metadata
    rows = int(np.clip(_CHUNK_VALUES // metadata.model.lookback, *_CHUNK_ROWS))
    chunk = max(rows // metadata.model.channels, 1)
    return LoadedModel(OnnxCpuRunner(file, metadata.signature, threads, chunk), metadata)


class OnnxCpuRunner:
    """Small batches split each operator across the threads; large ones split the batch.

    Most of ONNX Runtime's light operators use one core. With whole chunks on each core they
    run in parallel too, and working memory does not grow with the batch.
    """

    backend = "onnxruntime"

    def __init__(self, file: ModelFile, signature: Signature, threads: int, chunk: int) -> None:
        self._file, self._signature = file, signature
        self._threads, self._chunk = threads, chunk
        self._outputs = list(signature.outputs)
        self._lock = threading.Lock()
        self._sessions: dict[int, Any] = {}  # by their number of threads
        self._pool: ThreadPoolExecutor | None = None
        _LIVE.add(self)
        check_signature(self._session(threads), signature, file.name)

    def _session(self, threads: int) -> Any:
        """Made on first use, since each holds a copy of the weights."""
        if (session := self._sessions.get(threads)) is None:
            with self._lock:
                if threads not in self._sessions:
                    self._sessions[threads] = cpu_session(
                        self._file.content, threads, self._file.name
                    )
                session = self._sessions[threads]
        return session

    def _run(self, session: Any, inputs: Tensors) -> dict[str, Float32]:
        try:
            return dict(zip(self._outputs, session.run(self._outputs, inputs), strict=True))
        except Exception as error:  # its exception classes share no other base
            raise BackendError(f"ONNX Runtime failed: {error}") from error

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        batch = batch_size(inputs)
        if batch <= max(self._chunk, _ALWAYS_WHOLE):
            return self._run(self._session(self._threads), inputs)
        outputs = self._signature.empty_outputs(batch)
        lanes = self._threads if batch >= self._threads else 1
        rounds = math.ceil(batch / (self._chunk * lanes))
        size = math.ceil(batch / (rounds * lanes))
        starts = iter(range(0, batch, size))  # shared: each lane takes the next chunk

        def drain(session: Any) -> None:
            for start in starts:
                span = slice(start, start + size)
                for name, array in self._run(session, select(inputs, span)).items():
                    outputs[name][span] = array

        session = self._session(self._threads if lanes == 1 else 1)
        helpers = []
        with self._lock, suppress(RuntimeError):  # no new threads while Python shuts down
            for _ in range(lanes - 1):
                self._pool = self._pool or ThreadPoolExecutor(lanes - 1, "duet-export")
                helpers.append(self._pool.submit(drain, session))
        drain(session)
        for helper in helpers:
            if not helper.cancel():  # still queued behind other callers, with nothing left to do
                helper.result()
        return outputs

    def close(self) -> None:
        with self._lock:
            self._sessions, self._pool = {}, None

    def _after_fork(self) -> None:
        """The child has none of the parent's threads, so it starts its own sessions."""
        for session in self._sessions.values():
            # Never freed, even at exit: freeing waits for those threads, and hangs or crashes.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))
        self._lock = threading.Lock()
        self.close()


_LIVE: weakref.WeakSet[OnnxCpuRunner] = weakref.WeakSet()


def _reset_child() -> None:
    for runner in list(_LIVE):
        runner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_child)
