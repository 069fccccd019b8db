"""TensorRT engines, through the TensorRT API and the CUDA driver."""

from typing import Any

from duet_core.errors import BackendError, ModelFileError
from duet_export.backends.gpu import trt as plumbing
from duet_export.backends.gpu.cuda import Gpu, Launch
from duet_export.backends.gpu.cuda_runner import CudaRunner, Program, allocate_buffers, batch_sizes
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import EngineInfo
from duet_export.formats.signature import Signature


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    """Load an engine, and capture a CUDA graph for each batch size within its profile."""
    metadata = file.metadata
    info = metadata.engine
    assert info is not None
    sizes = batch_sizes(info.min_batch, info.max_batch, info.opt_batch)
    runner = CudaRunner(EngineProgram(file, info), device, metadata.signature, sizes)
    return LoadedModel(runner, metadata, device)


class EngineProgram(Program):
    """An engine with an execution context for each batch size.

    A CUDA graph freezes its context's shapes, so sizes cannot share a context. They never run at
    once, so they do share one scratch buffer.
    """

    backend = "tensorrt"

    def __init__(self, file: ModelFile, info: EngineInfo) -> None:
        self._file = file
        self._info = info
        self._contexts: list[Any] = []
        self._cache: plumbing.RuntimeCache | None = None

    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Deserialise the engine, and allocate its scratch and its buffers."""
        self._gpu = gpu
        self._signature = signature
        is_rtx = self._info.builder == "rtx"
        if is_rtx:
            plumbing.check_rtx_runs_on(gpu.name, gpu.compute_capability)
        trt = plumbing.import_tensorrt(_runtime_module(self._info))
        self._deserialise(trt)

        self._context_options = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if is_rtx:
            self._context_options = plumbing.rtx_runtime_config(
                trt, self._engine, self._context_options
            )
            self._cache = plumbing.RuntimeCache(self._context_options, self._file.path)
        self._scratch_size = self._engine.device_memory_size_v2
        self._scratch = gpu.allocate(self._scratch_size)
        self.addresses = allocate_buffers(gpu, signature, largest)
        gpu.on_close(self._release)

    def _deserialise(self, trt: Any) -> None:
        info = self._info
        self._logger = plumbing.logger_for(trt)
        self._runtime = trt.Runtime(self._logger)
        # A version-compatible plan embeds the runtime that it was built with.
        self._runtime.engine_host_code_allowed = info.version_compatible
        self._engine = self._runtime.deserialize_cuda_engine(self._file.content)
        if self._engine is None:
            name = self._file.name
            raise ModelFileError(
                f"{name} was built by {plumbing.MODULES[info.builder]} {info.version} on "
                f"{info.gpu or 'no GPU'}, and does not load in {trt.__version__} on "
                f"{self._gpu.name}. Rebuild it on this machine: duet-export tensorrt MODEL -o "
                f"{name}\n{self._logger.drain()}"
            )

    def capture(self, size: int) -> Launch:
        """Capture one batch size, in a new execution context."""
        context = self._engine.create_execution_context(self._context_options)
        self._check(context is not None, "create_execution_context")
        self._contexts.append(context)
        context.set_device_memory(self._scratch, self._scratch_size)
        for name, shape in self._signature.inputs.items():
            self._check(context.set_input_shape(name, (size, *shape)), "set_input_shape")
        for name, address in self.addresses.items():
            self._check(context.set_tensor_address(name, address), "set_tensor_address")
        stream = int(self._gpu.stream)

        def enqueue() -> None:
            self._check(context.execute_async_v3(stream), "execute_async_v3")

        return self._gpu.capture(enqueue)

    def finish(self) -> None:
        """Save the kernels that TensorRT-RTX has compiled."""
        if self._cache is not None:
            self._cache.save()

    def _check(self, succeeded: bool, step: str) -> None:
        if not succeeded:
            raise BackendError(f"TensorRT failed in {step}: {self._logger.drain()}")

    def _release(self) -> None:
        # Each of TensorRT's objects must go before the object that made it.
        self._contexts.clear()
        del self._context_options
        del self._cache
        del self._engine
        del self._runtime


def _runtime_module(info: EngineInfo) -> str:
    """Return the package that will load this engine."""
    module = plumbing.MODULES[info.builder]
    if plumbing.is_installed(module):
        return module
    # The lean runtime has no builder, and loads only version-compatible engines.
    suits_lean = info.builder == "tensorrt" and info.version_compatible
    if suits_lean and plumbing.is_installed("tensorrt_lean"):
        return "tensorrt_lean"
    return module
