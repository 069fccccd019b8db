"""The one export pipeline: source -> folded weights -> graph -> gate. Needs no PyTorch."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from duet_core.data.tensors import Tensors
from duet_core.data.windows import Windows
from duet_core.errors import ParityError
from duet_export.backends.registry import open_model
from duet_export.backends.sessions import cpu_session
from duet_export.formats.metadata import Metadata
from duet_export.graph.mask_form import for_target
from duet_export.graph.quantization import InputStatistics
from duet_export.graph.weights import Folded
from duet_export.graph.writer import write_calibration_graph, write_onnx
from duet_export.parity.gate import Gate, GateReport, pass_gates
from duet_export.parity.low_precision import LowPrecisionGate, split_for_calibration
from duet_export.parity.near_duplicates import indistinguishable
from duet_export.reference import probes
from duet_export.workflows import latency
from duet_export.workflows.export.sources import ExportSource, GraphOptions

log = logging.getLogger(__name__)

_TIMING_SECONDS = 0.04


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
    plain = for_target(source.metadata, options.target)
    limits = options.limits()
    if limits is None:
        return _fp32(source.weights, plain, source)

    wanted = replace(plain, precision=options.precision, limits=limits)
    calibration, scored = split_for_calibration(source.real, wanted)  # fails before the slow part
    fp32 = _fp32(source.weights, plain, source)
    wanted = replace(fp32.metadata, precision=wanted.precision, limits=limits)
    statistics = None
    if wanted.precision == "int8":
        # Odd windows widen the ranges a little, so that they are not clipped in production.
        batches = [
            *(one.inputs() for one in calibration.batches()),
            probes.degenerate(wanted).inputs,
        ]
        statistics = _calibrate(source.weights, wanted, batches)
    content = write_onnx(source.weights, wanted, statistics)
    reduced = _gated(content, wanted, LowPrecisionGate(open_model(fp32.content), scored))
    if wanted.precision == "int8" and wanted.target == "onnxruntime":
        _note_if_slower(content, fp32.content, scored)
    report = replace(reduced.report, parity=fp32.report.parity)
    return Graph(content, wanted, reduced.gate, report)


def _note_if_slower(int8: bytes, fp32: bytes, windows: Windows) -> None:
    """Small models, and CPUs without integer dot products, gain nothing from int8."""
    with open_model(int8) as reduced, open_model(fp32) as full:
        slower = []
        for batch in (1, 64) if full.metadata.model.channels < 100 else (1,):
            inputs = windows.exactly(batch).inputs()
            calls = [partial(one.run, inputs) for one in (reduced, full)]
            own, other = latency.median_ms(calls, _TIMING_SECONDS, 2)
            if own > other:
                slower.append(f"{own / other:.2f} times as long at batch {batch}")
    if slower:
        log.warning("int8 is slower than fp32 on this machine: it takes %s", " and ".join(slower))


def _gated(content: bytes, metadata: Metadata, gate: Gate) -> Graph:
    with open_model(content) as model:
        return Graph(content, metadata, gate, pass_gates(model, [gate]))


def _fp32(weights: Folded, metadata: Metadata, source: ExportSource) -> Graph:
    """The graph with the usual mask or, where only that passes, with a finer one."""
    try:
        return _gated(write_onnx(weights, metadata), metadata, source.gate)
    except ParityError:
        finer, fallback = for_target(metadata, metadata.target, finer=True), None
        if finer != metadata and metadata.model.channels > 1:
            with suppress(ParityError):  # the first failure is the one to report
                fallback = _gated(write_onnx(weights, finer), finer, source.gate)
        if fallback is None:
            raise
    alike = indistinguishable(source.real, metadata) if source.real else None
    log.warning(
        "%s too alike for float32 to rank, so the mask is computed in %s, which is slower. "
        "Leaving out the redundant ones avoids that",
        f"channels {alike} are" if alike else "some channels are",
        "split float32" if finer.split_distances else "float64",
    )
    return fallback


def _calibrate(
    weights: Folded, metadata: Metadata, batches: Iterable[Tensors]
) -> dict[str, InputStatistics]:
    """What each int8 layer reads, over these batches."""
    content, tensor_of = write_calibration_graph(weights, metadata)
    session = cpu_session(content)
    seen = {tensor: InputStatistics() for tensor in tensor_of.values()}
    for batch in batches:
        for tensor, rows in zip(seen, session.run(list(seen), batch), strict=True):
            seen[tensor].add(rows)
    experts = seen[tensor_of["experts"]]
    experts.low, experts.high = -1.0, 1.0  # true of any window
    return {layer: seen[tensor] for layer, tensor in tensor_of.items()}
