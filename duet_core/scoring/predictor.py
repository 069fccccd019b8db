"""`Predictor` is the interface through which scoring and distillation use any forecaster."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Forecast, Integers, Tensors, as_tensors
from duet_core.data.windows import Windows


class Predictor(Protocol):
    """Anything that forecasts NumPy arrays: a checkpoint, a file, a baseline or a teacher."""

    @property
    def lookback(self) -> int:
        """The number of rows of history that it reads."""

    def forecast(
        self,
        history: Floats,
        horizon: int,
        *,
        known: Floats | None = None,
        observed: Booleans | None = None,
        real_rows: Integers | None = None,
        quantiles: Sequence[float] = (),
    ) -> Forecast:
        """Forecast `horizon` steps from `history`, `[batch, lookback, channels]`, in raw units.

        `known` holds any known values, `[batch, lookback + horizon, features]`. `observed` is False
        where the history was filled in or padded, and `real_rows` counts the rows that follow any
        padding. Where the table was read for a model that takes raw windows, nothing is filled or
        padded, and an absent cell is NaN. `quantiles` lists the quantile levels to give. Later
        releases may pass further keywords, so end the arguments with `**_`.
        """


@dataclass(frozen=True)
class TensorPredictor:
    """A predictor made from a function of a model's named input tensors."""

    lookback: int
    run: Callable[[Tensors], Forecast]

    def forecast(
        self, history: Floats, horizon: int, *, known: Floats | None = None, **_: object
    ) -> Forecast:
        """Return the function's forecast, whose horizon and quantiles are its own."""
        return self.run(as_tensors(history, known))


def forecast_batch(
    predictor: Predictor, batch: Windows, quantiles: Sequence[float] = ()
) -> Forecast:
    """Forecast the windows' futures in one call, from as much history as the predictor reads."""
    batch = batch.with_lookback(predictor.lookback)
    return predictor.forecast(
        batch.past(),
        batch.horizon,
        known=batch.known_values(),
        observed=batch.history_observed(),
        real_rows=None if batch.padding is None else batch.real_rows(),
        quantiles=quantiles,
    )


def forecast_windows(
    predictor: Predictor, windows: Windows, quantiles: Sequence[float] = ()
) -> Forecast:
    """Forecast any number of windows a batch at a time, and keep the results in float32."""
    parts = []
    for batch in windows.with_lookback(predictor.lookback).batches():
        forecast = forecast_batch(predictor, batch, quantiles)
        parts.append(forecast.apply(lambda array: array.astype(np.float32)))
    return Forecast.combine(parts, np.concatenate)


@dataclass(frozen=True)
class Mean:
    """The mean of several predictors, each of which gets as many of the latest rows as it reads."""

    members: Sequence[Predictor]

    @property
    def lookback(self) -> int:
        """The longest of the members' lookbacks."""
        return max(member.lookback for member in self.members)

    def forecast(
        self, history: Floats, horizon: int, *, known: Floats | None = None, **_: object
    ) -> Forecast:
        """Average the members' point forecasts, and each of their quantiles."""
        forecasts = []
        for member in self.members:
            unread = self.lookback - member.lookback
            member_known = None if known is None else known[:, unread:]
            forecasts.append(member.forecast(history[:, unread:], horizon, known=member_known))
        return Forecast.combine(forecasts, lambda arrays: np.asarray(np.mean(arrays, axis=0)))
