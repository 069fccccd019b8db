"""ONNX Runtime on a GPU, with I/O binding and CUDA graphs."""

import io
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import Any, NamedTuple, TypeVar

import numpy as np

from duet_core.data.arrays import Float32
from duet_core.errors import BackendError
from duet_export.runtime.buckets import BucketedRunner, batch_sizes, default_max_batch
from duet_export.runtime.cuda import gpu_name
from duet_export.runtime.metadata import INPUT, OUTPUT, Metadata
from duet_export.runtime.sessions import session_options

log = logging.getLogger(__name__)

_PROVIDER = "CUDAExecutionProvider"
_Result = TypeVar("_Result")


class _Bound(NamedTuple):
    staging: Float32
    history: Any
    forecast: Any
    binding: Any
    options: Any


def cuda_session(content: bytes, index: int, graphs: bool) -> Any:
    options = session_options(1)
    import onnxruntime

    if hasattr(onnxruntime, "preload_dlls"):
        with redirect_stdout(io.StringIO()) as printed:
            onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
        log.debug("ONNX Runtime: %s", printed.getvalue())
    settings = {"device_id": str(index), "use_tf32": "0", "enable_cuda_graph": str(int(graphs))}
    try:
        session = onnxruntime.InferenceSession(
            content, options, providers=[(_PROVIDER, settings)], enable_fallback=False
        )
    except Exception as error:  # its exception classes share no other base
        raise BackendError(f"ONNX Runtime cannot run on cuda:{index}: {error}") from error
    # When the provider fails to start, ONNX Runtime carries on with the CPU and raises nothing.
    if session.get_providers()[0] != _PROVIDER:
        raise BackendError(
            f"ONNX Runtime cannot run on cuda:{index}: its CUDA provider did not start. Check that "
            f"the CUDA and cuDNN that onnxruntime-gpu {onnxruntime.__version__} needs are installed"
        )
    return session


class OnnxCudaRunner(BucketedRunner):
    backend = "onnxruntime-cuda"

    def __init__(self, content: bytes, metadata: Metadata, index: int) -> None:
        import onnxruntime

        if _PROVIDER not in onnxruntime.get_available_providers():
            raise BackendError(
                f"cannot use cuda:{index}: this ONNX Runtime has no CUDA provider. Uninstall "
                "onnxruntime, then install the 'gpu' extra in place of 'cpu'"
            )
        gpu_name(index)
        if metadata.precision == "int8":
            raise BackendError(
                "ONNX Runtime has no GPU kernels that make this int8 graph fast. On a GPU use "
                "fp16, or build an int8 engine with duet-export tensorrt"
            )
        largest = default_max_batch(metadata.model, metadata.distances != "gram")
        super().__init__(metadata.model, batch_sizes(1, largest))
        self._index = index
        self._bound: dict[int, _Bound] = {}
        # ONNX Runtime keeps CUDA graphs per thread, so one thread of ours makes every call.
        self._thread = ThreadPoolExecutor(1, "duet-export-cuda")
        try:
            self._session = self._on_thread(cuda_session, content, index, True)
        except BackendError as error:
            if "graph capture" not in str(error).lower():
                raise
            log.warning("running without CUDA graphs: %s", error)
            self._session = self._on_thread(cuda_session, content, index, False)

    def _on_thread(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return self._thread.submit(function, *arguments).result()
        except BackendError:
            raise
        except Exception as error:
            raise BackendError(f"ONNX Runtime failed on cuda:{self._index}: {error}") from error

    def _bind(self, size: int) -> _Bound:
        import onnxruntime

        if size not in self._bound:
            config = self._config
            staging, result = (
                np.zeros((size, steps, config.channels), np.float32)
                for steps in (config.lookback, config.horizon)
            )
            history, forecast = (
                onnxruntime.OrtValue.ortvalue_from_numpy(array, "cuda", self._index)
                for array in (staging, result)
            )
            binding = self._session.io_binding()
            binding.bind_ortvalue_input(INPUT, history)
            binding.bind_ortvalue_output(OUTPUT, forecast)
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(size))
            self._bound[size] = _Bound(staging, history, forecast, binding, options)
        return self._bound[size]

    def _execute(self, bound: _Bound) -> float:
        bound.binding.synchronize_inputs()
        start = time.perf_counter()
        self._session.run_with_iobinding(bound.binding, bound.options)
        bound.binding.synchronize_outputs()
        return time.perf_counter() - start

    def _run(self, history: Float32, forecast: Float32, size: int) -> None:
        def work() -> None:
            bound = self._bind(size)
            bound.staging[: len(history)] = history
            bound.history.update_inplace(bound.staging)
            self._execute(bound)
            forecast[:] = bound.forecast.numpy()[: len(history)]

        self._on_thread(work)

    def _time(self, size: int) -> float:
        return self._on_thread(lambda: self._execute(self._bind(size)))

    def _release(self) -> None:
        self._bound.clear()
        self._session = None
        self._thread.shutdown()
