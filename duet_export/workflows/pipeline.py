"""The one export pipeline: a source, its folded weights, their graph, and its gate.

ONNX files, engines and C libraries all go through it. Only a checkpoint needs PyTorch.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from msgspec.structs import replace

from duet_core.data.arrays import Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, DataError, ParityError
from duet_core.extras import require_extras
from duet_core.keywords import check_number
from duet_core.logs import export_log
from duet_core.messages import listing, option
from duet_core.table_options import TableKeywords, TableOptions
from duet_core.tables import Source, Table, read_table, windows_in
from duet_export.backends.onnx_session import cpu_session
from duet_export.backends.registry import open_model
from duet_export.formats.file import ModelFile, ModelSource, as_checkpoint
from duet_export.formats.metadata import Limits, Metadata, Precision, Target
from duet_export.graph.folding import fold
from duet_export.graph.mask_form import for_target
from duet_export.graph.quantization import InputStatistics
from duet_export.graph.weights import Weights
from duet_export.graph.writer import read_weights, write_calibration_graph, write_onnx
from duet_export.parity.gate import Gate, GateReport, pass_gate
from duet_export.parity.tolerance import ToleranceGate, split_for_calibration
from duet_export.reference import probes
from duet_export.runtime.bounds import as_levels, check_levels
from duet_export.tracing.envelope import with_other_bounds
from duet_export.workflows.gate_data import options_of_data


class GraphKeywords(TableKeywords, total=False):
    """The keywords that shape a graph and its gate. `export_onnx` says what each does."""

    precision: Precision | None
    threshold: float | None
    level: float | Sequence[float] | None
    data: Source | None
    table: TableOptions | None
    max_mse_increase: float | None
    max_rms: float | None


@dataclass(frozen=True)
class GraphOptions:
    """The checked options of a graph and its gate."""

    target: Target
    precision: Precision | None = None  # With None, it is that of the source.
    threshold: float | None = None
    level: float | Sequence[float] | None = None
    data: Source | None = None
    table: TableOptions | None = None
    max_mse_increase: float | None = None
    max_rms: float | None = None

    @classmethod
    def from_keywords(cls, target: Target, keywords: GraphKeywords) -> "GraphOptions":
        """Parse the keywords of a public function, among which may be the table's options."""
        table_keywords: Any = {
            name: value for name, value in keywords.items() if name in TableKeywords.__annotations__
        }
        data = keywords.get("data")
        return cls(
            target=target,
            precision=keywords.get("precision"),
            threshold=keywords.get("threshold"),
            level=keywords.get("level"),
            data=data,
            table=options_of_data(data, keywords.get("table"), table_keywords),
            max_mse_increase=keywords.get("max_mse_increase"),
            max_rms=keywords.get("max_rms"),
        )

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Precision)):
            raise ConfigError(f"precision must be fp32, fp16 or int8, got {self.precision!r}")
        if self.target not in get_args(Target):
            raise ConfigError(
                f"{option('target', flag='for')} must be one of {listing(get_args(Target))}, "
                f"got {self.target!r}"
            )
        for name, limit in self.given_limits.items():
            check_number(option(name), limit)
            if limit <= 0:
                raise ConfigError(f"{option(name)} must be above 0, got {limit!r}")

    @property
    def is_low_precision(self) -> bool:
        return self.precision in ("fp16", "int8")

    @property
    def given_limits(self) -> dict[str, float]:
        """The limits for a low precision that the user set."""
        limits = {"max_mse_increase": self.max_mse_increase, "max_rms": self.max_rms}
        return {name: limit for name, limit in limits.items() if limit is not None}

    def limits(self) -> Limits | None:
        """Return the limits of a low precision, or None for fp32."""
        if self.is_low_precision:
            return Limits(**{name: float(limit) for name, limit in self.given_limits.items()})
        if self.given_limits:
            raise ConfigError(
                f"{option('max_mse_increase')} and {option('max_rms')} are for fp16 and int8; "
                "fp32 is fixed"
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
        """Read the windows of `data`. A low precision is scored, so it needs their futures too."""
        if self.data is None:
            return None
        return read_windows(self.data, self.table, metadata, with_future=self.is_low_precision)


@dataclass(frozen=True)
class ExportSource:
    """What a graph is written from, and what it is then tested against."""

    # An fp16, int8 or traced file cannot be written again from weights, so it is its bytes.
    weights: Weights | bytes
    metadata: Metadata
    real: Windows | None
    gate: Gate  # It holds a graph of the source's precision to the source.


def open_source(model: ModelSource, options: GraphOptions) -> ExportSource:
    """Open a checkpoint, a fitted forecaster or an ONNX file as the source of a graph."""
    file = ModelFile.read(model)
    if file.kind == "checkpoint" or file.fitted:
        return checkpoint_source(file, options)
    return _onnx_source(file, options)


def checkpoint_source(model: "ModelSource | ModelFile", options: GraphOptions) -> ExportSource:
    """Fold a checkpoint, and set up its gate."""
    with require_extras():
        from duet_export.parity.exact import ExactGate
        from duet_export.reference.self_test import describe
    checkpoint = as_checkpoint(model).at_threshold(options.threshold)
    metadata = options.with_levels(describe(checkpoint))
    real = options.real_windows(metadata) or checkpoint.validation
    return ExportSource(fold(checkpoint), metadata, real, ExactGate(checkpoint, real))


def _onnx_source(file: ModelFile, options: GraphOptions) -> ExportSource:
    """The ONNX file has passed a gate, so it is what an engine is compared with."""
    if file.kind != "onnx":
        what = "an engine already" if file.kind == "engine" else "a compiled library"
        raise ConfigError(f"{file.name} is {what}; build from a checkpoint or ONNX file")
    if options.threshold is not None:
        raise ConfigError("an ONNX file's threshold is fixed; build from the checkpoint instead")
    metadata = options.with_levels(file.metadata)
    weights: Weights | bytes
    if metadata.model.traced:
        weights = _traced_content(file, metadata, options)
    elif metadata.precision == "fp32":
        weights = read_weights(file.content)
    else:
        _check_buildable_as_it_is(file, options)
        weights = file.content
    real = options.real_windows(metadata)
    gate = ToleranceGate(open_model(file), real, scored=False)
    return ExportSource(weights, metadata, real, gate)


def _traced_content(file: ModelFile, metadata: Metadata, options: GraphOptions) -> bytes:
    """Return a traced module's file, with the bounds that `metadata` lists."""
    if options.limits() is not None:
        raise ConfigError(
            f"{file.name} was traced from a PyTorch module, and stays fp32: only in duet-export's "
            f"own DUET is it known which layers can bear {options.precision}. Leave out "
            + option("precision")
        )
    if metadata.levels == file.metadata.levels:
        return file.content
    return with_other_bounds(file.content, metadata)


def _check_buildable_as_it_is(file: ModelFile, options: GraphOptions) -> None:
    """Refuse an fp16 or int8 file that TensorRT cannot take, or that the options would change."""
    metadata = file.metadata
    has_tensorrt_layers = metadata.precision == "fp16" or metadata.target == "tensorrt"
    has_no_float64 = metadata.distances == "direct"
    is_unchanged = (
        options.precision in (None, metadata.precision)
        and not options.given_limits
        and options.with_levels(metadata).levels == metadata.levels
    )
    if not (has_tensorrt_layers and has_no_float64 and is_unchanged):
        raise ConfigError(
            f"{file.name} is fixed as {metadata.precision} for {metadata.target}. Build from the "
            "checkpoint or an fp32 ONNX file, or export it again with "
            + option("target", "tensorrt", flag="for")
        )


@dataclass(frozen=True)
class Graph:
    """An ONNX file that passed its gate, which anything built from it must pass too."""

    content: bytes
    metadata: Metadata
    gate: Gate
    report: GateReport


class LowPrecision(NamedTuple):
    """All that a writer of fp16 or int8 needs, be it of ONNX or of C."""

    fp32: Graph  # This has passed its gate, and the low precision is compared with it.
    metadata: Metadata
    gate: ToleranceGate
    statistics: dict[str, InputStatistics]  # These say what each narrowed layer reads.


def gated_graph(source: ExportSource, options: GraphOptions) -> Graph:
    """Write the graph and pass it through its gate in ONNX Runtime, or raise ParityError."""
    if isinstance(source.weights, bytes):
        return _gated(source.weights, source.metadata, source.gate)
    if options.limits() is None:
        return _fp32_graph(source.weights, for_target(source.metadata, options.target), source.gate)
    low = lowered(source, options)
    if options.precision == "int8" and not low.metadata.model.body:
        export_log.warning(
            "only DUET's body is written in int8, and this model has none, so its file has fp16 "
            "weights in the head and no integer layer"
        )
    content = write_onnx(source.weights, low.metadata, low.statistics)
    graph = _gated(content, low.metadata, low.gate)
    return Graph(content, low.metadata, low.gate, low.fp32.report | graph.report)


def lowered(source: ExportSource, options: GraphOptions) -> LowPrecision:
    """Gate the fp32 graph, and prepare the low precision that the options ask for."""
    assert isinstance(source.weights, dict)

    def at_low_precision(metadata: Metadata) -> Metadata:
        limits = options.limits()
        return replace(metadata, precision=options.precision, limits=limits, in_float64=False)

    metadata = for_target(source.metadata, options.target)
    # Too few windows are refused here, before the slow gate.
    calibration, scored = split_for_calibration(source.real, at_low_precision(metadata))
    fp32 = _fp32_graph(source.weights, metadata, source.gate)
    batches = [batch.inputs() for batch in calibration.batches()]
    # Degenerate windows widen the ranges a little, so that such windows are not clipped in use.
    batches.append(probes.degenerate(metadata).inputs)
    return LowPrecision(
        fp32=fp32,
        metadata=at_low_precision(fp32.metadata),
        gate=ToleranceGate(open_model(fp32.content), scored),
        statistics=_measure_layer_inputs(source.weights, metadata, batches),
    )


def _gated(content: bytes, metadata: Metadata, gate: Gate) -> Graph:
    with open_model(content) as model:
        return Graph(content, metadata, gate, pass_gate(model, gate))


def _fp32_graph(weights: Weights, metadata: Metadata, gate: Gate) -> Graph:
    """Return the usual graph or, where only that passes, a slower and more exact one."""
    try:
        return _gated(write_onnx(weights, metadata), metadata, gate)
    except ParityError:
        for fallback, note in _fallbacks(metadata):
            with suppress(ParityError):  # The first failure is the one to report.
                graph = _gated(write_onnx(weights, fallback), fallback, gate)
                export_log.warning(note)
                return graph
        raise


def _fallbacks(metadata: Metadata) -> Iterator[tuple[Metadata, str]]:
    """Yield the more exact forms of a graph, the fastest first, each with a note for the user."""
    finer = for_target(metadata, metadata.target, finer=True)
    if metadata.model.has_mask and finer != metadata:
        arithmetic = "split float32" if finer.split_distances else "float64"
        note = (
            "some channels are too alike for float32 to rank, so the mask is computed in "
            f"{arithmetic}, which is slower. Leaving out the redundant ones avoids that"
        )
        yield finer, note
    if metadata.target == "onnxruntime":
        note = (
            "float32 rounds some forecasts beyond the tolerance, as it does where a window varies "
            "far more than the table as a whole. So this file computes in float64, which is slower"
        )
        yield replace(finer, in_float64=True), note


def _measure_layer_inputs(
    weights: Weights, metadata: Metadata, batches: Iterable[Tensors]
) -> dict[str, InputStatistics]:
    """Measure what each layer that may be int8 reads, over these batches."""
    content, tensor_of_layer = write_calibration_graph(weights, metadata)
    session = cpu_session(content)
    # Layers that read the same tensor share its statistics, and so its scale.
    statistics = {tensor: InputStatistics() for tensor in tensor_of_layer.values()}
    for batch in batches:
        for tensor, rows in zip(statistics, session.run(list(statistics), batch), strict=True):
            statistics[tensor].add(rows)
    if "experts" in tensor_of_layer:
        # Their input is scaled to this range row by row, so it holds for any window.
        statistics[tensor_of_layer["experts"]].low = -1.0
        statistics[tensor_of_layer["experts"]].high = 1.0
    return {layer: statistics[tensor] for layer, tensor in tensor_of_layer.items()}


def read_windows(
    data: Source, options: TableOptions | None, metadata: Metadata, with_future: bool = False
) -> Windows:
    """Read a table as a model does, and return its windows from early to late."""
    table = read_table(data, options, metadata.table).for_lookback(metadata.model.lookback)
    return all_windows(table, metadata, with_future).interleaved()


def all_windows(table: Table, metadata: Metadata, with_future: bool = False) -> Windows:
    """Return every window of a table, with its future if that is wanted or has known values."""
    config = metadata.model
    horizon = config.horizon if with_future or metadata.table.known else 0
    windows = windows_in(table, config.lookback, horizon, metadata.table.split, "all")
    if not len(windows):
        rows = config.lookback + horizon
        raise DataError(f"{option('data')} has no run of {rows:,} rows to make a window")
    return windows
