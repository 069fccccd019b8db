"""Folded weights to a gated ONNX graph at any precision. Needs no PyTorch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from msgspec.structs import replace

from duet_core.data.windows import Windows
from duet_core.errors import ConfigError, ParityError
from duet_export.graph.folding import Folded
from duet_export.graph.writer import choose_distances, write_onnx
from duet_export.parity import probes
from duet_export.parity.reduced import check_reduced, divide
from duet_export.runtime.forecaster import Forecaster
from duet_export.runtime.metadata import Limits, Metadata, Precision, Target

if TYPE_CHECKING:
    from duet_export.parity.exact import ExactGate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Graph:
    """An ONNX file's bytes, and the gate that anything built from them must pass."""

    content: bytes
    metadata: Metadata
    gate: Callable[[Forecaster], dict[str, Any]]
    report: dict[str, Any]


def choose_limits(precision: str, mse_increase: float | None, rms: float | None) -> Limits | None:
    if precision not in get_args(Precision):
        raise ConfigError(f"precision must be one of {get_args(Precision)}, got {precision!r}")
    pairs = {"max_mse_increase": mse_increase, "max_rms": rms}
    given = {name: float(value) for name, value in pairs.items() if value is not None}
    if precision == "fp32" and given:
        raise ConfigError("--max-mse-increase and --max-rms are for fp16 and int8; fp32 is fixed")
    if not all(0 < value < np.inf for value in given.values()):
        raise ConfigError("--max-mse-increase and --max-rms must be above 0")
    return None if precision == "fp32" else Limits(**given)


def convert(
    weights: Folded,
    metadata: Metadata,
    precision: Precision,
    target: Target,
    limits: Limits | None,
    real: Windows | None,
    make_gate: "Callable[[], ExactGate] | None",
) -> Graph:
    """Write the graph and pass it through its gate in ONNX Runtime, or raise ParityError."""
    if target not in get_args(Target):
        raise ConfigError(f"--for must be one of {get_args(Target)}, got {target!r}")
    distances = choose_distances(metadata.model.channels, target)
    plain = replace(metadata, target=target, distances=distances)
    wanted = replace(plain, precision=precision, limits=limits)
    windows = None if limits is None else divide(real, wanted)  # fails before the slow part

    exact = make_gate() if make_gate else None
    fp32 = _fp32(weights, plain, exact)
    if windows is None:
        return fp32

    calibration, scored = windows
    wanted = replace(wanted, distances=fp32.metadata.distances)
    # Odd windows widen the ranges a little, so that they are not clipped in production.
    odd = np.stack(list(probes.degenerate(wanted.model, wanted.scaling).values()))
    content = write_onnx(weights, wanted, [*(b.history() for b in calibration.batches()), odd])
    reference = Forecaster.load(fp32.content)

    def gate(candidate: Forecaster) -> dict[str, Any]:
        accuracy = check_reduced(candidate._live(), reference._live(), scored, wanted)
        return {"accuracy": accuracy, "self_test": candidate.self_test()}

    return Graph(content, wanted, gate, fp32.report | gate(Forecaster.load(content)))


def _fp32(weights: Folded, metadata: Metadata, exact: "ExactGate | None") -> Graph:
    def gate(candidate: Forecaster) -> dict[str, Any]:
        parity = {"parity": exact.check(candidate._live())} if exact else {}
        return parity | {"self_test": candidate.self_test()}

    content = write_onnx(weights, metadata)
    try:
        return Graph(content, metadata, gate, gate(Forecaster.load(content)))
    except ParityError as error:
        twins = exact.indistinguishable() if exact else None
        if twins is None or metadata.distances == "float64":
            raise
        if metadata.target == "tensorrt":
            raise ParityError(
                f"{error}. Channels {twins} are too alike for float32 to rank, and TensorRT has "
                "no float64. Leave out the redundant ones, or use ONNX Runtime"
            ) from error
        log.warning(
            "channels %s are too alike for float32 to rank, so the mask is computed in float64, "
            "which is slower. Leaving out the redundant ones avoids that",
            twins,
        )
        return _fp32(weights, replace(metadata, distances="float64"), exact)
