"""A checkpoint or an ONNX file to a TensorRT engine and its metadata."""

import hashlib
from contextlib import ExitStack
from typing import Any, Literal

from msgspec.structs import replace

from duet_core.devices import gpu_index
from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike, check_writable, command_line, staged, write_whole
from duet_core.logs import export_log
from duet_export.backends.gpu import trt
from duet_export.backends.gpu.cuda import Gpu
from duet_export.backends.gpu.trt import BatchProfile, BuildOptions
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, sidecar_path
from duet_export.formats.metadata import EngineInfo, Metadata, Precision
from duet_export.graph.mask_form import default_max_batch
from duet_export.parity.gate import GateReport, pass_gate
from duet_export.workflows.pipeline import GraphOptions, gated_graph, open_source


class EngineReport(GateReport):
    """The report of `tensorrt`."""

    output: str
    bytes: int
    precision: Precision
    builder: str
    version: str
    gpu: str | None
    batch: list[int]
    ran: bool
    trtexec: str


def build_engine(
    model: ModelSource,
    output: PathLike,
    *,
    builder: Literal["tensorrt", "rtx"] | None = None,
    min_batch: int = 1,
    opt_batch: int | None = None,
    max_batch: int | None = None,
    workspace_mib: int = 4096,
    timing_cache: PathLike | None = None,
    version_compatible: bool = False,
    hardware_compatible: bool = False,
    device: str | None = None,
    force: bool = False,
    **keywords: Any,
) -> EngineReport:
    """Write a plain plan to `output` and its metadata to `output` + ".json".

    With a GPU the engine must pass its gate first. Without one, TensorRT-RTX still builds, and
    the report's `ran` is False. The other keywords are those of `export_onnx`.
    """
    wanted, data = GraphOptions("tensorrt", **keywords), keywords.get("data")
    compatible = version_compatible, hardware_compatible
    build = BuildOptions(trt.choose_builder(builder), workspace_mib, timing_cache, *compatible)
    check_writable(output, model, data, kind="engine", force=force)
    check_writable(sidecar_path(output), model, data, kind="engine's metadata", force=force)
    if timing_cache is not None:
        check_writable(timing_cache, model, data)
    with ExitStack() as stack:
        gpu = _find_gpu(device, build.builder)
        if gpu is not None:
            stack.callback(gpu.close)
            if build.builder == "rtx":
                trt.check_rtx_runs_on(gpu.name, gpu.compute_capability)
        graph = gated_graph(open_source(model, wanted), wanted)
        tuned = min_batch if opt_batch is None else opt_batch
        largest = max(default_max_batch(graph.metadata), tuned) if max_batch is None else max_batch
        batches = BatchProfile(min_batch, tuned, largest)
        if gpu is not None:
            stack.enter_context(gpu.current())
        plan, version = trt.build_plan(graph.content, graph.metadata.signature, batches, build)

    if build.builder == "rtx" and graph.metadata.precision == "int8":
        export_log.warning(
            "TensorRT-RTX lists int8 products as weight-only, so this engine may be no faster than "
            "fp16. Compare them with duet-export bench --all --device cuda"
        )
    info = EngineInfo(
        builder=build.builder,
        version=version,
        gpu=gpu.name if gpu else None,
        min_batch=batches.smallest,
        opt_batch=batches.tuned,
        max_batch=batches.largest,
        version_compatible=build.version_compatible,
        hardware_compatible=build.hardware_compatible,
        sha256=hashlib.sha256(plan).hexdigest(),
    )
    sidecar = replace(graph.metadata, engine=info).to_file()
    figures = graph.report
    if gpu is not None:
        with open_model(ModelFile("engine", plan, sidecar=sidecar), device) as engine:
            figures = pass_gate(engine, graph.gate)
    with staged(sidecar_path(output), sidecar):  # both are on disk before either replaces anything
        write_whole(output, plan)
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


def _timing_command(output: PathLike, metadata: Metadata, info: EngineInfo) -> str:
    """How NVIDIA's own tool times this engine, at the batch that it was tuned for."""
    shapes = ",".join(
        f"{name}:{'x'.join(map(str, (info.opt_batch, *shape)))}"
        for name, shape in metadata.signature.inputs.items()
    )
    tool = "tensorrt_rtx" if info.builder == "rtx" else "trtexec"
    has_flag = info.builder == "rtx" or info.version.startswith("10.")  # 11 uses graphs unasked
    flags = [f"--loadEngine={output}", f"--shapes={shapes}", *["--useCudaGraph"] * has_flag]
    return command_line([tool, *flags])


def _find_gpu(device: str | None, builder: str) -> Gpu | None:
    if gpu_index(device or "cuda") is None:
        raise ConfigError("an engine is built for a GPU: --device must be cuda or cuda:N")
    try:
        return Gpu(device or "cuda")
    except BackendError as error:
        if device is not None:
            raise
        if builder == "tensorrt":
            raise BackendError(
                f"{error}. Full TensorRT builds on its target GPU; --builder rtx needs none"
            ) from error
        export_log.warning("the engine will be built but not run: %s", error)
        return None
