"""An ONNX file in ONNX Runtime on a GPU, with I/O binding and CUDA graphs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnxruntime

from duet_core.errors import BackendError, DuetError
from duet_core.logs import export_log
from duet_export.backends.gpu.cuda import Gpu, Launch
from duet_export.backends.gpu.cuda_runner import (
    CudaRunner,
    Program,
    Result,
    allocate_buffers,
    batch_sizes,
)
from duet_export.backends.onnx_session import (
    CUDA_PROVIDER,
    check_signature,
    cpu_session,
    fixed_batch,
    preload_cuda_libraries,
    runtime_version,
    session_options,
)
from duet_export.backends.runner import LoadedModel
from duet_export.formats.file import ModelFile
from duet_export.formats.signature import Signature
from duet_export.graph.mask_form import default_max_batch

# Earlier releases free the pointers of a batched product while a captured graph still reads them.
_FIRST_WITH_SOUND_GRAPHS = (1, 30)


def load(file: ModelFile, device: str, threads: int) -> LoadedModel:
    """Load an ONNX file on a GPU, and capture a CUDA graph for each batch size."""
    metadata = file.metadata
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        raise BackendError(
            f"cannot use {device}: this ONNX Runtime has no CUDA provider. Uninstall "
            "onnxruntime, then install the 'gpu' extra in place of 'cpu'"
        )
    if metadata.precision == "int8":
        raise BackendError(
            "ONNX Runtime has no GPU kernels that make this int8 graph fast. On a GPU use "
            "fp16, or build an int8 engine with duet-export tensorrt"
        )
    runner = CudaRunner(OnnxProgram(file), device, metadata.signature, _batch_sizes(file))
    return LoadedModel(runner, metadata, device)


def _batch_sizes(file: ModelFile) -> list[int]:
    """Return the sizes to capture. Only an edited file can be fixed to a single one."""
    if file.edited and (size := fixed_batch(cpu_session(file.content, 1, file.name))):
        return [size]
    return batch_sizes(1, default_max_batch(file.metadata))


def cuda_session(content: bytes, index: int, stream: int, graphs: bool) -> Any:
    """Open a session on this GPU and stream, and refuse one that fell back to the CPU."""
    preload_cuda_libraries()
    settings = {
        "device_id": str(index),
        "user_compute_stream": str(stream),
        "use_tf32": "0",
        "enable_cuda_graph": "1" if graphs else "0",
    }
    providers = [(CUDA_PROVIDER, settings)]
    try:
        session = onnxruntime.InferenceSession(
            content, session_options(1), providers=providers, enable_fallback=False
        )
    except Exception as error:  # Its exception classes share no other base.
        raise BackendError(f"ONNX Runtime cannot run on cuda:{index}: {error}") from error
    # When the provider fails to start, ONNX Runtime carries on with the CPU and raises nothing.
    if session.get_providers()[0] != CUDA_PROVIDER:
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
        except Exception as error:  # Its exception classes share no other base.
            raise BackendError(f"ONNX Runtime failed on the GPU: {error}") from error

    def load(self, gpu: Gpu, signature: Signature, largest: int) -> None:
        """Open the session, and allocate its buffers."""
        self._gpu_index = gpu.index
        self._signature = signature
        self.addresses = allocate_buffers(gpu, signature, largest)
        gpu.on_close(self._release)
        self._session = self._open_session(gpu)
        check_signature(self._session, signature, self._file.name)

    def _open_session(self, gpu: Gpu) -> Any:
        """Open a session with CUDA graphs, unless this release or this graph cannot have them."""
        content = self._file.content
        stream = int(gpu.stream)
        graphs = runtime_version() >= _FIRST_WITH_SOUND_GRAPHS
        if not graphs:
            export_log.warning(
                "running without CUDA graphs, which ONNX Runtime replays wrongly before 1.30"
            )
        try:
            return cuda_session(content, gpu.index, stream, graphs)
        except BackendError as error:
            if "graph capture" not in str(error).lower():
                raise
            export_log.warning("running without CUDA graphs: %s", error)
            return cuda_session(content, gpu.index, stream, graphs=False)

    def capture(self, size: int) -> Launch:
        """Bind the buffers at one batch size, and run it once."""
        binding = self._session.io_binding()
        for name, shape in self._signature.tensors.items():
            bind = binding.bind_input if name in self._signature.inputs else binding.bind_output
            bind(name, "cuda", self._gpu_index, np.float32, (size, *shape), self.addresses[name])
        options = onnxruntime.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(size))

        # The first run under an id captures its graph.
        self._session.run_with_iobinding(binding, options)
        # The runner waits for the stream itself. A wait in each replay would count as device time.
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def launch() -> None:
            self._session.run_with_iobinding(binding, options)

        return launch

    def _release(self) -> None:
        self._session = None
        self._thread.shutdown(wait=False)
