"""TensorRT engines, through the TensorRT API and the CUDA driver."""

import weakref
from typing import Any, Protocol

from duet_core.config import ModelConfig
from duet_core.data.arrays import Float32
from duet_core.errors import BackendError, ModelFileError
from duet_export.runtime.buckets import BucketedRunner, batch_sizes
from duet_export.runtime.cuda import Gpu
from duet_export.runtime.metadata import INPUT, OUTPUT, EngineInfo
from duet_export.runtime.trt import (
    MODULES,
    import_tensorrt,
    is_installed,
    logger_for,
    rtx_runtime_config,
)


class Contexts(Protocol):
    """Makes TensorRT execution contexts."""

    def create(self) -> Any: ...

    def errors(self) -> str: ...


class Engine:
    """A loaded plan. Its contexts never run at once, so they share one scratch buffer."""

    def __init__(self, plan: bytes, info: EngineInfo, gpu: Gpu, name: str) -> None:
        module = MODULES[info.builder]
        if module == "tensorrt" and info.version_compatible and not is_installed(module):
            module = "tensorrt_lean" if is_installed("tensorrt_lean") else module
        self._trt = import_tensorrt(module)
        self._logger = logger_for(self._trt)
        self._runtime = self._trt.Runtime(self._logger)
        # A version-compatible plan embeds the runtime that it was built with.
        self._runtime.engine_host_code_allowed = info.version_compatible
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise ModelFileError(
                f"{name} was built by {MODULES[info.builder]} {info.version} on "
                f"{info.gpu or 'no GPU'}, and does not load in {self._trt.__version__} on "
                f"{gpu.name}. Rebuild it on this machine: duet-export tensorrt MODEL -o {name}\n"
                + self.errors()
            )
        self._context_options = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if info.builder == "rtx":
            self._context_options = rtx_runtime_config(
                self._trt, self._engine, self._context_options
            )
        self._scratch_size = self._engine.device_memory_size_v2
        self._scratch = gpu.allocate(self._scratch_size)
        gpu.on_close(self._release)

    def create(self) -> Any:
        context = self._engine.create_execution_context(self._context_options)
        if context is None:
            raise BackendError(f"TensorRT could not create a context: {self.errors()}")
        context.set_device_memory(self._scratch, self._scratch_size)
        return context

    def errors(self) -> str:
        return str(self._logger.drain())

    def _release(self) -> None:
        del self._context_options, self._engine, self._runtime


class EngineRunner(BucketedRunner):
    """Takes over `gpu`. A graph freezes its context's shapes, so each size has its own context."""

    backend = "tensorrt"

    def __init__(self, gpu: Gpu, engine: Contexts, config: ModelConfig, sizes: list[int]) -> None:
        super().__init__(config, sizes)
        self._gpu, self._engine = gpu, engine
        self._graphs: dict[int, Any] = {}
        self._contexts: list[Any] = []
        with gpu.current():
            self._history = gpu.pinned((sizes[-1], config.lookback, config.channels))
            self._forecast = gpu.pinned((sizes[-1], config.horizon, config.channels))
            self._input = gpu.allocate(self._history.nbytes)
            self._output = gpu.allocate(self._forecast.nbytes)
            gpu.upload(self._input, self._history)
            gpu.synchronize()
        gpu.on_close(self._contexts.clear)
        self._finalizer = weakref.finalize(self, gpu.close)
        self._finalizer.atexit = False  # by then the driver may be gone

    @classmethod
    def load(
        cls, plan: bytes, info: EngineInfo, config: ModelConfig, index: int, name: str
    ) -> "EngineRunner":
        gpu = Gpu(index)
        try:
            with gpu.current():
                engine = Engine(plan, info, gpu, name)
            sizes = batch_sizes(info.min_batch, info.max_batch, info.opt_batch)
            return cls(gpu, engine, config, sizes)
        except BaseException:
            gpu.close()
            raise

    def _check(self, succeeded: bool, step: str) -> None:
        if not succeeded:
            raise BackendError(f"TensorRT failed in {step}: {self._engine.errors()}")

    def _graph(self, size: int) -> Any:
        if size not in self._graphs:
            context, stream = self._engine.create(), int(self._gpu.stream)
            shape = (size, *self._history.shape[1:])
            self._check(context.set_input_shape(INPUT, shape), "set_input_shape")
            self._check(context.set_tensor_address(INPUT, self._input), "set_tensor_address")
            self._check(context.set_tensor_address(OUTPUT, self._output), "set_tensor_address")
            self._graphs[size] = self._gpu.capture(
                lambda: self._check(context.execute_async_v3(stream), "execute_async_v3")
            )
            self._contexts.append(context)
        return self._graphs[size]

    def _run(self, history: Float32, forecast: Float32, size: int) -> None:
        gpu, count = self._gpu, len(history)
        self._history[:count] = history
        with gpu.current():
            graph = self._graph(size)
            gpu.upload(self._input, self._history[:count])
            gpu.launch(graph)
            gpu.download(self._forecast[:count], self._output)
            gpu.synchronize()
        forecast[:] = self._forecast[:count]

    def _time(self, size: int) -> float:
        with self._gpu.current():
            return self._gpu.time(self._graph(size))

    def _release(self) -> None:
        self._finalizer()
