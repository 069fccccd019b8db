"""The league's rivals. Each learns from a task's training rows, and returns its forecaster.

A forecaster takes origins, and gives `[origins, quantiles, horizon, channels]`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.league_tasks import QUANTILES, Task
from duet_core.data.windows import Windows

Origins = Sequence[tuple[int, int]]
Forecaster = Callable[[Origins], np.ndarray]

_CONTEXT = 1024  # rows of history for Chronos-2, ETS and Theta


def seasonal_naive(task: Task) -> Forecaster:
    """The last season, with the quantiles of past seasonal changes, which grow as in a walk."""
    season, steps = task.season, np.arange(task.horizon)

    def one(past: np.ndarray) -> np.ndarray:
        changes = np.quantile(past[season:] - past[:-season], QUANTILES, axis=0)[:, None]
        growth = np.sqrt(1 + steps // season)[:, None]
        return past[steps % season - season] + growth * (changes - changes[1])

    return lambda origins: np.stack([one(task.values[number][:row]) for number, row in origins])


def ets_theta(task: Task) -> Forecaster:
    """The mean of statsforecast's AutoETS and AutoTheta, which are fitted to each series once."""
    from statsforecast.models import AutoETS, AutoTheta

    def first_row(row: int) -> int:
        # Whole seasons are dropped, since a fitted model's first seasonal states are fixed.
        return max(row - _CONTEXT, 0) // task.season * task.season

    @cache
    def fitted(number: int, channel: int, is_positive: bool) -> list:
        end, season = task.test_starts[number], task.season
        past = task.values[number][first_row(end) : end, channel]
        ets = AutoETS(season, model="ZZZ" if is_positive else "AZA")
        theta = AutoTheta(
            season, decomposition_type="multiplicative" if is_positive else "additive"
        )
        return [ets.fit(past), theta.fit(past)]

    def one(number: int, row: int, channel: int) -> np.ndarray:
        past = task.values[number][first_row(row) : row, channel]
        # Multiplicative forms diverge on values near zero.
        models = fitted(number, channel, past.min() > 0.02 * past.mean())
        made = [model.forward(past, task.horizon, level=[80]) for model in models]
        return np.mean([[each["lo-80"], each["mean"], each["hi-80"]] for each in made], 0)

    channels = range(len(task.channels))
    return lambda origins: np.stack(
        [np.stack([one(*origin, channel) for channel in channels], -1) for origin in origins]
    )


def chronos_2(task: Task) -> Forecaster:
    """amazon/chronos-2 with no training. It reads the known columns, and all channels jointly."""
    from chronos import Chronos2Pipeline

    pipeline = Chronos2Pipeline.from_pretrained("amazon/chronos-2")

    def inputs(number: int, row: int) -> dict:
        past, ahead = slice(max(row - _CONTEXT, 0), row), slice(row, row + task.horizon)
        columns = {name: _as_array(task.series[number][name]) for name in task.known}
        return {
            "target": task.values[number][past].T,
            "past_covariates": {name: column[past] for name, column in columns.items()},
            "future_covariates": {name: column[ahead] for name, column in columns.items()},
        }

    def forecast(origins: Origins) -> np.ndarray:
        given = [inputs(*origin) for origin in origins]
        quantiles, _ = pipeline.predict_quantiles(given, task.horizon, list(QUANTILES))
        return np.stack(quantiles).transpose(0, 3, 2, 1)

    return forecast


def _as_array(column: pd.Series) -> np.ndarray:
    return column.to_numpy(float if column.dtype.kind in "biuf" else str)


def lightgbm(task: Task) -> Forecaster:
    """A booster for each quantile, whose leaves and units are chosen on the last fifth of training.

    Each series is in units of its own seasonal naive error, as the league's scores are.
    """
    from benchmarks.boosting import tuned_quantiles

    lags, horizon, season = task.lags, task.horizon, task.season
    pasts = [one[:start] for one, start in zip(task.values, task.test_starts, strict=True)]
    units = np.stack([np.abs(one[season:] - one[:-season]).mean(0) for one in pasts])
    units[units == 0] = 1
    offsets = np.cumsum([0, *map(len, task.values)])
    values = np.concatenate([one / unit for one, unit in zip(task.values, units, strict=True)])
    every = Windows(values, np.zeros(0, int), lags, horizon, known=_covariates(task))

    fitting, choosing = [], []
    for offset, past in zip(offsets, pasts, strict=False):
        starts = offset + np.arange(max(len(past) - lags - horizon + 1, 0))
        held_out = max(len(past) // 5 - horizon, 0) + 1
        choosing.append(starts[-held_out:])
        fitting.append(starts[: max(len(starts) - held_out - horizon + 1, 0)])
    training, validation = (replace(every, starts=np.concatenate(s)) for s in (fitting, choosing))
    whole = [
        o + np.arange(len(p) - lags - horizon + 1) for o, p in zip(offsets, pasts, strict=False)
    ]
    everything = replace(every, starts=np.concatenate(whole))
    boosters = tuned_quantiles(training, validation, everything, season, QUANTILES)

    def forecast(origins: Origins) -> np.ndarray:
        numbers, rows = np.array(origins).T
        inputs = replace(every, starts=offsets[numbers] + rows - lags).inputs()
        quantiles = np.sort([booster.predict(**inputs) for booster in boosters], 0)
        return quantiles.transpose(1, 0, 2, 3) * units[numbers, None, None]

    return forecast


def _covariates(task: Task) -> np.ndarray:
    """The known columns with text as codes, and the calendar."""
    frame = pd.concat(task.series)
    columns = [frame.time.dt.hour, frame.time.dt.day_of_week, frame.time.dt.day_of_year]
    for name in task.known:
        is_number = frame[name].dtype.kind in "biuf"
        columns.append(frame[name] if is_number else pd.factorize(frame[name])[0])
    return np.stack(columns, 1).astype(np.float32)


RIVALS = {
    "seasonal naive": seasonal_naive,
    "ETS and Theta": ets_theta,
    "LightGBM": lightgbm,
    "Chronos-2": chronos_2,
}
