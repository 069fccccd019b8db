"""What a gate is, and the figures that a pass leaves."""

import logging
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from msgspec import UNSET, UnsetType

from duet_core.data.tensors import KNOWN, chunks
from duet_core.errors import ParityError
from duet_core.reports import Report
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata
from duet_export.formats.selftest import SelfTestResult
from duet_export.reference import probes

log = logging.getLogger(__name__)


class BoundaryWindow(Report, frozen=True):
    """A window that passes only with a near-tie decided the other way."""

    window: str
    error: float
    routing_flips: int
    mask_flips: int
    largest_margin: float


class Parity(Report, frozen=True):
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


class Accuracy(Report, frozen=True):
    """The figures of the gate for fp16 and int8."""

    windows: int
    mse: float
    fp32_mse: float
    mse_increase: float
    max_mse_increase: float
    rms: float
    rms_channel: str
    max_rms: float
    pinball_increase: float | UnsetType = UNSET  # held to `max_mse_increase` too


class Agreement(Report, frozen=True):
    """The figures of an engine beside its ONNX file."""

    windows: int
    rms: float
    max_rms: float


class GateReport(Report, frozen=True, kw_only=True):
    """The figures of every gate that a model passed."""

    parity: Parity | UnsetType = UNSET
    accuracy: Accuracy | UnsetType = UNSET
    agreement: Agreement | UnsetType = UNSET
    self_test: SelfTestResult


class Gate(Protocol):
    """A test that a model must pass before it is written."""

    def check(self, model: LoadedModel) -> Parity | Accuracy | Agreement:
        """The figures of a pass, or ParityError."""


def pass_gates(model: LoadedModel, gates: Sequence[Gate]) -> GateReport:
    """Hold `model` to each gate, and then to its own self-test."""
    figures = [gate.check(model) for gate in gates]
    if model.metadata.table.known:
        _check_invalid_known(model)
    return GateReport(
        parity=next((one for one in figures if isinstance(one, Parity)), UNSET),
        accuracy=next((one for one in figures if isinstance(one, Accuracy)), UNSET),
        agreement=next((one for one in figures if isinstance(one, Agreement)), UNSET),
        self_test=model.self_test(),
    )


def _check_invalid_known(model: LoadedModel) -> None:
    """An optimiser that drops the check would let a wrong category pass as no category."""
    inputs = probes.ordinary(model.metadata, 3, seed=4).inputs
    inputs[KNOWN][0, 0, 0] = np.nan
    inputs[KNOWN][1, -1, -1] = -1 if model.metadata.table.known[-1].categories else np.inf
    if np.isnan(model.run(inputs).stacked()).mean((1, 2)).tolist() != [1, 1, 0]:
        raise ParityError("an invalid known value must give NaN in its own window, and only there")


def check_finite(model: LoadedModel) -> None:
    """Raise ParityError if a degenerate window has no finite forecast."""
    odd, precision = probes.degenerate(model.metadata), model.metadata.precision
    for name, window in zip(odd.names, chunks(odd.inputs, 1), strict=True):
        if not np.isfinite(model.checked_run(window).stacked()).all():
            raise ParityError(f"{precision} gives a value that is not finite on {name}")


def note_if_floorless(name: str, metadata: Metadata) -> None:
    """Warn of a file from before distances had a floor."""
    if metadata.distance_floor is None:
        log.warning(
            "%s records no distance floor, so it is held to its own, older rule, under which "
            "rounding can decide the mask on flags and one-hot columns. Export it again from "
            "its checkpoint",
            name,
        )
