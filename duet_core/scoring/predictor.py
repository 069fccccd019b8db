"""The one idea of a thing that forecasts, which all scoring and distillation work with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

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
        padding. `quantiles` lists the probabilities to give. Later releases may pass further
        keywords, so end the arguments with `**_`.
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
    own = batch.with_lookback(predictor.lookback)
    return predictor.forecast(
        own.past(),
        own.horizon,
        known=own.known_values(),
        observed=own.history_observed(),
        real_rows=None if own.padding is None else own.real_rows(),
        quantiles=quantiles,
    )


def forecast_windows(
    predictor: Predictor, windows: Windows, quantiles: Sequence[float] = ()
) -> Forecast:
    """Forecast any number of windows a batch at a time, and keep the results in float32."""
    batches = windows.with_lookback(predictor.lookback).batches()
    parts = (forecast_batch(predictor, batch, quantiles) for batch in batches)
    in_float32 = [part.apply(lambda one: one.astype(np.float32)) for part in parts]
    return Forecast.combine(in_float32, np.concatenate)


@dataclass(frozen=True)
class Mean:
    """The mean of several predictors, each of which gets as many of the latest rows as it reads."""

    members: Sequence[Predictor]

    @property
    def lookback(self) -> int:
        return max(member.lookback for member in self.members)

    def forecast(self, history: Floats, horizon: int, *, known: Any = None, **_: Any) -> Forecast:
        parts = []
        for member in self.members:
            unread = self.lookback - member.lookback
            own = None if known is None else known[:, unread:]
            parts.append(member.forecast(history[:, unread:], horizon, known=own))
        return Forecast.combine(parts, lambda arrays: np.asarray(np.mean(arrays, 0)))
