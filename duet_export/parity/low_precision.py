"""The gate for fp16 and int8: accuracy on real windows that calibration did not see."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from msgspec import UNSET

from duet_core.data.arrays import Booleans, Floats
from duet_core.data.forecast import Forecast
from duet_core.data.windows import Windows, touching
from duet_core.errors import DataError, ParityError
from duet_core.scoring.predictor import TensorPredictor
from duet_core.scoring.scorer import Errors, Scorer
from duet_export.backends.runner import LoadedModel
from duet_export.formats.metadata import Metadata
from duet_export.parity.gate import Accuracy, check_finite

MIN_SCORED = 256
_MIN_CALIBRATION, _MAX_CALIBRATION = 32, 256
_MIN_OUTCOMES = 128  # distinct observed cells
_WORK = 2e12  # multiply-adds to spend beyond the minimum


def split_for_calibration(windows: Windows | None, metadata: Metadata) -> tuple[Windows, Windows]:
    """Return earlier windows to calibrate int8 on, and later ones to score."""
    calibrates = metadata.precision == "int8"
    needed = MIN_SCORED + _MIN_CALIBRATION * calibrates
    filled = ""
    if windows is not None and windows.observed is not None:
        windows = windows[np.flatnonzero(_with_an_outcome(windows, windows.observed))]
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
    later = windows[cut:].spread_out(scored)
    outcomes = replace(later, starts=later.starts + later.lookback, lookback=0).compact().observed
    if outcomes is not None and outcomes.sum() < _MIN_OUTCOMES:
        raise DataError(
            f"{metadata.precision} is checked on at least {_MIN_OUTCOMES} observed values, and "
            f"{outcomes.sum()} are at hand.{filled} Pass --data with more"
        )
    return windows[:cut].spread_out(calibration), later


def _with_an_outcome(windows: Windows, observed: Booleans) -> Booleans:
    rows = np.asarray(observed.any(1))
    return touching(rows, windows.starts + windows.lookback, windows.horizon)


@dataclass(frozen=True)
class LowPrecisionGate:
    """Holds an fp16 or int8 model to the accuracy of its fp32 form."""

    fp32: LoadedModel
    windows: Windows

    def check(self, model: LoadedModel) -> Accuracy:
        """Return the figures of a pass, or raise ParityError."""
        metadata, limits = model.metadata, model.metadata.limits
        assert limits is not None
        check_finite(model)
        own, fp32, squared_distances = self._errors(model)
        mse, fp32_mse = own.loss("mse"), fp32.loss("mse")
        increase = _percent(mse, fp32_mse)
        of_pinball = _percent(own.mean_pinball() or 0, fp32.mean_pinball() or 0)
        rms = float(np.sqrt(squared_distances.max()))
        channel = metadata.table.channels[squared_distances.argmax()]
        if max(increase, of_pinball) > limits.max_mse_increase or rms > limits.max_rms:
            also = f" and pinball loss by {of_pinball:+.3f}%" if metadata.model.quantiles else ""
            raise ParityError(
                f"{metadata.precision} loses too much accuracy on {len(self.windows):,} windows: "
                f"MSE changes by {increase:+.3f}%{also} (limit {limits.max_mse_increase:g}%), and "
                f"channel {channel!r} is {rms:.4f} RMS from fp32 (limit {limits.max_rms:g}). Use a "
                "higher precision or, if that is acceptable, raise --max-mse-increase or --max-rms"
            )
        return Accuracy(
            windows=len(self.windows),
            mse=mse,
            fp32_mse=fp32_mse,
            mse_increase=increase,
            max_mse_increase=limits.max_mse_increase,
            rms=rms,
            rms_channel=channel,
            max_rms=limits.max_rms,
            pinball_increase=of_pinball if metadata.model.quantiles else UNSET,
        )

    def _errors(self, model: LoadedModel) -> tuple[Errors, Errors, Floats]:
        """Both models' errors, and each channel's scaled mean squared distance between them."""
        std, lookback = model.metadata.scaling.std, self.windows.lookback
        distances = np.zeros(len(std))

        def add_distances(_: Windows, made: Mapping[str, Forecast]) -> None:
            actual = made["own"].stacked().astype(np.float64)
            if not np.isfinite(actual).all():
                raise ParityError(
                    f"{model.metadata.precision} gives a value that is not finite on real windows"
                )
            distances[:] += np.square((actual - made["fp32"].stacked()) / std).sum((0, 1))

        predictors = {
            "own": TensorPredictor(lookback, model.checked_run),
            "fp32": TensorPredictor(lookback, self.fp32.run),
        }
        scorer = Scorer(self.windows, std, [*range(len(std))], ["mse"])
        own, fp32 = scorer.score(predictors, each_batch=add_distances).values()
        steps = len(self.windows) * self.windows.horizon * model.metadata.model.arrays
        return own, fp32, distances / steps


def _percent(own: float, fp32: float) -> float:
    return 100 * (own - fp32) / max(fp32, 1e-30)
