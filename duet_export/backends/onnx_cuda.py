"""ONNX Runtime on a GPU, with I/O binding and CUDA graphs."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import onnxruntime

from duet_core.errors import BackendError, DuetError
from duet_core.logs import export_log
from duet_export.backends.gpu import cuda_runner
from duet_export.backends.gpu.cuda import Gpu, Launch
from duet_export.backends.gpu.cuda_runner import CudaRunner, Program, Result
from duet_export.backends.onnx_cpu import check_signature, runtime_version, session_options
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.metadata import Signature
from duet_export.graph.mask_form import default_max_batch

_PROVIDER = "CUDAExecutionProvider"
# Earlier releases free the pointers of a batched product while a captured graph still reads them.
_FIRST_WITH_SOUND_GRAPHS = (1, 30)


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    metadata = file.metadata
    if _PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            f"cannot use {device}: this ONNX Runtime has no CUDA provider. Uninstall "
            "onnxruntime, then install the 'gpu' extra in place of 'cpu'"
        )
    if metadata.precision == "int8":
        raise BackendError(
            "ONNX Runtime has no GPU kernels that make this int8 graph fast. On a GPU use "
            "fp16, or build an int8 engine with duet-export tensorrt"
        )
    sizes = cuda_runner.batch_sizes(1, default_max_batch(metadata))
    runner = CudaRunner(OnnxProgram(file), device, metadata.signature, sizes)
    return LoadedModel(runner, metadata, device)


def cuda_session(content: bytes, index: int, stream: int, graphs: bool) -> Any:
    """Open a session on this GPU and stream, and refuse one that fell back to the CPU."""
    if hasattr(onnxruntime, "preload_dlls"):
        with redirect_stdout(io.StringIO()) as printed:
            onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
        export_log.debug("ONNX Runtime: %s", printed.getvalue())
    settings = {
        "device_id": str(index),
        "user_compute_stream": str(stream),
        "use_tf32": "0",
        "enable_cuda_graph": str(int(graphs)),
    }
    try:
        session = onnxruntime.InferenceSession(
            content, session_options(1), providers=[(_PROVIDER, settings)], enable_fallback=False
        )
    except Exception as error:  # its exception classes share no other base
        raise BackendError(f"ONNX Runtime cannot run on cuda:{index}: {error}") from error
    # When the provider fails to start, ONNX Runtime carries on with the CPU and raises nothing.
    if session.get_providers()[0] != _PROVIDER:
        raise BackendError(
            f"ONNX Runtime cannot run on cuda:{index}: its CUDA provider did not start. Check that "
            f"the CUDA and cuDNN that onnxruntime-gpu {onnxruntime.__version__} needs are "
            "installed, as the 'gpu' extra does, and that the driver is new enough for them"
        )
    return session


class OnnxProgram(Program):
    """Runs on our stream, so copies are in order with it and nothing waits on the whole device."""

    backend = "onnxruntime-cuda"

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        # ONNX Runtime keeps CUDA graphs per thread, so one thread of ours makes every call.
        self._thread = ThreadPoolExecutor(1, "duet-export-cuda")

    def dispatch(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the one thread that owns the session's CUDA graphs."""
        try:
            return self._thread.submit(work).result()
        except DuetError:
            raise
        except Exception as error:  # its exception classes share no other base
            raise BackendError(f"ONNX Runtime failed on the GPU: {error}") from error

    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Open the session, and allocate its buffers."""
        self._index, self._signature = gpu.index, signature
        self.addresses = cuda_runner.allocate_buffers(gpu, signature, largest)
        gpu.on_close(self._release)
        content, stream = self._file.content, int(gpu.stream)
        if not (graphs := runtime_version() >= _FIRST_WITH_SOUND_GRAPHS):
            export_log.warning(
                "running without CUDA graphs, which ONNX Runtime replays wrongly before 1.30"
            )
        try:
            self._session = cuda_session(content, gpu.index, stream, graphs)
        except BackendError as error:
            if "graph capture" not in str(error).lower():
                raise
            export_log.warning("running without CUDA graphs: %s", error)
            self._session = cuda_session(content, gpu.index, stream, graphs=False)
        check_signature(self._session, signature, self._file.name)

    def capture(self, size: int) -> Launch:
        """Bind the buffers at one batch size, and run it once."""
        binding = self._session.io_binding()
        for name, shape in self._signature.tensors.items():
            bind = binding.bind_input if name in self._signature.inputs else binding.bind_output
            bind(name, "cuda", self._index, np.float32, (size, *shape), self.addresses[name])
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(size))

        def launch() -> None:
            self._session.run_with_iobinding(binding, options)

        launch()  # the first run under an id captures its graph
        return launch

    def _release(self) -> None:
        self._session = None
        self._thread.shutdown(wait=False)
