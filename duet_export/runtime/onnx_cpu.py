"""ONNX Runtime on the CPU."""

import ctypes
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.errors import BackendError
from duet_export.runtime.metadata import INPUT, OUTPUT
from duet_export.runtime.sessions import cpu_session, read_metadata

_CHUNK_VALUES = 45_000  # of input, so that a chunk stays in a core's cache
_CHUNK_ROWS = 64, 400  # but enough for full-speed products, and few for the layers after them
_ALWAYS_WHOLE = 3  # so that the gate shows a real batch to even the widest graph


class OnnxCpuRunner:
    """Small batches split each operator across the threads; large ones split the batch.

    Most of ONNX Runtime's light operators use one core. With whole chunks on each core they
    run in parallel too, and working memory does not grow with the batch.
    """

    backend = "onnxruntime"

    def __init__(self, content: bytes, threads: int, name: str = "the model") -> None:
        self._content, self._threads, self._name = content, threads, name
        self._lock = threading.Lock()
        self._sessions: dict[int, Any] = {}  # by their number of threads
        self._pool: ThreadPoolExecutor | None = None
        _LIVE.add(self)
        self.metadata = read_metadata(self._session(threads), name)
        config = self.metadata.model
        rows = int(np.clip(_CHUNK_VALUES // config.lookback, *_CHUNK_ROWS))
        self._chunk = max(rows // config.channels, 1)

    def _session(self, threads: int) -> Any:
        """Made on first use, since each holds a copy of the weights."""
        if (session := self._sessions.get(threads)) is None:
            with self._lock:
                if threads not in self._sessions:
                    self._sessions[threads] = cpu_session(self._content, threads, self._name)
                session = self._sessions[threads]
        return session

    def __call__(self, history: Float32) -> Float32:
        if len(history) <= max(self._chunk, _ALWAYS_WHOLE):
            return _run(self._session(self._threads), history)
        config = self.metadata.model
        forecast = np.empty((len(history), config.horizon, config.channels), np.float32)
        lanes = self._threads if len(history) >= self._threads else 1
        rounds = -(-len(history) // (self._chunk * lanes))
        size = -(-len(history) // (rounds * lanes))
        starts = iter(range(0, len(history), size))  # shared: each lane takes the next chunk

        def drain(session: Any) -> None:
            for start in starts:
                forecast[start : start + size] = _run(session, history[start : start + size])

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
        return forecast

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


def _run(session: Any, history: Float32) -> Float32:
    try:
        forecast: Float32 = session.run([OUTPUT], {INPUT: history})[0]
    except Exception as error:  # its exception classes share no other base
        raise BackendError(f"ONNX Runtime failed: {error}") from error
    return forecast
