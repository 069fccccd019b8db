"""The runner for every GPU backend: fixed buffers, and a CUDA graph for each of a few sizes."""

import bisect
import math
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from duet_core.data.arrays import Float32, Tensors, batch_size, select
from duet_core.errors import BackendError, DataError
from duet_export.backends.gpu.cuda import Gpu, Launch, capturing
from duet_export.backends.gpu.dlpack import FLOAT32_BYTES, DeviceArray
from duet_export.formats.signature import Signature

Result = TypeVar("Result")


def batch_sizes(smallest: int, largest: int, *also: int) -> list[int]:
    """Return the batch sizes to capture, in rising order.

    They run 1, 2, 3, 4, 6, 8, 12 and so on, so padding a batch wastes under a third of a run.
    """
    sizes = {smallest, largest, *also}
    for exponent in range(largest.bit_length()):
        sizes.add(2**exponent)
        sizes.add(3 * 2**exponent)
    return sorted(size for size in sizes if smallest <= size <= largest)


class Program(ABC):
    """What a backend puts on the GPU's stream. It reads and writes the buffers at `addresses`."""

    backend: str
    addresses: dict[str, int]

    @abstractmethod
    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Set up for batches up to `largest`, leaving every release to `gpu.on_close`."""

    @abstractmethod
    def capture(self, size: int) -> Launch:
        """Prepare one batch size, and return the function that launches it."""

    def finish(self) -> None:  # noqa: B027
        """Do whatever must wait until every size is captured."""

    def dispatch(self, work: Callable[[], Result]) -> Result:
        """Do `work` on a thread that may use this program."""
        return work()


def allocate_buffers(gpu: Gpu, signature: Signature, batch: int) -> dict[str, int]:
    """Allocate each input and output for so many windows, and return the addresses by name."""
    return {
        name: gpu.allocate(FLOAT32_BYTES * batch * math.prod(shape))
        for name, shape in signature.tensors.items()
    }


def _checked_batch_size(arrays: Mapping[str, DeviceArray], signature: Signature) -> int:
    """Return the batch size if every shape is right. A copy would read past a wrong one's end."""
    first_shape = next(iter(arrays.values())).shape
    for name, shape in signature.inputs.items():
        if not first_shape or arrays[name].shape != (first_shape[0], *shape):
            raise DataError(
                f"{name} on the GPU must be {['batch', *shape]}, got {list(arrays[name].shape)}"
            )
    return first_shape[0]


class CudaRunner:
    """Splits and pads batches to fixed sizes, one caller at a time."""

    def __init__(
        self, program: Program, device: str, signature: Signature, sizes: list[int]
    ) -> None:
        self.backend = program.backend
        self._program = program
        self._signature = signature
        self._sizes = sizes
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._gpu = Gpu(device)
        self._release = weakref.finalize(self, self._gpu.close)
        # Nothing is freed as Python exits, since by then the driver may be gone.
        self._release.atexit = False
        try:
            program.dispatch(self._load)
        except BaseException:
            self._release()
            raise

    def _load(self) -> None:
        """Capture every size now, so that no forecast ever waits for a capture or disturbs one."""
        gpu = self._gpu
        program = self._program
        largest = self._sizes[-1]
        with capturing(), gpu.current():
            program.load(gpu, self._signature, largest)
            # Every transfer passes through these pinned arrays, which start as zeros.
            self._staging = {
                name: gpu.pinned((largest, *shape))
                for name, shape in self._signature.tensors.items()
            }
            # Capturing runs the model, which must not read uninitialised memory.
            for name in self._signature.inputs:
                gpu.upload(program.addresses[name], self._staging[name])
            gpu.synchronize()
            self._launches = {size: program.capture(size) for size in reversed(self._sizes)}
            program.finish()
        gpu.on_close(self._launches.clear)

    def _pieces(self, batch: int) -> list[tuple[slice, Launch]]:
        """Cut a batch into pieces, each with the launch of the smallest graph that holds it."""
        largest = self._sizes[-1]
        pieces = []
        for start in range(0, batch, largest):
            count = min(batch - start, largest)
            size = self._sizes[bisect.bisect_left(self._sizes, count)]
            pieces.append((slice(start, start + count), self._launches[size]))
        return pieces

    def _in_turn(self, work: Callable[[], Result]) -> Result:
        """Do `work` with this GPU current, once no other caller is using the buffers."""

        def on_the_gpu() -> Result:
            with self._gpu.current():
                return work()

        if self._process != os.getpid():
            raise BackendError("CUDA does not survive fork; start workers with spawn")
        with self._lock:
            if not self._release.alive:
                raise BackendError("this model has been closed")
            return self._program.dispatch(on_the_gpu)

    def __call__(self, inputs: Tensors) -> dict[str, Float32]:
        """Run a batch from the host's memory, and return its outputs there."""
        outputs = self._signature.empty_outputs(batch_size(inputs))

        def run() -> None:
            for span, launch in self._pieces(batch_size(inputs)):
                self._run_piece(select(inputs, span), select(outputs, span), launch)

        self._in_turn(run)
        return outputs

    def _run_piece(self, inputs: Tensors, outputs: Tensors, launch: Launch) -> None:
        gpu = self._gpu
        addresses = self._program.addresses
        staging = select(self._staging, slice(batch_size(inputs)))
        for name, array in inputs.items():
            staging[name][:] = array
            gpu.upload(addresses[name], staging[name])
        launch()
        for name in outputs:
            gpu.download(staging[name], addresses[name])
        gpu.synchronize()
        for name, array in outputs.items():
            array[:] = staging[name]

    def on_device(self, inputs: Mapping[str, Any], wanted: str) -> DeviceArray:
        """Return one output for DLPack arrays on this GPU. Nothing passes through the host."""
        # They are borrowed on the caller's thread, whose current stream is the one that made them.
        stream = int(self._gpu.stream)
        arrays = {name: DeviceArray.borrow(array, stream) for name, array in inputs.items()}
        batch = _checked_batch_size(arrays, self._signature)

        def run() -> DeviceArray:
            gpu = self._gpu
            addresses = self._program.addresses
            result = gpu.hand_out((batch, *self._signature.outputs[wanted]))
            for span, launch in self._pieces(batch):
                count = span.stop - span.start
                for name, array in arrays.items():
                    size = array.window_bytes
                    gpu.copy(addresses[name], array.address + span.start * size, count * size)
                launch()
                size = result.window_bytes
                gpu.copy(result.address + span.start * size, addresses[wanted], count * size)
            gpu.synchronize()
            return result

        return self._in_turn(run)

    def device_seconds(self, batch: int) -> float:
        """Time a batch on the GPU alone, without the transfers."""

        def run() -> float:
            return sum(self._gpu.time(launch) for _, launch in self._pieces(batch))

        return self._in_turn(run)

    def close(self) -> None:
        """Free the GPU's memory, once any running call has ended."""
        with self._lock:
            self._release()
