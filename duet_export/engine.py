"""A checkpoint or an ONNX file to a TensorRT engine and its metadata."""

import hashlib
import logging
import os
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

from msgspec.structs import replace

from duet_core.data.options import TableOptions
from duet_core.data.windows import Windows
from duet_core.devices import gpu_index
from duet_core.errors import BackendError, ConfigError
from duet_core.files import PathLike, check_writable, staged
from duet_core.imports import naming_extras
from duet_export.conversion import Graph, choose_limits, convert
from duet_export.graph.writer import read_weights
from duet_export.parity.agreement import check_agreement
from duet_export.plan import BuildOptions, build_plan, choose_builder
from duet_export.real_windows import read_windows
from duet_export.runtime.buckets import default_max_batch
from duet_export.runtime.cuda import Gpu
from duet_export.runtime.forecaster import Forecaster
from duet_export.runtime.loading import ModelFile, sidecar_path
from duet_export.runtime.metadata import EngineInfo, Precision

if TYPE_CHECKING:
    from duet_core.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def build_engine(
    model: "Checkpoint | PathLike",
    output: PathLike,
    *,
    precision: Precision | None = None,
    builder: Literal["tensorrt", "rtx"] | None = None,
    min_batch: int = 1,
    opt_batch: int | None = None,
    max_batch: int | None = None,
    workspace_mib: int = 4096,
    timing_cache: PathLike | None = None,
    version_compatible: bool = False,
    hardware_compatible: bool = False,
    device: str | None = None,
    threshold: float | None = None,
    data: Any = None,
    table: TableOptions | None = None,
    max_mse_increase: float | None = None,
    max_rms: float | None = None,
) -> dict[str, Any]:
    """Write a plain plan to `output` and its metadata to `output` + ".json".

    With a GPU the engine must pass its gate first. Without one, TensorRT-RTX still builds, and
    the report's `ran` is False.
    """
    for path in filter(None, (output, sidecar_path(output), timing_cache)):
        check_writable(path, model, data)
    options = BuildOptions(
        choose_builder(builder),
        workspace_mib,
        timing_cache,
        version_compatible,
        hardware_compatible,
    )
    with ExitStack() as stack:
        gpu = _find_gpu(device, options.builder)
        if gpu is not None:
            stack.callback(gpu.close)
        graph = _graph(model, precision, threshold, data, table, max_mse_increase, max_rms)
        config = graph.metadata.model
        opt_batch = min_batch if opt_batch is None else opt_batch
        if max_batch is None:
            max_batch = max(default_max_batch(config, direct=True), opt_batch)
        if gpu is not None:
            stack.enter_context(gpu.current())
        plan, version = build_plan(
            graph.content, config, (min_batch, opt_batch, max_batch), options
        )

    info = EngineInfo(
        builder=options.builder,
        version=version,
        gpu=gpu.name if gpu else None,
        min_batch=min_batch,
        opt_batch=opt_batch,
        max_batch=max_batch,
        version_compatible=version_compatible,
        hardware_compatible=hardware_compatible,
        sha256=hashlib.sha256(plan).hexdigest(),
    )
    sidecar = replace(graph.metadata, engine=info).to_json().encode()
    report = graph.report
    if gpu is not None:
        with Forecaster(ModelFile(str(output), "engine", plan, sidecar), device, None) as engine:
            report = graph.gate(engine)
    with staged(sidecar_path(output), sidecar), staged(output, plan):
        pass  # both are on disk before either replaces anything
    return {
        "output": str(output),
        "bytes": len(plan),
        "precision": graph.metadata.precision,
        "builder": info.builder,
        "version": version,
        "gpu": info.gpu,
        "batch": [min_batch, opt_batch, max_batch],
        "ran": gpu is not None,
    } | report


def _find_gpu(device: str | None, builder: str) -> Gpu | None:
    index = gpu_index(device or "cuda")
    if index is None:
        raise ConfigError("an engine is built for a GPU: --device must be cuda or cuda:N")
    try:
        return Gpu(index)
    except BackendError as error:
        if device is not None:
            raise
        if builder == "tensorrt":
            raise BackendError(
                f"{error}. Full TensorRT builds on its target GPU; --builder rtx needs none"
            ) from error
        log.warning("the engine will be built but not run: %s", error)
        return None


def _graph(
    model: "Checkpoint | PathLike",
    precision: Precision | None,
    threshold: float | None,
    data: Any,
    table: TableOptions | None,
    max_mse_increase: float | None,
    max_rms: float | None,
) -> Graph:
    """The gated graph for TensorRT, which never holds float64."""
    file = ModelFile.read(model) if isinstance(model, str | os.PathLike) else None
    if file is None or file.kind == "checkpoint":
        with naming_extras():
            from duet_export.checkpoints import as_checkpoint
            from duet_export.export import gated_graph
        limits = choose_limits(precision or "fp32", max_mse_increase, max_rms)
        checkpoint = as_checkpoint(file or model).at_threshold(threshold)
        return gated_graph(checkpoint, precision or "fp32", "tensorrt", limits, data, table)
    if file.kind == "engine":
        raise ConfigError(f"{file.name} is an engine already; build from a checkpoint or ONNX file")
    if threshold is not None:
        raise ConfigError("an ONNX file's threshold is fixed; build from the checkpoint instead")

    metadata = file.metadata()
    precision = precision or metadata.precision
    limits = choose_limits(precision, max_mse_increase, max_rms)
    if metadata.distances == "float64":
        raise ConfigError(f"{file.name} needs float64 for its mask, which TensorRT does not have")
    # The ONNX file passed its own gate, so it is what the engine is compared with.
    if metadata.precision == "fp32":
        wanted = replace(metadata, precision=precision, limits=limits)
        real = None if data is None else read_windows(data, table, wanted)
        weights, source = read_weights(file.content), Forecaster(file, "cpu", None)
        graph = convert(weights, metadata, precision, "tensorrt", limits, real, None)
        return graph if limits else _held_to(graph, source, real)

    buildable = metadata.distances == "direct" and (
        metadata.precision == "fp16" or metadata.target == "tensorrt"
    )
    if not buildable or precision != metadata.precision or max_mse_increase or max_rms:
        raise ConfigError(
            f"{file.name} is fixed as {metadata.precision} for {metadata.target}. Build from the "
            "checkpoint or an fp32 ONNX file, or export it again with --for tensorrt"
        )
    real = None if data is None else read_windows(data, table, metadata)
    graph = Graph(file.content, metadata, lambda built: {"self_test": built.self_test()}, {})
    return _held_to(graph, Forecaster(file, "cpu", None), real)


def _held_to(graph: Graph, source: Forecaster, real: Windows | None) -> Graph:
    """`graph`, with a gate that also compares with the ONNX file that it came from."""

    def gate(built: Forecaster) -> dict[str, Any]:
        agreement = check_agreement(built._live(), source._live(), real, graph.metadata)
        return graph.gate(built) | {"agreement": agreement}

    return Graph(graph.content, graph.metadata, gate, gate(Forecaster.load(graph.content)))
