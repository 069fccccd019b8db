"""A model that was compiled to a shared library. It needs only ctypes and NumPy."""

import _ctypes
import ctypes
import math
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from duet_core.data.arrays import HISTORY, KNOWN, Float32, Tensors, select
from duet_core.devices import WORTH_A_THREAD
from duet_core.errors import BackendError, ModelFileError, ParityError
from duet_core.messages import option
from duet_export.backends.runner import LoadedModel
from duet_export.backends.workers import run_on_workers
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import split_library, this_machine
from duet_export.graph.weights import multiplications

# This is the quickest way to pass an array: ctypes takes its address, whatever length it claims.
_address_of_writable: Any = (ctypes.c_char * 0).from_buffer

# A batch of one window is the call that must be quick, so its argument is made only once.
_ONE_WINDOW = ctypes.c_size_t(1)

# With several chunks each, a worker that the system delays holds up the others only briefly.
_CHUNKS_PER_WORKER = 4


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    """Load a library, once its checksum and its target are known to be right."""
    return LoadedModel(LibraryRunner(file, threads), file.metadata)


def _check_loadable(file: ModelFile) -> None:
    if not file.trusted:
        raise ModelFileError(
            f"{file.name} is a compiled library, which can run any code. If you trust where it "
            f"came from, pass {option('trust', True)}"
        )
    built = file.metadata.library
    assert built is not None
    if built.target != this_machine():
        raise BackendError(
            f"{file.name} was built for {built.target}, and this machine is {this_machine()}. "
            "Build it here with duet-export native"
        )


def _open_private_copy(file: ModelFile, cleanup: ExitStack) -> ctypes.CDLL:
    """Open a copy, so that what runs is what was checked, and never an earlier file of its name."""
    parts = split_library(file.content)
    assert parts is not None
    code, _ = parts
    try:
        with tempfile.TemporaryDirectory(
            prefix="duet-export-", ignore_cleanup_errors=True
        ) as folder:
            copy = Path(folder, "model.so")
            copy.write_bytes(code)
            library = ctypes.CDLL(str(copy))
    except OSError as error:
        raise BackendError(
            f"cannot load {file.name}: {error}. Build it on this machine, and see that TMPDIR "
            "names a folder with room, from which programs may run"
        ) from error
    # Windows cannot delete a loaded file, so the folder is removed again after the unloading.
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    unload = getattr(_ctypes, "FreeLibrary", None) or _ctypes.dlclose
    cleanup.callback(unload, library._handle)
    return library


def _address_of(array: Float32) -> Any:
    return _address_of_writable(array) if array.flags.writeable else array.ctypes


class LibraryRunner:
    """Calls the library with the GIL released. A large batch is shared among the cores."""

    backend = "native"

    def __init__(self, file: ModelFile, threads: int) -> None:
        _check_loadable(file)
        cleanup = ExitStack()
        library = _open_private_copy(file, cleanup)
        # The library is unloaded only with the runner itself, when no call can be under way.
        weakref.finalize(self, cleanup.close).atexit = False

        metadata = file.metadata
        assert metadata.library is not None
        prefix = metadata.library.prefix
        self._forecast = library[f"{prefix}_forecast"]
        self._self_test = library[f"{prefix}_self_test"]
        scratch_bytes = library[f"{prefix}_scratch_bytes"]
        scratch_bytes.restype = ctypes.c_size_t

        self._new_scratch = ctypes.c_char * scratch_bytes()
        self._idle_scratch: list[Any] = []
        self._threads = threads
        self._windows_worth_a_thread = max(WORTH_A_THREAD // multiplications(metadata.model), 1)
        places = metadata.signature.stacked_outputs
        self._output_indices = [(name, np.s_[:, place]) for name, place in places.items()]
        self._output_shape = metadata.signature.stacked_shape

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Run a batch. The library gives NaN for a bad window, which callers report."""
        batch = len(inputs[HISTORY])
        outputs = np.empty((batch, *self._output_shape), np.float32)
        if self._threads == 1 or batch <= self._windows_worth_a_thread:
            self._run(inputs, outputs)
        else:
            self._run_in_parallel(inputs, outputs)
        by_name = {}
        for name, index in self._output_indices:
            by_name[name] = outputs[index]
        return by_name

    def _run_in_parallel(self, inputs: Tensors, outputs: Float32) -> None:
        batch = len(outputs)
        workers = min(self._threads, math.ceil(batch / self._windows_worth_a_thread))
        size = max(math.ceil(batch / (_CHUNKS_PER_WORKER * workers)), self._windows_worth_a_thread)

        def run_chunk(span: slice) -> None:
            self._run(select(inputs, span), outputs[span])

        run_on_workers(run_chunk, batch, size, workers)

    def _run(self, inputs: Tensors, outputs: Float32) -> None:
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            # Other threads are using every scratch that was made so far.
            scratch = self._new_scratch()
        batch = _ONE_WINDOW if len(outputs) == 1 else ctypes.c_size_t(len(outputs))
        history = _address_of(inputs[HISTORY])
        known = _address_of(inputs[KNOWN]) if KNOWN in inputs else None
        self._forecast(batch, history, known, _address_of_writable(outputs), scratch)
        self._idle_scratch.append(scratch)

    def check_itself(self) -> None:
        """Run the self-test that C programs call, which also covers the helpers for `known`."""
        if self._self_test(self._new_scratch()):
            raise ParityError("the library's own self-test failed")

    def close(self) -> None:
        """Drop the scratch memory."""
        self._idle_scratch = []
