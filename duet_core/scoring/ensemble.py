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

    @property
    def member_weight(self) -> float:
        """Each member's share of the forecast."""
        return (1 - self.naive_weight) / len(self.members)

    def forecast(
        self, history: Floats, horizon: int, *, known: Floats | None = None, **_: object
    ) -> Forecast:
        """Return the weighted mean. Each member gets as many of the latest rows as it reads."""
        total = self.naive_weight * Naive(1).forecast(history, horizon).point.astype(np.float32)
        for member in self.members:
            unread = self.lookback - member.lookback
            own_known = None if known is None else known[:, unread:]
            own = member.forecast(history[:, unread:], horizon, known=own_known)
            total += self.member_weight * own.point.astype(np.float32)
        return Forecast(total)
