"""The metrics of single cells, and their running sums in memory that a table does not grow."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers

Breakdown = str  # "channel", "step", "entity", or a period such as "month"
# Each group's number: `[batch]` for whole windows, or `[batch, horizon]` for their steps.
Groups = Mapping[Breakdown, Integers]

HUBER_DELTA = 0.5


def huber(error: Floats) -> Floats:
    """Return Huber's loss, which is quadratic near zero and linear beyond."""
    inner = np.minimum(np.abs(error), HUBER_DELTA)
    return np.asarray(inner * (np.abs(error) - inner / 2))


# Each takes the errors and the outcomes, both in units of the channels' standard deviations.
METRICS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "mse": lambda error, _: np.square(error),
    "mae": lambda error, _: np.abs(error),
    "huber": lambda error, _: huber(error),
    "error": lambda error, _: error,
    "size": lambda _, outcomes: np.abs(outcomes),
}


def pinball(error: Floats, share: float) -> Floats:
    """Return the loss of a quantile with this probability, from its error above the outcome."""
    return np.asarray(error * ((error > 0) - share))


def interval_score(width: Floats, outside: Floats, level: float) -> Floats:
    """Return Winkler's score: the width, plus a penalty for how far the outcome lies outside."""
    return np.asarray(width + outside * 200 / (100 - level))


class Tally:
    """Sums of named `[batch, horizon, channels]` quantities, by step, channel and other groups."""

    def __init__(
        self, horizon: int, channels: int, groups: Mapping[Breakdown, int], by_window: bool = False
    ) -> None:
        """`groups` holds the number of entities, and of any periods."""
        self._sums: dict[Breakdown, dict[str, Floats]] = {
            by: defaultdict(partial(np.zeros, (count, channels)))
            for by, count in {"step": horizon, **groups}.items()
        }
        self._by_window: dict[str, list[Floats]] = defaultdict(list)
        self._keeps_windows = by_window

    def add(self, groups: Groups, counted: Booleans, **quantities: Floats | Booleans) -> None:
        """Add the `counted` cells of each quantity. Their number is tallied as "count"."""
        everything = counted.all()
        for name, values in {**quantities, "count": counted}.items():
            cells = values if everything else np.where(counted, values, 0)
            of_windows = cells.sum(1, np.float64)
            self._sums["step"][name] += cells.sum(0, np.float64)
            for by, group in groups.items():
                np.add.at(self._sums[by][name], group, of_windows if group.ndim == 1 else cells)
            if self._keeps_windows:
                self._by_window[name].append(of_windows)

    def total(self, name: str, by: Breakdown | None = None, unit: Floats | float = 1.0) -> Floats:
        """Return the sum for each group, after multiplying each channel by its `unit`."""
        if by is None or by == "channel":
            return np.asarray((self._sums["step"][name] * unit).sum(0 if by else None))
        return np.asarray((self._sums[by][name] * unit).sum(1))

    def mean(self, name: str, by: Breakdown | None = None, unit: Floats | float = 1.0) -> Floats:
        """Return the mean for each group, or NaN where nothing was counted."""
        return ratio(self.total(name, by, unit), self.total("count", by))

    def by_window(self, name: str) -> Floats:
        """Return the sums over the steps, `[windows, channels]`, if the tally keeps them."""
        return np.concatenate(self._by_window[name])


def ratio(total: Floats, count: Floats) -> Floats:
    """Divide, giving NaN where the divisor is zero."""
    return np.asarray(total / np.where(count == 0, np.nan, count))
