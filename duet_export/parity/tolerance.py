"""The gate for fp16, int8 and engines, which holds a model to the one that it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from duet_core.data.arrays import HISTORY, Booleans, Floats, Forecast, Tensors, chunks
from duet_core.data.windows import Windows, touching
from duet_core.errors import DataError, ParityError
from duet_core.messages import option
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import Scorer
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Limits, Metadata
from duet_export.formats.self_test import rms_units, tail_rows
from duet_export.parity.gate import Accuracy, Agreement, GateReport
from duet_export.reference import probes

# With fewer windows, or fewer distinct observed cells, a change of 0.5% in the MSE is chance.
_FEWEST_SCORED = 256
_FEWEST_OUTCOMES = 128
_MOST_SCORED = 4096

# The ranges and the moments of int8's inputs settle within this many windows.
_FEWEST_FOR_CALIBRATION = 32
_MOST_FOR_CALIBRATION = 256

# Beyond the fewest windows, scoring takes this many multiply-adds, and calibration an eighth.
_SCORING_WORK = 2e12
_CALIBRATION_WORK = _SCORING_WORK / 8

# Where nothing is scored, the two models are compared on so many real or synthetic windows.
_REAL_WINDOWS_COMPARED = 64
_SYNTHETIC_WINDOWS_COMPARED = 8
_SYNTHETIC_SEED = 1

# This stands in for a loss of zero in a denominator.
_LEAST_LOSS = 1e-30


def split_for_calibration(windows: Windows | None, metadata: Metadata) -> tuple[Windows, Windows]:
    """Return earlier windows to calibrate int8 on, and later ones to score.

    It raises DataError if there are too few.
    """
    config = metadata.model
    calibrates = metadata.precision == "int8"
    needed = _FEWEST_SCORED + (_FEWEST_FOR_CALIBRATION if calibrates else 0)
    remark = ""
    if windows is not None and (is_reading := _readings(windows)) is not None:
        origins = windows.starts + windows.lookback
        has_outcome = touching(np.asarray(is_reading.any(axis=1)), origins, windows.horizon)
        windows = windows[np.flatnonzero(has_outcome)]
        remark = " Filled cells do not count."
    if windows is None or len(windows) < needed:
        raise DataError(
            f"{metadata.precision} is checked on at least {needed} real windows, and "
            f"{len(windows or ()):,} are at hand.{remark} Pass {option('data')} with at least "
            f"{needed + config.lookback + config.horizon - 1:,} rows"
        )

    first_scored = min(len(windows) // 2, len(windows) - _FEWEST_SCORED) if calibrates else 0
    work = config.channels * config.parameters
    scored_count = int(np.clip(_SCORING_WORK / work, _FEWEST_SCORED, _MOST_SCORED))
    scored = windows[first_scored:].drawn(scored_count)
    futures = replace(scored, starts=scored.starts + scored.lookback, lookback=0).compact()
    outcomes = _readings(futures)
    if outcomes is not None and outcomes.sum() < _FEWEST_OUTCOMES:
        raise DataError(
            f"{metadata.precision} is checked on at least {_FEWEST_OUTCOMES} observed values, and "
            f"{outcomes.sum()} are at hand.{remark} Pass {option('data')} with more"
        )
    affordable = _CALIBRATION_WORK / work
    calibration_count = int(np.clip(affordable, _FEWEST_FOR_CALIBRATION, _MOST_FOR_CALIBRATION))
    return windows[:first_scored].drawn(calibration_count), scored


def _readings(windows: Windows) -> Booleans | None:
    """Mark the cells of the windows' rows that are neither filled nor absent, unless all are so."""
    if windows.observed is not None:
        return windows.observed
    is_absent = np.isnan(windows.values)
    return ~is_absent if is_absent.any() else None


