"""The CUDA driver calls that we need, each with its status checked."""

import ctypes
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.devices import gpu_index
from duet_core.errors import BackendError
from duet_core.extras import require_extras
from duet_core.logs import export_log
from duet_export.backends.gpu.dlpack import DeviceArray

Launch = Callable[[], None]  # puts one run on the stream

# Held by every runner while it captures or frees. Either can break another thread's capture.
CAPTURING = threading.RLock()


def _driver() -> Any:
    with require_extras():
        from cuda.bindings import driver
    return driver


def call(function: str, *arguments: Any) -> Any:
    """Call the driver and return its result, raising on any status but success."""
    driver = _driver()
    try:
        status, *results = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # raised when libcuda is absent
        raise BackendError(f"no NVIDIA driver is usable: {error}") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BackendError(f"CUDA call {function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _thread_local_capture() -> Any:
    return _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def gpu_name(index: int) -> str:
    """The GPU's name, or why it cannot be used. TensorRT crashes without one, so ask first."""
    try:
        call("cuInit", 0)
        if index >= (count := call("cuDeviceGetCount")):
            raise BackendError(f"this machine has {count} GPUs")
    except BackendError as error:
        raise BackendError(f"cannot use cuda:{index}: {error}") from error
    name: bytes = call("cuDeviceGetName", 128, call("cuDeviceGet", index))
    return name.partition(b"\0")[0].decode()


def driver_version() -> str:
    """The newest CUDA that the driver runs, such as 13.0."""
    major, rest = divmod(call("cuDriverGetVersion"), 1000)
    return f"{major}.{rest // 10}"


def _free(address: Any, context: Any, device: Any) -> None:
    with CAPTURING:
        call("cuCtxPushCurrent", context)
        try:
            call("cuMemFree", address)  # waits for whoever still reads it
        finally:
            call("cuCtxPopCurrent")
            call("cuDevicePrimaryCtxRelease", device)


class Gpu:
    """One stream on one GPU, and whatever is allocated through it, freed in reverse on close.

    Every method but `close` and the properties must be called inside `current()`.
    """

    def __init__(self, device: str) -> None:
        self.index = index = gpu_index(device) or 0
        self.name = gpu_name(index)
        self._device = call("cuDeviceGet", index)
        # The primary context is the one that TensorRT and PyTorch use too.
        self._context = call("cuDevicePrimaryCtxRetain", self._device)
        self._owned = ExitStack()
        flags = int(_driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        try:
            with self.current():
                self.stream = self._own(call("cuStreamCreate", flags), "cuStreamDestroy")
                self._start = self._own(call("cuEventCreate", 0), "cuEventDestroy")
                self._end = self._own(call("cuEventCreate", 0), "cuEventDestroy")
        except BackendError:
            self.close()
            raise

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU the calling thread's, and give the thread its own back afterwards."""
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
        major = names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        minor = names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
        tens, ones = (call("cuDeviceGetAttribute", one, self._device) for one in (major, minor))
        return int(10 * tens + ones)

    def _own(self, handle: Any, release: str) -> Any:
        self._owned.callback(call, release, handle)
        return handle

    def on_close(self, release: Callable[[], object]) -> None:
        self._owned.callback(release)

    def allocate(self, size: int) -> int:
        """Allocate so many bytes on the GPU, and return their address."""
        return int(self._own(call("cuMemAlloc", max(size, 1)), "cuMemFree"))

    def pinned(self, shape: tuple[int, ...]) -> Float32:
        """Return an array of zeros in page-locked host memory."""
        count = math.prod(shape)
        address = self._own(call("cuMemHostAlloc", 4 * count, 0), "cuMemFreeHost")
        array = np.ctypeslib.as_array((ctypes.c_float * count).from_address(int(address)))
        array[:] = 0
        return array.reshape(shape)

    def upload(self, address: int, array: Float32) -> None:
        call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)

    def download(self, array: Float32, address: int) -> None:
        call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)

    def copy(self, target: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", target, source, size, self.stream)

    def hand_out(self, shape: tuple[int, ...]) -> DeviceArray:
        """An array that the caller owns, and that may outlive this object."""
        context = call("cuDevicePrimaryCtxRetain", self._device)
        try:
            address = call("cuMemAlloc", max(4 * math.prod(shape), 1))
        except BackendError:
            call("cuDevicePrimaryCtxRelease", self._device)
            raise
        return DeviceArray.owning(
            int(address), shape, self.index, partial(_free, address, context, self._device)
        )

    def synchronize(self) -> None:
        """Wait for all that is queued on the stream."""
        call("cuStreamSynchronize", self.stream)

    def capture(self, enqueue: Callable[[], None]) -> Launch:
        """Record what `enqueue` puts on the stream as a graph, or else return `enqueue` itself."""
        enqueue()  # lazy set-up is not allowed during capture, so get it done
        self.synchronize()
        call("cuStreamBeginCapture", self.stream, _thread_local_capture())
        try:
            try:
                enqueue()
            except BaseException:
                with suppress(BackendError):  # a broken capture ends in an error of its own
                    self._end_capture()
                raise
            graph = self._end_capture()
        except BackendError as error:
            export_log.warning("running without a CUDA graph, whose capture failed: %s", error)
            return enqueue
        executable = self._own(call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
        return partial(call, "cuGraphLaunch", executable, self.stream)

    def _end_capture(self) -> Any:
        return self._own(call("cuStreamEndCapture", self.stream), "cuGraphDestroy")

    def time(self, launch: Launch) -> float:
        """Return the seconds for which one launch occupies the stream."""
        start, end = self._start, self._end
        call("cuEventRecord", start, self.stream)
        launch()
        call("cuEventRecord", end, self.stream)
        self.synchronize()
        return float(call("cuEventElapsedTime", start, end)) / 1000

    def close(self) -> None:
        """Free all that was allocated, and release the GPU."""
        try:
            with CAPTURING, self.current():
                self._owned.close()
        finally:
            call("cuDevicePrimaryCtxRelease", self._device)
