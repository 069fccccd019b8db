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
from duet_export.backends.runner import LoadedModel, run_on_workers
from duet_export.formats.file import ModelFile
from duet_export.formats.framing import split_library, this_machine
from duet_export.graph.weights import multiplications

# ctypes passes an array by its address, whatever its length.
_shared: Any = (ctypes.c_char * 0).from_buffer
_CHUNKS_A_WORKER = 4


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    """Load a library, once its checksum and its target are known to be right."""
    return LoadedModel(LibraryRunner(file, threads), file.metadata)


def _open(file: ModelFile, cleanup: ExitStack) -> ctypes.CDLL:
    """Open a private copy, so that what runs is what was checked, and never an earlier file."""
    if not file.trusted:
        raise ModelFileError(
            f"{file.name} is a compiled library, which can run any code. If you trust where it "
            "came from, pass --trust, or trust=True in Python"
        )
    parts, built = split_library(file.content), file.metadata.library
    assert parts is not None
    assert built is not None
    if built.target != this_machine():
        raise BackendError(
            f"{file.name} was built for {built.target}, and this machine is {this_machine()}. "
            "Build it here with duet-export native"
        )
    try:
        with tempfile.TemporaryDirectory(
            prefix="duet-export-", ignore_cleanup_errors=True
        ) as folder:
            (copy := Path(folder, "model.so")).write_bytes(parts[0])
            library = ctypes.CDLL(str(copy))
    except OSError as error:
        raise BackendError(
            f"cannot load {file.name}: {error}. Build it on this machine, and see that TMPDIR "
            "names a folder with room, from which programs may run"
        ) from error
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)  # Windows keeps a loaded file
    cleanup.callback(getattr(_ctypes, "FreeLibrary", None) or _ctypes.dlclose, library._handle)
    return library


def _address(array: Float32) -> Any:
    # Only an array that can be written has the faster way.
    return _shared(array) if array.flags.writeable else array.ctypes


class LibraryRunner:
    """Calls the library with the GIL released. A large batch is shared among the cores."""

    backend = "native"

    def __init__(self, file: ModelFile, threads: int) -> None:
        library, metadata = _open(file, cleanup := ExitStack()), file.metadata
        weakref.finalize(self, cleanup.close).atexit = False  # once no call can be under way
        assert metadata.library is not None
        self._forecast, self._self_test, scratch_bytes = (
            library[f"{metadata.library.prefix}_{name}"]
            for name in ("forecast", "self_test", "scratch_bytes")
        )
        scratch_bytes.restype = ctypes.c_size_t
        self._new_scratch = ctypes.c_char * scratch_bytes()
        self._idle_scratch: list[Any] = []
        self._threads, self._one = threads, ctypes.c_size_t(1)
        self._worth_a_thread = max(WORTH_A_THREAD // multiplications(metadata.model), 1)
        self._arrays = metadata.signature.stacked_outputs
        self._shape = metadata.signature.stacked_shape

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Run a batch. The library gives NaN for a bad window, which callers report."""
        batch = len(inputs[HISTORY])
        outputs = np.empty((batch, *self._shape), np.float32)
        if self._threads == 1 or batch <= self._worth_a_thread:
            self._run(inputs, outputs)
        else:
            workers = min(self._threads, math.ceil(batch / self._worth_a_thread))
            size = max(math.ceil(batch / (_CHUNKS_A_WORKER * workers)), self._worth_a_thread)
            run_on_workers(
                lambda part: self._run(select(inputs, part), outputs[part]), batch, size, workers
            )
        return {name: outputs[:, at] for name, at in self._arrays.items()}

    def _run(self, inputs: Tensors, outputs: Float32) -> None:
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:  # every one is in use by another thread
            scratch = self._new_scratch()
        batch = self._one if len(outputs) == 1 else ctypes.c_size_t(len(outputs))
        known = _address(inputs[KNOWN]) if KNOWN in inputs else None
        self._forecast(batch, _address(inputs[HISTORY]), known, _shared(outputs), scratch)
        self._idle_scratch.append(scratch)

    def check_itself(self) -> None:
        """Run the self-test that C programs call, which also covers the helpers for `known`."""
        if self._self_test(self._new_scratch()):
            raise ParityError("the library's own self-test failed")

    def close(self) -> None:
        self._idle_scratch = []
