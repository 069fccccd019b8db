"""What a gate is, its figures, and the gate that holds a model to the one it was made from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NotRequired, TypedDict

import numpy as np

from duet_core.data.arrays import KNOWN, Floats, Forecast, Tensors, chunks
from duet_core.data.windows import Windows, touching
from duet_core.errors import DataError, ParityError
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import Scorer
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Limits, Metadata, SelfTestResult
from duet_export.reference import probes

MIN_SCORED = 256
_MIN_CALIBRATION, _MAX_CALIBRATION = 32, 256
_MIN_OUTCOMES = 128  # distinct observed cells
_WORK = 2e12  # multiply-adds to spend beyond the minimum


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


def split_for_calibration(windows: Windows | None, metadata: Metadata) -> tuple[Windows, Windows]:
    """Return earlier windows to calibrate int8 on, and later ones to score."""
    calibrates = metadata.precision == "int8"
    needed = MIN_SCORED + _MIN_CALIBRATION * calibrates
    filled = ""
    if windows is not None and windows.observed is not None:
        rows, origins = np.asarray(windows.observed.any(1)), windows.starts + windows.lookback
        windows = windows[np.flatnonzero(touching(rows, origins, windows.horizon))]
        filled = " Filled cells do not count."
    if windows is None or len(windows) < needed:
        config = metadata.model
        raise DataError(
            f"{metadata.precision} is checked on at least {needed} real windows, and "
            f"{len(windows or ()):,} are at hand.{filled} Pass --data with at least "
            f"{needed + config.lookback + config.horizon - 1:,} rows"
        )
    cut = min(len(windows) // 2, len(windows) - MIN_SCORED) * calibrates
    affordable = _WORK / (metadata.model.channels * metadata.model.parameters)
    calibration = int(np.clip(affordable / 8, _MIN_CALIBRATION, _MAX_CALIBRATION))
    scored = int(np.clip(affordable, MIN_SCORED, 4096))
    later = windows[cut:].drawn(scored)
    outcomes = replace(later, starts=later.starts + later.lookback, lookback=0).compact().observed
    if outcomes is not None and outcomes.sum() < _MIN_OUTCOMES:
        raise DataError(
            f"{metadata.precision} is checked on at least {_MIN_OUTCOMES} observed values, and "
            f"{outcomes.sum()} are at hand.{filled} Pass --data with more"
        )
    return windows[:cut].drawn(calibration), later


@dataclass(frozen=True)
class ToleranceGate:
    """Finite on odd windows, and within the RMS limit of `source` on the rest.

    Where the windows are `scored`, the accuracy may not fall either. Without the eager model a
    flipped decision cannot be told from a fault, so the strict tolerance is left to the self-test.
    """

    source: LoadedModel
    windows: Windows | None  # None takes synthetic ones
    scored: bool = True

    def __call__(self, model: LoadedModel) -> GateReport:
        metadata, limits = model.metadata, model.metadata.limits or Limits()
        precision, std = metadata.precision, metadata.scaling.std
        odd = probes.degenerate(metadata)
        for name, window in zip(odd.names, chunks(odd.inputs, 1), strict=True):
            if not np.isfinite(model.checked_run(window).stacked()).all():
                raise ParityError(f"{precision} gives a value that is not finite on {name}")
        squares: list[Floats] = []  # of each window's and channel's distance, in scaled units

        def own_forecast(inputs: Tensors) -> Forecast:
            made = model.checked_run(inputs)
            gaps = made.stacked().astype(np.float64) - self.source.run(inputs).stacked()
            if not np.isfinite(gaps).all():
                raise ParityError(f"{precision} gives a value that is not finite on real windows")
            squares.extend(np.square(gaps / std).mean(1))
            return made

        if self.windows and self.scored:
            scorer = Scorer(self.windows, std, [*range(len(std))], ["mse"])
            runs = own_forecast, self.source.run
            own, fp32 = (scorer.errors(TensorPredictor(self.windows.lookback, run)) for run in runs)
        else:
            real = self.windows and self.windows.drawn(64)
            own_forecast(real.inputs() if real else probes.ordinary(metadata, 8, seed=1).inputs)
        by_channel = np.sqrt(np.mean(squares, 0))
        rms, channel = float(by_channel.max()), metadata.table.channels[by_channel.argmax()]
        if not self.scored and rms > limits.max_rms:
            raise ParityError(
                f"a channel is {rms:.4f} RMS from the ONNX file (limit {limits.max_rms:g})"
            )
        if not self.scored:
            agreement = Agreement(windows=len(squares), rms=rms, max_rms=limits.max_rms)
            return GateReport(agreement=agreement)

        increase = _percent(own.loss("mse"), fp32.loss("mse"))
        of_pinball = _percent(own.mean_pinball() or 0, fp32.mean_pinball() or 0)
        if max(increase, of_pinball) > limits.max_mse_increase or rms > limits.max_rms:
            also = f" and pinball loss by {of_pinball:+.3f}%" if metadata.model.quantiles else ""
            raise ParityError(
                f"{precision} loses too much accuracy on {len(squares):,} windows: MSE changes by "
                f"{increase:+.3f}%{also} (limit {limits.max_mse_increase:g}%), and channel "
                f"{channel!r} is {rms:.4f} RMS from fp32 (limit {limits.max_rms:g}). Use a higher "
                "precision or, if that is acceptable, raise --max-mse-increase or --max-rms"
            )
        accuracy = Accuracy(
            mse=own.loss("mse"),
            fp32_mse=fp32.loss("mse"),
            mse_increase=increase,
            max_mse_increase=limits.max_mse_increase,
            rms_channel=channel,
            windows=len(squares),
            rms=rms,
            max_rms=limits.max_rms,
        )
        if metadata.model.quantiles:
            accuracy["pinball_increase"] = of_pinball
        return GateReport(accuracy=accuracy)


def _percent(own: float, fp32: float) -> float:
    return 100 * (own - fp32) / max(fp32, 1e-30)
