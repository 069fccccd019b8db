"""The calls of the CUDA driver that we need, each with its status checked."""

import ctypes
import gc
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.devices import gpu_index
from duet_core.errors import BackendError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_export.backends.gpu.dlpack import FLOAT32_BYTES, DeviceArray

# A launch puts one run of a model on the stream, and does not wait for it.
Launch = Callable[[], None]

# Every runner holds this while it captures or frees. Either can break another thread's capture.
CAPTURING = threading.RLock()

# The driver writes a GPU's name or address into a buffer of this size, which holds any of them.
_TEXT_BYTES = 128

_DEFAULT_FLAGS = 0


@contextmanager
def capturing() -> Iterator[None]:
    """Keep every other capture, and every freeing of GPU memory, out of a `with` block.

    The lock stops other threads only. On this thread, the garbage collector could still free a
    forgotten runner in the middle of a capture, so it is paused too.
    """
    with CAPTURING:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


@cache
def _driver() -> Any:
    with require_extras():
        from cuda.bindings import driver
    return driver


def call(function: str, *arguments: Any) -> Any:
    """Call the driver and return its result, raising on any status but success."""
    driver = _driver()
    try:
        status, *results = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # The bindings raise this when libcuda is absent.
        raise BackendError(f"no NVIDIA driver is usable: {error}") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(f"CUDA call {function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _thread_local_capture() -> Any:
    return _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def gpu_name(index: int) -> str:
    """Return a GPU's name, or raise BackendError with the reason why it cannot be used.

    TensorRT crashes where there is no GPU, so this must be asked before TensorRT is used.
    """
    try:
        call("cuInit", _DEFAULT_FLAGS)
        count = call("cuDeviceGetCount")
        if index >= count:
            raise BackendError(f"this machine has {count} GPUs")
    except BackendError as error:
        raise BackendError(f"cannot use cuda:{index}: {error}") from error
    return _text_about(index, "cuDeviceGetName")


def pci_address(index: int) -> str:
    """Return a GPU's PCI address. nvidia-smi may number the GPUs otherwise than CUDA does."""
    return _text_about(index, "cuDeviceGetPCIBusId")


def _text_about(index: int, function: str) -> str:
    buffer: bytes = call(function, _TEXT_BYTES, call("cuDeviceGet", index))
    text, _, _ = buffer.partition(b"\0")
    return text.decode()


def driver_version() -> str:
    """Return the newest CUDA that the driver runs, such as 13.0."""
    # The driver gives 1000 times the major version, plus 10 times the minor.
    major, rest = divmod(call("cuDriverGetVersion"), 1000)
    return f"{major}.{rest // 10}"


def _free(address: Any, context: Any, device: Any) -> None:
    """Free an array that was handed out, from whichever thread dropped it last."""
    with CAPTURING:
        call("cuCtxPushCurrent", context)
        try:
            # This waits for any work that still reads the memory.
            call("cuMemFree", address)
        finally:
            call("cuCtxPopCurrent")
            call("cuDevicePrimaryCtxRelease", device)


class Gpu:
    """One stream on one GPU, and whatever is allocated through it, freed in reverse on close.

    Every method but `close` and the properties must be called inside `current()`.
    """

    def __init__(self, device: str) -> None:
        self.index = gpu_index(device) or 0
        self.name = gpu_name(self.index)
        self._device = call("cuDeviceGet", self.index)
        # The primary context is the one that TensorRT and PyTorch use too.
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._releases = ExitStack()
        flags = int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        try:
            with self.current():
                self.stream = self._keep(call("cuStreamCreate", flags), "cuStreamDestroy")
                self._start = self._keep(call("cuEventCreate", _DEFAULT_FLAGS), "cuEventDestroy")
                self._end = self._keep(call("cuEventCreate", _DEFAULT_FLAGS), "cuEventDestroy")
        except BackendError:
            self.close()
            raise

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU the calling thread's, and restore the thread's earlier one after."""
        call("cuCtxPushCurrent", self._context)
        try:
            # ONNX Runtime captures in the global mode, which would forbid this thread's waits.
            earlier = call("cuThreadExchangeStreamCaptureMode", _thread_local_capture())
            try:
                yield
            finally:
                call("cuThreadExchangeStreamCaptureMode", earlier)
        finally:
            call("cuCtxPopCurrent")

    @property
    def compute_capability(self) -> int:
        """The compute capability as one number, such as 89 for 8.9."""
        names = _driver().CUdevice_attribute
        major = self._attribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self._attribute(names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        return 10 * major + minor

    def _attribute(self, name: Any) -> int:
        return int(call("cuDeviceGetAttribute", name, self._device))

    def _keep(self, handle: Any, release: str) -> Any:
        """Return a handle, which the driver's function `release` will free on close."""
        self._releases.callback(call, release, handle)
        return handle

    def on_close(self, release: Callable[[], object]) -> None:
        """Call `release` on close, before anything that was allocated earlier is freed."""
        self._releases.callback(release)

    def allocate(self, size: int) -> int:
        """Allocate so many bytes on the GPU, and return their address."""
        # The driver refuses to allocate no bytes.
        return int(self._keep(call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned(self, shape: tuple[int, ...]) -> Float32:
        """Return an array of zeros in page-locked host memory."""
        count = math.prod(shape)
        address = call("cuMemHostAlloc", FLOAT32_BYTES * count, _DEFAULT_FLAGS)
        self._keep(address, "cuMemFreeHost")
        array = np.ctypeslib.as_array((ctypes.c_float * count).from_address(int(address)))
        array[:] = 0
        return array.reshape(shape)

    def upload(self, address: int, array: Float32) -> None:
        """Queue a copy from the host to the GPU."""
        call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: Float32, address: int) -> None:
        """Queue a copy from the GPU to the host."""
        call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy of so many bytes within the GPU."""
        call("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def hand_out(self, shape: tuple[int, ...]) -> DeviceArray:
        """Return an array that the caller owns, and that may outlive this object."""
        context = call("cuDevicePrimaryCtxRetain", self._device)
        try:
            address = call("cuMemAlloc", max(FLOAT32_BYTES * math.prod(shape), 1))
        except BackendError:
            call("cuDevicePrimaryCtxRelease", self._device)
            raise
        free = partial(_free, address, context, self._device)
        return DeviceArray.owning(int(address), shape, self.index, free)

    def synchronize(self) -> None:
        """Wait for all that is queued on the stream."""
        call("cuStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Launch:
        """Record what `enqueue` puts on the stream as a graph, or else return `enqueue` itself."""
        # A first run may set things up, which is not allowed during a capture.
        enqueue()
        self.synchronize()
        call("cuStreamBeginCapture", self.stream, _thread_local_capture())
        try:
            try:
                enqueue()
            except BaseException:
                # Ending a broken capture fails too, and that error would hide the cause.
                with suppress(BackendError):
                    self._end_capture()
                raise
            graph = self._end_capture()
        except BackendError as error:
            export_log.warning("running without a CUDA graph, whose capture failed: %s", error)
            return enqueue
        executable = call("cuGraphInstantiate", graph, _DEFAULT_FLAGS)
        self._keep(executable, "cuGraphExecDestroy")
        return partial(call, "cuGraphLaunch", executable, self.stream)

    def _end_capture(self) -> Any:
        return self._keep(call("cuStreamEndCapture", self.stream), "cuGraphDestroy")

    def time(self, launch: Launch) -> float:
        """Return the seconds for which one launch occupies the stream."""
        # An untimed run keeps the stream busy while the host launches the timed one. On an idle
        # stream the first event would pass at once, and the host's time would count.
        launch()
        call("cuEventRecord", self._start, self.stream)
        launch()
        call("cuEventRecord", self._end, self.stream)
        self.synchronize()
        milliseconds = float(call("cuEventElapsedTime", self._start, self._end))
        return milliseconds / 1000

    def close(self) -> None:
        """Free all that was allocated, and release the GPU."""
        try:
            with CAPTURING, self.current():
                self._releases.close()
        finally:
            call("cuDevicePrimaryCtxRelease", self._device)