@dataclass(frozen=True)
class ToleranceGate:
    """Requires finite values on degenerate windows, and nearness to `source` on the rest.

    Where the windows are `scored`, the accuracy may not fall either. Without the eager model a
    flipped decision cannot be told from a fault, so the strict tolerance is left to the self-test.
    """

    source: LoadedModel
    windows: Windows | None  # With None, it takes synthetic ones.
    scored: bool = True

    def __call__(self, model: LoadedModel) -> GateReport:
        _check_degenerate_windows(model, self.source)
        limits = model.metadata.limits or Limits()
        if self.scored and self.windows:
            return GateReport(accuracy=self._accuracy(model, self.windows, limits))
        return GateReport(agreement=self._agreement(model, limits))

    def _agreement(self, model: LoadedModel, limits: Limits) -> Agreement:
        inputs: Tensors
        if self.windows:
            inputs = self.windows.drawn(_REAL_WINDOWS_COMPARED).inputs()
        else:
            inputs = probes.ordinary(
                model.metadata, _SYNTHETIC_WINDOWS_COMPARED, _SYNTHETIC_SEED
            ).inputs
        distance = _Distance(model.metadata)
        distance.add(model.checked_run(inputs), self.source.run(inputs))
        rms, _ = distance.worst_channel()
        if rms > limits.max_rms:
            raise ParityError(
                f"a channel is {rms:.4f} RMS from the ONNX file (limit {limits.max_rms:g})"
            )
        return Agreement(windows=distance.windows, rms=rms, max_rms=limits.max_rms)

    def _accuracy(self, model: LoadedModel, windows: Windows, limits: Limits) -> Accuracy:
        metadata = model.metadata
        distance = _Distance(metadata)

        def measure(_batch: Windows, forecasts: Mapping[str, Forecast]) -> None:
            distance.add(forecasts["model"], forecasts["fp32"])

        predictors = {
            "model": TensorPredictor(windows.lookback, model.checked_run),
            "fp32": TensorPredictor(windows.lookback, self.source.run),
        }
        every_channel = list(range(metadata.model.channels))
        scorer = Scorer(windows, metadata.scaling.std, every_channel, ["mse"])
        scores = scorer.score(predictors, each_batch=measure)
        errors = scores["model"]
        fp32_errors = scores["fp32"]
        mse_increase = _increase(errors.loss("mse"), fp32_errors.loss("mse"))
        pinball_increase = _increase(errors.mean_pinball() or 0, fp32_errors.mean_pinball() or 0)
        rms, channel = distance.worst_channel()

        if max(mse_increase, pinball_increase) > limits.max_mse_increase or rms > limits.max_rms:
            changes = f"MSE changes by {mse_increase:+.3f}%"
            if metadata.model.quantiles:
                changes += f" and pinball loss by {pinball_increase:+.3f}%"
            raise ParityError(
                f"{metadata.precision} loses too much accuracy on {distance.windows:,} windows: "
                f"{changes} (limit {limits.max_mse_increase:g}%), and channel {channel!r} is "
                f"{rms:.4f} RMS from fp32 (limit {limits.max_rms:g}). Use a higher precision or, "
                f"if that is acceptable, raise {option('max_mse_increase')} or {option('max_rms')}"
            )
        accuracy = Accuracy(
            mse=errors.loss("mse"),
            fp32_mse=fp32_errors.loss("mse"),
            mse_increase=mse_increase,
            max_mse_increase=limits.max_mse_increase,
            rms_channel=channel,
            windows=distance.windows,
            rms=rms,
            max_rms=limits.max_rms,
        )
        if metadata.model.quantiles:
            accuracy["pinball_increase"] = pinball_increase
        return accuracy


def _increase(loss: float, fp32_loss: float) -> float:
    """Return by how many percent a loss is above fp32's."""
    return 100 * (loss - fp32_loss) / max(fp32_loss, _LEAST_LOSS)


def _check_degenerate_windows(model: LoadedModel, source: LoadedModel) -> None:
    """Require NaN for a channel with no reading, and finite values for every other."""
    degenerate = probes.degenerate(model.metadata)
    precision = model.metadata.precision
    for name, window in zip(degenerate.names, chunks(degenerate.inputs, 1), strict=True):
        if model.metadata.model.traced and not np.isfinite(source.run(window).point).all():
            continue  # The user's own module has no forecast here, as its export has reported.
        (forecast,) = model.checked_run(window).stacked()
        is_dead = np.isnan(window[HISTORY][0]).all(axis=0)
        if not np.isfinite(forecast[:, ~is_dead]).all():
            raise ParityError(f"{precision} gives a value that is not finite on {name}")
        if not np.isnan(forecast[:, is_dead]).all():
            raise ParityError(f"{precision} forecasts a channel that has no reading, on {name}")


class _Distance:
    """Adds up each channel's distance from the source's forecasts.

    The tails are summed apart from the forecast and its usual bands, so that neither can hide an
    error of the other.
    """

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._is_tail = tail_rows(metadata.model)
        self._rows_of_part = [~self._is_tail, self._is_tail]
        self.windows = 0
        self._squares: Floats = np.zeros((len(self._rows_of_part), metadata.model.channels))
        self._counts: Floats = np.zeros_like(self._squares)

    def add(self, forecast: Forecast, of_source: Forecast) -> None:
        """Count in both models' forecasts of a batch."""
        actual = forecast.stacked().astype(np.float64)
        expected = of_source.stacked()
        both_absent = np.isnan(actual) & np.isnan(expected)
        gaps = np.where(both_absent, 0, actual - expected)
        if not np.isfinite(gaps).all():
            raise ParityError(
                f"{self._metadata.precision} gives a value that is not finite on real windows"
            )
        std = self._metadata.scaling.std
        from_median = (expected - _medians(of_source).stacked()) / std
        squares = np.square(gaps / std / rms_units(from_median, self._is_tail))
        for part, rows in enumerate(self._rows_of_part):
            self._squares[part] += squares[:, rows].sum(axis=(0, 1))
            self._counts[part] += (~both_absent[:, rows]).sum(axis=(0, 1))
        self.windows += len(gaps)

    def worst_channel(self) -> tuple[float, str]:
        """Return the largest RMS distance of a channel, and that channel's name."""
        rms = np.sqrt(self._squares / np.maximum(self._counts, 1)).max(axis=0)
        return float(rms.max()), self._metadata.table.channels[rms.argmax()]


def _medians(forecast: Forecast) -> Forecast:
    """Return the forecast with each quantile replaced by the median of its kind."""
    return forecast.widened(np.zeros(()))
