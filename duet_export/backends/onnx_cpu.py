"""An ONNX file in ONNX Runtime: on the CPU, or with the providers that a user chose."""

import ctypes
import math
import os
import threading
import weakref
from typing import Any

from duet_core.data.arrays import Float32, Tensors, batch_size, select
from duet_core.devices import WORTH_A_THREAD
from duet_core.errors import BackendError
from duet_export.backends.onnx_session import (
    NVIDIA_PROVIDERS,
    check_signature,
    cpu_session,
    fixed_batch,
    run_in_fixed_batches,
)
from duet_export.backends.runner import NO_CHOICES, LoadedModel, SessionChoices
from duet_export.backends.workers import run_on_workers
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import MAX_BATCH, Metadata
from duet_export.formats.signature import Signature
from duet_export.graph.weights import multiplications

# A chunk of a batch has about this many input values, so that it stays in a core's cache.
_CHUNK_VALUES = 45_000
# Fewer series than this do not bring a matrix product to its full speed.
_FEWEST_CHUNK_SERIES = 64
# More series than this would push the layers after the first product out of the cache.
_MOST_CHUNK_SERIES = 400
# So many windows are never split, so that the gate shows a real batch to even the widest graph.
_NEVER_SPLIT = 3


def load(
    file: ModelFile, device: str, threads: int, choices: SessionChoices = NO_CHOICES
) -> LoadedModel:
    """Load an ONNX file."""
    metadata = file.metadata
    config = metadata.model
    if choices:
        # The user's one session takes whole batches, and shares out the work as it was told to.
        chunk = MAX_BATCH
        work = WORTH_A_THREAD
    else:
        series = _CHUNK_VALUES // config.lookback
        series = min(max(series, _FEWEST_CHUNK_SERIES), _MOST_CHUNK_SERIES)
        chunk = max(series // config.channels, 1)
        work = _multiplications(metadata)
    runner = OnnxCpuRunner(file, metadata.signature, threads, chunk, work, choices)
    return LoadedModel(runner, metadata)


def _multiplications(metadata: Metadata) -> int:
    """Count the multiplications for one window."""
    if metadata.module is None:
        return multiplications(metadata.model)
    return metadata.module.multiplications(metadata.model.channels)


class OnnxCpuRunner:
    """A small batch of a large model splits each operator; a large batch is itself split.

    Most of ONNX Runtime's light operators use one core. With whole chunks on each core they
    run in parallel too, and working memory does not grow with the batch. A small model's session
    has no threads, so a service can hold hundreds.
    """

    backend = "onnxruntime"

    def __init__(
        self,
        file: ModelFile,
        signature: Signature,
        threads: int,
        chunk: int,
        work: int = 1,
        choices: SessionChoices = NO_CHOICES,
    ) -> None:
        """`chunk` is the most windows in one run, and `work` the multiplications for a window."""
        self._file = file
        self._signature = signature
        self._choices = choices
        self._threads = threads
        self._chunk = chunk
        self._work = work
        self._output_names = list(signature.outputs)

        if work >= WORTH_A_THREAD:
            self._operator_threads = threads
            largest_unsplit = chunk
        else:
            self._operator_threads = 1
            # Splitting pays once each of two workers gets enough to do.
            largest_unsplit = min(chunk, 2 * WORTH_A_THREAD // work)
        self._largest_unsplit = max(largest_unsplit, _NEVER_SPLIT)

        self._lock = threading.Lock()
        self._sessions_by_threads: dict[int, Any] = {}
        _LIVE_RUNNERS.add(self)
        session = self._session(self._operator_threads)
        check_signature(session, signature, file.name)
        self.fixed_batch = fixed_batch(session)
        self.may_use_tf32 = bool(NVIDIA_PROVIDERS.intersection(session.get_providers()))

    def _session(self, threads: int) -> Any:
        """Return the session with so many threads. Each copies the weights, so it waits for use."""
        session = self._sessions_by_threads.get(threads)
        if session is not None:
            return session
        with self._lock:
            if threads not in self._sessions_by_threads:
                self._sessions_by_threads[threads] = cpu_session(
                    self._file.content, threads, self._file.name, self._choices
                )
            return self._sessions_by_threads[threads]

    def _run(self, session: Any, inputs: Tensors) -> dict[str, Float32]:
        names = self._output_names
        try:
            if self.fixed_batch is None:
                outputs = session.run(names, inputs)
            else:
                outputs = run_in_fixed_batches(session, names, inputs, self.fixed_batch)
        except Exception as error:  # Its exception classes share no other base.
            raise BackendError(f"ONNX Runtime failed: {error}") from error
        return dict(zip(names, outputs, strict=True))

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Run a batch, on several cores if it is large enough to repay that."""
        batch = batch_size(inputs)
        if batch <= self._largest_unsplit:
            return self._run(self._session(self._operator_threads), inputs)

        workers = min(self._threads, batch, math.ceil(batch * self._work / WORTH_A_THREAD))
        if workers < self._operator_threads:
            # There are too few windows for all the threads, so those split each operator instead.
            workers = 1
        session = self._session(self._operator_threads if workers == 1 else 1)
        # Equal chunks, in whole rounds of the workers, let all of them finish together.
        rounds = math.ceil(batch / (self._chunk * workers))
        size = math.ceil(batch / (rounds * workers))
        outputs = self._signature.empty_outputs(batch)

        def run_chunk(span: slice) -> None:
            for name, array in self._run(session, select(inputs, span)).items():
                outputs[name][span] = array

        run_on_workers(run_chunk, batch, size, workers)
        return outputs

    def close(self) -> None:
        """Drop the sessions, and with them their threads."""
        with self._lock:
            self._sessions_by_threads = {}

    def abandon_sessions(self) -> None:
        """Leave the parent's sessions behind in a forked child, which has none of their threads."""
        for session in self._sessions_by_threads.values():
            # Freeing a session waits for those threads, and hangs or crashes. So it is never freed.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))
        self._lock = threading.Lock()
        self.close()


_LIVE_RUNNERS: weakref.WeakSet[OnnxCpuRunner] = weakref.WeakSet()


def _abandon_all_sessions() -> None:
    for runner in list(_LIVE_RUNNERS):
        runner.abandon_sessions()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_all_sessions)
