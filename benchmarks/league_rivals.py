"""The league's rivals. Each learns from a task's training rows, and returns its entrant.

An entrant takes origins, and gives `[origins, quantiles, horizon, channels]`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from benchmarks.league_tasks import QUANTILES, Task
from duet_core.data.windows import Windows

# An origin is the number of a series, and the first row to forecast.
Origins = Sequence[tuple[int, int]]
Entrant = Callable[[Origins], np.ndarray]

# Chronos-2, ETS and Theta read so many rows of history.
_CONTEXT = 1024
# Multiplicative models diverge on a series that comes nearer to zero than this share of its mean.
_CLEAR_OF_ZERO = 0.02


def seasonal_naive(task: Task) -> Entrant:
    """Repeat the last season, with the quantiles of past seasonal changes."""
    season = task.season
    steps = np.arange(task.horizon)
    # The changes of successive seasons add up, as the steps of a random walk do.
    growth = np.sqrt(1 + steps // season)[:, None]

    def from_past(past: np.ndarray) -> np.ndarray:
        changes = np.quantile(past[season:] - past[:-season], QUANTILES, axis=0)[:, None]
        median_change = changes[QUANTILES.index(0.5)]
        return past[steps % season - season] + growth * (changes - median_change)

    def forecast(origins: Origins) -> np.ndarray:
        return np.stack([from_past(task.values[series][:row]) for series, row in origins])

    return forecast


def ets_theta(task: Task) -> Entrant:
    """Average statsforecast's AutoETS and AutoTheta, which are fitted to each series once."""
    from statsforecast.models import AutoETS, AutoTheta

    def history(series: int, row: int, channel: int) -> np.ndarray:
        # Whole seasons are dropped, since a fitted model's first seasonal states are fixed.
        first_row = max(row - _CONTEXT, 0) // task.season * task.season
        return task.values[series][first_row:row, channel]

    @cache
    def fitted(series: int, channel: int, is_positive: bool) -> list:
        past = history(series, task.test_starts[series], channel)
        ets = AutoETS(task.season, model="ZZZ" if is_positive else "AZA")
        decomposition = "multiplicative" if is_positive else "additive"
        theta = AutoTheta(task.season, decomposition_type=decomposition)
        return [ets.fit(past), theta.fit(past)]

    def of_channel(series: int, row: int, channel: int) -> np.ndarray:
        past = history(series, row, channel)
        models = fitted(series, channel, past.min() > _CLEAR_OF_ZERO * past.mean())
        forecasts = [model.forward(past, task.horizon, level=[80]) for model in models]
        return np.mean([[made["lo-80"], made["mean"], made["hi-80"]] for made in forecasts], axis=0)

    def of_origin(series: int, row: int) -> np.ndarray:
        channels = range(len(task.channels))
        return np.stack([of_channel(series, row, channel) for channel in channels], axis=-1)

    return lambda origins: np.stack([of_origin(series, row) for series, row in origins])


def chronos_2(task: Task) -> Entrant:
    """Run amazon/chronos-2 with no training. It reads the known columns, and all channels."""
    from chronos import Chronos2Pipeline

    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2")

    def inputs(series: int, row: int) -> dict:
        past = slice(max(row - _CONTEXT, 0), row)
        ahead = slice(row, row + task.horizon)
        columns = {name: _as_array(task.series[series][name]) for name in task.known}
        return {
            "target": task.values[series][past].T,
            "past_covariates": {name: column[past] for name, column in columns.items()},
            "future_covariates": {name: column[ahead] for name, column in columns.items()},
        }

    def forecast(origins: Origins) -> np.ndarray:
        given = [inputs(series, row) for series, row in origins]
        quantiles, _ = pipeline.predict_quantiles(given, task.horizon, list(QUANTILES))
        # Each origin's forecast comes as [channels, horizon, quantiles].
        return np.stack(quantiles).transpose(0, 3, 2, 1)

    return forecast


def _as_array(column: pd.Series) -> np.ndarray:
    return column.to_numpy(float if is_numeric_dtype(column) else str)


def lightgbm(task: Task) -> Entrant:
    """Fit a booster for each quantile, with settings chosen on the last fifth of training.

    Each series is in units of its own seasonal naive error, as the league's scores are.
    """
    from benchmarks.boosting import tuned_quantiles

    season = task.season
    pasts = [values[:start] for values, start in zip(task.values, task.test_starts, strict=True)]
    units = np.stack([np.abs(past[season:] - past[:-season]).mean(axis=0) for past in pasts])
    units[units == 0] = 1
    # All series lie in one block of rows, each from its offset on.
    rows = np.concatenate([values / unit for values, unit in zip(task.values, units, strict=True)])
    offsets = np.cumsum([0, *map(len, task.values[:-1])])
    no_windows = Windows(rows, np.zeros(0, int), task.lags, task.horizon, known=_covariates(task))

    def windows_at(starts: Sequence[np.ndarray]) -> Windows:
        return replace(no_windows, starts=np.concatenate(starts))

    all_starts = []
    training_starts = []
    validation_starts = []
    for offset, past in zip(offsets, pasts, strict=True):
        starts = offset + np.arange(max(len(past) - task.lags - task.horizon + 1, 0))
        held_out = max(len(past) // 5 - task.horizon, 0) + 1
        # No training window's future may reach into a held-out one's.
        learned = max(len(starts) - held_out - task.horizon + 1, 0)
        all_starts.append(starts)
        training_starts.append(starts[:learned])
        validation_starts.append(starts[-held_out:])
    boosters = tuned_quantiles(
        training=windows_at(training_starts),
        validation=windows_at(validation_starts),
        everything=windows_at(all_starts),
        season=season,
        quantiles=QUANTILES,
    )

    def forecast(origins: Origins) -> np.ndarray:
        series, first_rows = np.array(origins).T
        inputs = windows_at([offsets[series] + first_rows - task.lags]).inputs()
        # Boosters that are fitted apart may cross, so their forecasts are sorted.
        quantiles = np.sort([booster.predict(**inputs) for booster in boosters], axis=0)
        return quantiles.swapaxes(0, 1) * units[series, None, None]

    return forecast


def _covariates(task: Task) -> np.ndarray:
    """Return the calendar and the known columns of every row, with text as codes."""
    frame = pd.concat(task.series)
    columns = [frame.time.dt.hour, frame.time.dt.day_of_week, frame.time.dt.day_of_year]
    for name in task.known:
        column = frame[name]
        columns.append(column if is_numeric_dtype(column) else pd.factorize(column)[0])
    return np.stack(columns, axis=1).astype(np.float32)


RIVALS = {
    "seasonal naive": seasonal_naive,
    "ETS and Theta": ets_theta,
    "LightGBM": lightgbm,
    "Chronos-2": chronos_2,
}
