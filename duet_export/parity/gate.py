"""What a gate is, and the figures that a pass leaves."""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np

from duet_core.data.arrays import KNOWN
from duet_core.errors import ParityError
from duet_export.backends.runner import LoadedModel
from duet_export.formats.selftest import SelfTestResult
from duet_export.reference import probes


class BoundaryWindow(TypedDict):
    """A window that passes only with a near-tie decided the other way."""

    window: str
    error: float
    routing_flips: int
    mask_flips: int
    largest_margin: float


class Parity(TypedDict):
    """The figures of the fp32 gate."""

    real_windows: int
    synthetic_windows: int
    batch_sizes: list[int]
    oracle: str
    max_error: float
    tolerance_used: float
    experts: int
    experts_reached: list[int]
    boundary_windows: list[BoundaryWindow]


class Agreement(TypedDict):
    """The largest distance of a channel from the model that this one was made from."""

    windows: int
    rms: float
    max_rms: float


class Accuracy(Agreement):
    """The figures of the gate for fp16 and int8."""

    mse: float
    fp32_mse: float
    mse_increase: float
    max_mse_increase: float
    rms_channel: str
    pinball_increase: NotRequired[float]  # held to `max_mse_increase` too


class GateReport(TypedDict, total=False):
    """The figures of every gate that a model passed."""

    parity: Parity
    accuracy: Accuracy
    agreement: Agreement
    self_test: SelfTestResult


# A test that a model must pass before it is written. It returns its figures, or raises ParityError.
Gate = Callable[[LoadedModel], GateReport]


def pass_gate(model: LoadedModel, gate: Gate | None) -> GateReport:
    """Hold `model` to any gate, and then to its own self-test."""
    figures = gate(model) if gate else GateReport()
    if model.metadata.table.known:
        _check_invalid_known(model)
    return figures | GateReport(self_test=model.self_test())


def _check_invalid_known(model: LoadedModel) -> None:
    """An optimiser that drops the check would let a wrong category pass as no category."""
    inputs = probes.ordinary(model.metadata, 3, seed=4).inputs
    inputs[KNOWN][0, 0, 0] = np.nan
    inputs[KNOWN][1, -1, -1] = -1 if model.metadata.table.known[-1].categories else np.inf
    if np.isnan(model.run(inputs).stacked()).mean((1, 2)).tolist() != [1, 1, 0]:
        raise ParityError("an invalid known value must give NaN in its own window, and only there")
