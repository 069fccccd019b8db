"""Calibrating a model's bands on windows that it has not learned.

A point model gets conformal intervals (`conformal.py`). A quantile model gets a factor for each of
its own quantiles (`quantile_factors.py`).
"""

import numpy as np

from duet_core.config import ModelConfig
from duet_core.data.bands import LEVELS, Bands, Intervals, QuantileCalibration, windows_needed
from duet_core.data.schema import Scaler
from duet_core.data.windows import Windows
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.scoring.conformal import conformal_intervals
from duet_core.scoring.predictor import Predictor
from duet_core.scoring.quantile_factors import quantile_factors

# The widening is this over the square of the independent windows: 8% at ten, and 2% at twenty. It
# was set on short public tables, whose validation part was often calmer than the rows after it.
_WIDENING_SCALE = 8
# The shortest validation parts would otherwise give bands that are too wide to be of use.
_MOST_WIDENING = 1.5


def calibrate(
    predictor: Predictor, windows: Windows, config: ModelConfig, scaler: Scaler, wider: float = 1
) -> tuple[Intervals | None, QuantileCalibration | None]:
    """Return a point model's intervals, or else the factors of a quantile model's quantiles.

    The predictor must give any quantiles as they were learned, before calibration and any clip.
    Every band is then made so many times `wider`.
    """
    if config.quantiles:
        return None, quantile_factors(predictor, windows, config, wider)
    return conformal_intervals(predictor, windows, scaler, wider), None


def small_sample_widening(independent_windows: float) -> float:
    """Return how much wider a band must be when so few windows without overlap have checked it."""
    return min(1 + _WIDENING_SCALE / independent_windows**2, _MOST_WIDENING)


def note_uncalibrated(bands: Bands, calibration: QuantileCalibration | None) -> None:
    """Say which quantiles, and which channels, there were too few windows to calibrate."""
    config = bands.config
    if config.is_seasonal:
        return  # Its pretrained quantiles are sound without any calibration.
    if bands.intervals is not None:
        absent = [level for level in LEVELS if level not in bands.intervals.levels]
        if absent:
            problem = f"no intervals at {', '.join(map(str, absent))} percent"
            needed = windows_needed(max(absent) / 100)
            _note_too_few_windows(problem, needed, bands.intervals.windows, config.horizon)
        _note_channels_without_intervals(bands.intervals, bands.schema.channels)
    elif calibration is not None:
        needs = {level: windows_needed(level) for level in config.shown_quantiles}
        unmeasured = [level for level, needed in needs.items() if calibration.windows < needed]
        if unmeasured:
            listed = ", ".join(f"{level:g}" for level in unmeasured)
            problem = f"the quantiles {listed} are given as they were learned"
            _note_too_few_windows(problem, max(needs.values()), calibration.windows, config.horizon)


def _note_too_few_windows(problem: str, needed: int, windows: int, horizon: int) -> None:
    log.warning(
        "%s: calibrating all of them needs %d validation rows, and there are %d. Give more rows, "
        "or a larger validation share in %s",
        problem,
        needed + horizon - 1,
        windows + horizon - 1,
        option("split"),
    )


def _note_channels_without_intervals(intervals: Intervals, channels: tuple[str, ...]) -> None:
    """Name each channel once, at the lowest level that it lacks."""
    is_named = np.zeros(len(channels), bool)
    for level in intervals.levels:
        is_lacking = np.isnan(intervals.quantile(level, len(channels))).any(axis=0) & ~is_named
        if is_lacking.any():
            log.warning(
                "%s will have no intervals%s, as too much of the validation part is filled in",
                listing(np.array(channels)[is_lacking]),
                "" if level == intervals.levels[0] else f" at {level:g}% or above",
            )
        is_named |= is_lacking
