"""A checkpoint or an ONNX file to a TensorRT engine and its metadata."""

import hashlib
from contextlib import ExitStack
from typing import Unpack

from msgspec.structs import replace

from duet_core.devices import gpu_index
from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike, check_writable, command_line, write_model
from duet_core.keywords import public
from duet_core.logs import export_log
from duet_core.messages import option
from duet_export.backends.gpu import trt
from duet_export.backends.gpu.cuda import Gpu
from duet_export.backends.gpu.trt import BatchProfile, BuilderName, BuildOptions
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, sidecar_path
from duet_export.formats.metadata import EngineInfo, Metadata, Precision
from duet_export.graph.mask_form import default_max_batch
from duet_export.parity.gate import GateReport, pass_gate
from duet_export.workflows.pipeline import GraphKeywords, GraphOptions, gated_graph, open_source


class EngineReport(GateReport):
    """The report of `tensorrt`."""

    output: str
    bytes: int
    precision: Precision
    builder: str
    version: str
    gpu: str | None
    batch: list[int]  # These are the smallest, the tuned and the largest size.
    ran: bool  # Without a GPU, the gate's figures are those of the graph in ONNX Runtime.
    trtexec: str  # NVIDIA's tool times the engine with this command.


@public
def build_engine(
    model: ModelSource,
    output: PathLike,
    *,
    builder: BuilderName | None = None,
    min_batch: int = 1,
    opt_batch: int | None = None,
    max_batch: int | None = None,
    workspace_mib: int = 4096,
    timing_cache: PathLike | None = None,
    version_compatible: bool = False,
    hardware_compatible: bool = False,
    device: str | None = None,
    force: bool = False,
    **keywords: Unpack[GraphKeywords],
) -> EngineReport:
    """Build a TensorRT engine, whose tensors have the names and shapes of the ONNX file's.

    With a GPU the engine must pass its gate first. Without one, TensorRT-RTX still builds, and
    the report's `ran` is False.

    Args:
        model: A checkpoint, an fp32 ONNX file, or an ONNX file that was exported for TensorRT.
        output: The plain plan to write. Its metadata goes to `output` + ".json".
        builder: "tensorrt" or "rtx". The default is the first of them that is installed.
        min_batch: The smallest batch that the engine takes. Smaller ones are padded.
        opt_batch: The batch that its kernels are chosen for. The default is the smallest.
        max_batch: The largest batch, by default up to 64. Larger ones are split.
        workspace_mib: The most memory that TensorRT may use within a layer.
        timing_cache: A file that keeps kernels' timings from one build to the next.
        version_compatible: Whether later releases of TensorRT can load the engine.
        hardware_compatible: Whether any GPU from Ampere on can load it.
        device: "cuda" or "cuda:N". If one is named, it must be there.
        force: Whether to replace a file that is no engine of ours.
        **keywords: Those of `export_onnx`, such as `precision`, `level` and `data`.

    Raises:
        ParityError: The graph or the engine failed its gate. Nothing was written.
        BackendError: TensorRT or the GPU is missing, or the build failed.
        ConfigError: An argument is wrong, or does not suit this builder or this file.
        ModelFileError: `model` cannot be read.
        OutputError: A file cannot be written.
    """
    graph_options = GraphOptions.from_keywords("tensorrt", keywords)
    build_options = BuildOptions(
        builder=trt.choose_builder(builder),
        workspace_mib=workspace_mib,
        timing_cache=timing_cache,
        version_compatible=version_compatible,
        hardware_compatible=hardware_compatible,
    )
    data = graph_options.data
    check_writable(output, model, data, kind="engine", force=force)
    check_writable(sidecar_path(output), model, data, kind="engine's metadata", force=force)
    if timing_cache is not None:
        check_writable(timing_cache, model, data)

    with ExitStack() as stack:
        gpu = _find_gpu(device, build_options.builder, stack)
        graph = gated_graph(open_source(model, graph_options), graph_options)
        batches = _batch_profile(graph.metadata, min_batch, opt_batch, max_batch)
        if gpu is not None:
            # TensorRT builds for the thread's current GPU.
            stack.enter_context(gpu.current())
        signature = graph.metadata.signature
        plan, version = trt.build_plan(graph.content, signature, batches, build_options)
    if build_options.builder == "rtx" and graph.metadata.precision == "int8":
        export_log.warning(
            "TensorRT-RTX lists int8 products as weight-only, so this engine may be no faster than "
            "fp16. Compare them with duet-export bench --all --device cuda"
        )

    info = EngineInfo(
        builder=build_options.builder,
        version=version,
        gpu=gpu.name if gpu else None,
        min_batch=batches.smallest,
        opt_batch=batches.tuned,
        max_batch=batches.largest,
        version_compatible=version_compatible,
        hardware_compatible=hardware_compatible,
        sha256=hashlib.sha256(plan).hexdigest(),
    )
    sidecar = replace(graph.metadata, engine=info).to_file()
    figures = graph.report
    if gpu is not None:
        with open_model(ModelFile("engine", plan, sidecar=sidecar), device) as engine:
            figures = pass_gate(engine, graph.gate)
    write_model(output, plan, beside={sidecar_path(output): sidecar})
    return EngineReport(
        output=str(output),
        bytes=len(plan),
        precision=graph.metadata.precision,
        builder=info.builder,
        version=version,
        gpu=info.gpu,
        batch=list(batches),
        ran=gpu is not None,
        trtexec=_timing_command(output, graph.metadata, info),
        **figures,
    )


def _find_gpu(device: str | None, builder: BuilderName, stack: ExitStack) -> Gpu | None:
    """Open the GPU until `stack` closes. None means that TensorRT-RTX will build without one."""
    if gpu_index(device or "cuda") is None:
        raise ConfigError(
            f"an engine is built for a GPU: {option('device')} must be cuda or cuda:N"
        )
    try:
        gpu = Gpu(device or "cuda")
    except BackendError as error:
        if device is not None:
            raise
        if builder == "tensorrt":
            raise BackendError(
                f"{error}. Full TensorRT builds on its target GPU; {option('builder', 'rtx')} "
                "needs none"
            ) from error
        export_log.warning("the engine will be built but not run: %s", error)
        return None
    stack.callback(gpu.close)
    if builder == "rtx":
        trt.check_rtx_runs_on(gpu.name, gpu.compute_capability)
    return gpu


def _batch_profile(
    metadata: Metadata, min_batch: int, opt_batch: int | None, max_batch: int | None
) -> BatchProfile:
    tuned = min_batch if opt_batch is None else opt_batch
    largest = max(default_max_batch(metadata), tuned) if max_batch is None else max_batch
    return BatchProfile(min_batch, tuned, largest)


def _timing_command(output: PathLike, metadata: Metadata, info: EngineInfo) -> str:
    """Return how NVIDIA's tool times this engine, at the batch that it was tuned for."""
    shapes = []
    for name, shape in metadata.signature.inputs.items():
        sizes = "x".join(str(size) for size in (info.opt_batch, *shape))
        shapes.append(f"{name}:{sizes}")
    tool = "tensorrt_rtx" if info.builder == "rtx" else "trtexec"
    words = [tool, f"--loadEngine={output}", f"--shapes={','.join(shapes)}"]
    # From TensorRT 11 on, the tool uses a CUDA graph unasked.
    if info.builder == "rtx" or info.version.startswith("10."):
        words.append("--useCudaGraph")
    return command_line(words)
