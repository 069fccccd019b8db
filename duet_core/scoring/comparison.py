"""The change in error from one predictor to another on the same windows, and how sure it is."""

import numpy as np

from duet_core.data.arrays import Floats, Integers
from duet_core.reports import Report
from duet_core.scoring.scorer import Errors, Figure

# The 97.5% point under a Bartlett kernel, as a polynomial in its share of the sample (Kiefer and
# Vogelsang, 2005). The normal 1.96 would be too sure of itself on a few horizons of data.
_CRITICAL = np.polynomial.Polynomial([1.96, 2.9694, 0.4160, -0.5324])
_FEWEST_HORIZONS = 3


class Change(Report, frozen=True):
    """The change in percent of the old error. It is above zero where the new model is worse."""

    old_mse: Figure
    new_mse: Figure
    change: Figure
    interval: list[float] | None  # 95%; None with too few origins
    old_error: Figure  # by the metric that is compared, as is the next
    new_error: Figure


class PairedErrors:
    """Two predictors' errors, kept by window. `origins` holds each window's place in time."""

    def __init__(
        self, old: Errors, new: Errors, origins: Integers, horizon: int, metric: str = "mse"
    ) -> None:
        """`horizon` is the number of origins over which errors overlap."""
        self._mse = [one.tally.by_window("mse") for one in (old, new)]
        tallies = [one.pinball if metric == "pinball" else one.tally for one in (old, new)]
        self._errors = [one.by_window(metric) for one in tallies]
        self._cells, self._origins, self._horizon = old.tally.by_window("count"), origins, horizon

    def change(self, windows: slice = slice(None), channels: slice = slice(None)) -> Change:
        """Return the change over these windows and channels."""
        # Entities at one origin share the same luck, so their errors are added up first.
        _, origin = np.unique(self._origins[windows], return_inverse=True)

        def by_origin(sums: Floats) -> Floats:
            return np.bincount(origin, sums[windows, channels].sum(1)).astype(np.float64)

        (old, new), cells = map(by_origin, self._errors), by_origin(self._cells).sum()
        if not cells:
            return Change(None, None, None, None, None, None)
        old_mse, new_mse = (float(by_origin(one).sum() / cells) for one in self._mse)
        before, after = float(old.sum() / cells), float(new.sum() / cells)
        if not before:
            return Change(old_mse, new_mse, None if after else 0.0, None, before, after)
        change, margin = 100 * (after / before - 1), ratio_margin(new, old, self._horizon)
        interval = None if margin is None else [change - 100 * margin, change + 100 * margin]
        return Change(old_mse, new_mse, change, interval, before, after)


def ratio_margin(new: Floats, old: Floats, horizon: int) -> float | None:
    """Return half the 95% interval of `new.sum() / old.sum()`, or None with too few origins.

    Each array holds one sum of errors for each forecast origin, in order of time. The variance is
    Newey and West's, as in the Diebold-Mariano test.
    """
    origins = len(old)
    if origins < _FEWEST_HORIZONS * max(horizon, 3) or not old.sum():
        return None
    bandwidth = min(max(3 * horizon, round(1.3 * np.sqrt(origins))), origins)
    deviations = new - old * (new.sum() / old.sum())
    # The Bartlett estimate is the mean square of all moving sums of that length.
    running = np.cumsum(np.pad(deviations, bandwidth))
    variance = np.square(running[bandwidth:] - running[:-bandwidth]).sum() / bandwidth
    return float(_CRITICAL(bandwidth / origins) * np.sqrt(variance) / old.sum())
