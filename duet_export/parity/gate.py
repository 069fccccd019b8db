"""What a gate is, the figures that one reports, and the checks that every model must pass."""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np

from duet_core.data.arrays import KNOWN
from duet_core.errors import ParityError
from duet_export.backends.runner import LoadedModel
from duet_export.formats.self_test import SelfTestResult
from duet_export.reference import probes

_INVALID_KNOWN_SEED = 4


class BoundaryWindow(TypedDict):
    """A window that passes only with a near-tie decided the other way."""

    window: str
    error: float
    routing_flips: int
    mask_flips: int
    largest_margin: float


class RoundedWindow(TypedDict):
    """A degenerate window on which eager float32 misses the tolerance, and the export does too."""

    window: str
    tolerance_used: float
    eager_tolerance_used: float


class Parity(TypedDict):
    """The figures of the fp32 gate. The errors are those of the windows that needed no excuse."""

    real_windows: int
    synthetic_windows: int
    batch_sizes: list[int]
    oracle: str
    max_error: float  # It leaves out the quantiles in the tails, which the next figure includes.
    tolerance_used: float
    experts: int
    experts_reached: list[int]
    boundary_windows: list[BoundaryWindow]
    rounded_windows: list[RoundedWindow]


class Agreement(TypedDict):
    """The largest distance of a channel from the model that this one was made from."""

    windows: int
    rms: float
    max_rms: float


class Accuracy(Agreement):
    """The figures of the gate for fp16 and int8. Increases are in percent."""

    mse: float
    fp32_mse: float
    mse_increase: float
    max_mse_increase: float
    rms_channel: str
    pinball_increase: NotRequired[float]  # It is held to `max_mse_increase` too.


class GateReport(TypedDict, total=False):
    """The figures of every gate that a model passed."""

    parity: Parity
    accuracy: Accuracy
    agreement: Agreement
    self_test: SelfTestResult


# A gate tests a model before it is written. It returns its figures, or raises ParityError.
Gate = Callable[[LoadedModel], GateReport]


def pass_gate(model: LoadedModel, gate: Gate | None) -> GateReport:
    """Hold `model` to any gate, and then to its self-test."""
    figures = gate(model) if gate else GateReport()
    if model.metadata.table.known:
        _check_invalid_known(model)
    return figures | GateReport(self_test=model.self_test())


def _check_invalid_known(model: LoadedModel) -> None:
    """Require NaN for an invalid known value.

    An optimiser that dropped the graph's check would let a wrong category pass as no category.
    """
    metadata = model.metadata
    inputs = probes.ordinary(metadata, 3, _INVALID_KNOWN_SEED).inputs
    # A model that reads raw windows ignores a past row with a NaN, so its NaN lies in the future.
    row_with_nan = metadata.model.lookback if metadata.model.reads_raw_windows else 0
    inputs[KNOWN][0, row_with_nan, 0] = np.nan
    inputs[KNOWN][1, -1, -1] = -1 if metadata.table.known[-1].categories else np.inf
    with_nan, out_of_range, valid = np.isnan(model.run(inputs).stacked())
    if not (with_nan.all() and out_of_range.all()) or valid.any():
        raise ParityError("an invalid known value must give NaN in its own window, and only there")
