"""The one export pipeline: source -> folded weights -> graph -> gate. It needs no PyTorch."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import get_args

import numpy as np
from msgspec.structs import replace

from duet_core.data.arrays import Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, ParityError
from duet_core.extras import require_extras
from duet_core.keywords import check_number
from duet_core.logs import export_log
from duet_core.table_options import TableOptions
from duet_core.tables import Source, Table, read_table, windows_in
from duet_export.backends.onnx_cpu import cpu_session
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, as_checkpoint
from duet_export.formats.metadata import Limits, Metadata, Precision, Target
from duet_export.graph.folding import fold
from duet_export.graph.mask_form import for_target
from duet_export.graph.precision import InputStatistics
from duet_export.graph.weights import Weights
from duet_export.graph.writer import read_weights, write_calibration_graph, write_onnx
from duet_export.parity import gate as gates
from duet_export.parity.gate import Gate, GateReport, ToleranceGate
from duet_export.reference import probes
from duet_export.runtime.bounds import as_levels, check_levels


@dataclass(frozen=True)
class GraphOptions:
    """The flags that shape a graph and its gate."""

    target: Target
    precision: Precision | None = None  # None is the source's own
    threshold: float | None = None
    level: float | Sequence[float] | None = None
    data: Source | None = None
    table: TableOptions | None = None
    max_mse_increase: float | None = None
    max_rms: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise ConfigError(f"precision must be fp32, fp16 or int8, got {self.precision!r}")
        if self.target not in get_args(Target):
            raise ConfigError(f"--for must be one of {get_args(Target)}, got {self.target!r}")
        check_number("--max-mse-increase", self.max_mse_increase)
        check_number("--max-rms", self.max_rms)
        if not all(0 < value < np.inf for value in self.given_limits.values()):
            raise ConfigError("--max-mse-increase and --max-rms must be above 0")

    @property
    def given_limits(self) -> dict[str, float]:
        """The limits for low precision that the user set."""
        limits = {"max_mse_increase": self.max_mse_increase, "max_rms": self.max_rms}
        return {name: float(value) for name, value in limits.items() if value is not None}

    def limits(self) -> Limits | None:
        """Return the limits of a low precision, or None for fp32."""
        if self.precision in ("fp16", "int8"):
            return Limits(**self.given_limits)
        if self.given_limits:
            raise ConfigError(
                "--max-mse-increase and --max-rms are for fp16 and int8; fp32 is fixed"
            )
        return None

    def with_levels(self, metadata: Metadata) -> Metadata:
        """Return the metadata with the levels whose bounds the graph should give."""
        levels = sorted(set(as_levels(self.level)))
        if not levels:
            return metadata
        check_levels(metadata, levels)
        return replace(metadata, levels=tuple(map(float, levels)))

    def real_windows(self, metadata: Metadata) -> Windows | None:
        if self.data is None:
            return None
        scored = self.precision in ("fp16", "int8")
        return read_windows(self.data, self.table, metadata, with_future=scored)


@dataclass(frozen=True)
class ExportSource:
    """What a graph is written from, and what it is then tested against."""

    weights: Weights | bytes  # or, for an fp16 or int8 file, the finished graph
    metadata: Metadata
    real: Windows | None
    gate: Gate  # holds a graph of the source's own precision to the source


def open_source(model: ModelSource, options: GraphOptions) -> ExportSource:
    file = ModelFile.read(model)
    is_trained = file.kind == "checkpoint" or file.fitted
    return checkpoint_source(file, options) if is_trained else _from_onnx(file, options)


def checkpoint_source(model: "ModelSource | ModelFile", options: GraphOptions) -> ExportSource:
    """Fold a checkpoint, and set up its gate."""
    with require_extras():
        from duet_export.parity.exact import ExactGate
        from duet_export.reference.oracle import describe
    checkpoint = as_checkpoint(model).at_threshold(options.threshold)
    metadata = options.with_levels(describe(checkpoint))
    real = options.real_windows(metadata) or checkpoint.validation
    return ExportSource(fold(checkpoint), metadata, real, ExactGate(checkpoint, real))


def _from_onnx(file: ModelFile, options: GraphOptions) -> ExportSource:
    """The ONNX file passed its own gate, so it is what an engine is compared with."""
    if file.kind != "onnx":
        what = "an engine already" if file.kind == "engine" else "a compiled library"
        raise ConfigError(f"{file.name} is {what}; build from a checkpoint or ONNX file")
    if options.threshold is not None:
        raise ConfigError("an ONNX file's threshold is fixed; build from the checkpoint instead")
    metadata = options.with_levels(file.metadata)
    if metadata.precision != "fp32":
        _check_buildable_as_it_is(file, options)
    real = options.real_windows(metadata)
    weights = read_weights(file.content) if metadata.precision == "fp32" else file.content
    gate = ToleranceGate(open_model(file), real, scored=False)
    return ExportSource(weights, metadata, real, gate)


def _check_buildable_as_it_is(file: ModelFile, options: GraphOptions) -> None:
    metadata = file.metadata
    suits_tensorrt = metadata.precision == "fp16" or metadata.target == "tensorrt"
    unchanged = options.precision in (None, metadata.precision) and not options.given_limits
    unchanged = unchanged and options.with_levels(metadata).levels == metadata.levels
    if not (suits_tensorrt and metadata.distances == "direct" and unchanged):
        raise ConfigError(
            f"{file.name} is fixed as {metadata.precision} for {metadata.target}. Build from the "
            "checkpoint or an fp32 ONNX file, or export it again with --for tensorrt"
        )


@dataclass(frozen=True)
class Graph:
    """An ONNX file that passed its gate, which anything built from it must pass too."""

    content: bytes
    metadata: Metadata
    gate: Gate
    report: GateReport


def gated_graph(source: ExportSource, options: GraphOptions) -> Graph:
    """Write the graph and pass it through its gate in ONNX Runtime, or raise ParityError."""
    if isinstance(source.weights, bytes):
        return _gated(source.weights, source.metadata, source.gate)
    if options.limits() is None:
        return _fp32(source.weights, for_target(source.metadata, options.target), source)
    fp32, wanted, gate, statistics = lowered(source, options)
    content = write_onnx(source.weights, wanted, statistics)
    reduced = _gated(content, wanted, gate)
    return Graph(content, wanted, gate, fp32.report | reduced.report)


def lowered(
    source: ExportSource, options: GraphOptions
) -> tuple[Graph, Metadata, ToleranceGate, dict[str, InputStatistics]]:
    """Return the gated fp32 graph, and a low precision's metadata, gate and layers' inputs."""
    assert isinstance(source.weights, dict)
    plain = for_target(source.metadata, options.target)
    low = {"precision": options.precision, "limits": options.limits()}
    calibration, scored = gates.split_for_calibration(source.real, replace(plain, **low))
    fp32 = _fp32(source.weights, plain, source)
    # Odd windows widen the ranges a little, so that they are not clipped in production.
    batches = [*(one.inputs() for one in calibration.batches()), probes.degenerate(plain).inputs]
    gate = ToleranceGate(open_model(fp32.content), scored)
    return fp32, replace(fp32.metadata, **low), gate, _calibrate(source.weights, plain, batches)


def _gated(content: bytes, metadata: Metadata, gate: Gate) -> Graph:
    with open_model(content) as model:
        return Graph(content, metadata, gate, gates.pass_gate(model, gate))


def _fp32(weights: Weights, metadata: Metadata, source: ExportSource) -> Graph:
    """The graph with the usual mask or, where only that passes, with a finer one."""
    try:
        return _gated(write_onnx(weights, metadata), metadata, source.gate)
    except ParityError:
        finer, fallback = for_target(metadata, metadata.target, finer=True), None
        if finer != metadata and metadata.model.has_mask:
            with suppress(ParityError):  # the first failure is the one to report
                fallback = _gated(write_onnx(weights, finer), finer, source.gate)
        if fallback is None:
            raise
    export_log.warning(
        "some channels are too alike for float32 to rank, so the mask is computed in %s, which is "
        "slower. Leaving out the redundant ones avoids that",
        "split float32" if finer.split_distances else "float64",
    )
    return fallback


def _calibrate(
    weights: Weights, metadata: Metadata, batches: Iterable[Tensors]
) -> dict[str, InputStatistics]:
    """What each int8 layer reads, over these batches."""
    content, tensor_of = write_calibration_graph(weights, metadata)
    session = cpu_session(content)
    seen = {tensor: InputStatistics() for tensor in tensor_of.values()}
    for batch in batches:
        for tensor, rows in zip(seen, session.run(list(seen), batch), strict=True):
            seen[tensor].add(rows)
    if experts := seen.get(tensor_of.get("experts", "")):
        experts.low, experts.high = -1.0, 1.0  # true of any window
    return {layer: seen[tensor] for layer, tensor in tensor_of.items()}


def read_windows(
    data: Source, options: TableOptions | None, metadata: Metadata, with_future: bool = False
) -> Windows:
    table = read_table(data, options, metadata.table).for_lookback(metadata.model.lookback)
    return all_windows(table, metadata, with_future).interleaved()


def all_windows(table: Table, metadata: Metadata, with_future: bool = False) -> Windows:
    """Return every window of a table, with its future if that is needed."""
    config, schema = metadata.model, metadata.table
    horizon = config.horizon if with_future or schema.known else 0
    windows = windows_in(table, config.lookback, horizon, schema.split, "all")
    if not len(windows):
        raise DataError(f"--data has no run of {config.lookback + horizon:,} rows to make a window")
    return windows
