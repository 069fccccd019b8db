"""ONNX Runtime on the CPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.errors import BackendError
from duet_export.runtime.metadata import INPUT, OUTPUT
from duet_export.runtime.sessions import cpu_session, read_metadata

_CHUNK_VALUES = 45_000  # of input, so that a chunk stays in a core's cache
_CHUNK_ROWS = 64, 400  # but enough for full-speed products, and few for the layers after them
_INHERITED: list[Any] = []  # a forked child must not free sessions whose threads it lacks


class OnnxCpuRunner:
    """Small batches split each operator across the threads; large ones split the batch.

    Most of ONNX Runtime's light operators use one core. With whole chunks on each core they
    run in parallel too, and working memory does not grow with the batch.
    """

    backend = "onnxruntime"

    def __init__(self, content: bytes, threads: int, name: str = "the model") -> None:
        self._content, self._threads, self._name = content, threads, name
        self._start()
        self.metadata = read_metadata(self._session, name)
        config = self.metadata.model
        rows = int(np.clip(_CHUNK_VALUES // config.lookback, *_CHUNK_ROWS))
        self._chunk = max(rows // config.channels, 1)

    def _start(self) -> None:
        self._session = cpu_session(self._content, self._threads, self._name)
        self._workers: tuple[Any, ThreadPoolExecutor] | None = None
        self._lock = threading.Lock()
        self._process = os.getpid()

    def __call__(self, history: Float32) -> Float32:
        if self._process != os.getpid():
            _INHERITED.append((self._session, self._workers))
            self._start()
        if len(history) <= self._chunk:
            return _run(self._session, history)
        config = self.metadata.model
        forecast = np.empty((len(history), config.horizon, config.channels), np.float32)
        lanes = self._threads if len(history) >= self._threads else 1
        rounds = -(-len(history) // (self._chunk * lanes))
        size = -(-len(history) // (rounds * lanes))
        starts = iter(range(0, len(history), size))  # shared: each lane takes the next chunk

        def drain(session: Any) -> None:
            for start in starts:
                forecast[start : start + size] = _run(session, history[start : start + size])

        if lanes == 1:
            drain(self._session)
            return forecast
        session, pool = self._single_threaded()
        helpers = [pool.submit(drain, session) for _ in range(lanes - 1)]
        drain(session)
        for helper in helpers:
            if not helper.cancel():  # still queued behind other callers, with nothing left to do
                helper.result()
        return forecast

    def _single_threaded(self) -> tuple[Any, ThreadPoolExecutor]:
        """Made on first use, since it holds a second copy of the weights."""
        with self._lock:
            if self._workers is None:
                pool = ThreadPoolExecutor(self._threads - 1, "duet-export")
                self._workers = cpu_session(self._content, 1, self._name), pool
            return self._workers

    def close(self) -> None:
        if self._process != os.getpid():
            _INHERITED.append((self._session, self._workers))
        self._session = self._workers = None


def _run(session: Any, history: Float32) -> Float32:
    try:
        forecast: Float32 = session.run([OUTPUT], {INPUT: history})[0]
    except Exception as error:  # its exception classes share no other base
        raise BackendError(f"ONNX Runtime failed: {error}") from error
    return forecast
