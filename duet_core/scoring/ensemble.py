"""An ensemble: the weighted mean of several predictors. Reports call it a blend."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.forecast import Forecast
from duet_core.scoring.baselines import Naive
from duet_core.scoring.predictor import Predictor


@dataclass(frozen=True)
class Ensemble:
    """The mean of the `members`, moved towards the last value by `naive_weight`."""

    members: Sequence[Predictor]
    naive_weight: float = 0.0

    @property
    def lookback(self) -> int:
        """The longest lookback among the members."""
        return max(member.lookback for member in self.members)

    def forecast(
        self,
        history: Floats,
        horizon: int,
        *,
        known: Floats | None = None,
        quantiles: Sequence[float] = (),
        **_: object,
    ) -> Forecast:
        """Return the weighted mean. Each member gets as many of the latest rows as it reads."""
        parts = []
        for member in self.members:
            unread = self.lookback - member.lookback
            own = None if known is None else known[:, unread:]
            parts.append(
                member.forecast(history[:, unread:], horizon, known=own, quantiles=quantiles)
            )
        return mean_forecast(parts, Naive(1).forecast(history, horizon).point, self.naive_weight)


def mean_forecast(parts: Sequence[Forecast], last_value: Floats, naive_weight: float) -> Forecast:
    """Average forecasts, and move the result with all its quantiles towards the last value."""
    mean = Forecast.combine(parts, lambda arrays: np.asarray(sum(arrays) / len(arrays)))
    if not naive_weight:
        return mean
    return mean.moved(naive_weight * (last_value - mean.point))
