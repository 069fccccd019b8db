"""Whether one forecaster's errors are lower than another's, on the same outcomes.

Every decision between two models or rules goes through `paired_ratio`, so that all of them allow
for overlapping forecasts in the same way.
"""

import math
from typing import NamedTuple

import numpy as np

from duet_core.data.arrays import Floats, Integers

# This is the 97.5% point of the test statistic, as a polynomial in the share of the sample that
# the bandwidth spans (Kiefer and Vogelsang, 2005). The normal distribution's 1.96 would be too
# sure of itself on a few horizons of data.
_CRITICAL_VALUE = np.polynomial.Polynomial([1.96, 2.9694, 0.4160, -0.5324])

# Errors stay correlated for a while after their forecasts stop overlapping, so the variance is
# measured over this many horizons. A sample that is shorter than that gets no interval.
_BANDWIDTH_IN_HORIZONS = 3

# Even forecasts that do not overlap need this many origins for a variance to mean anything.
_FEWEST_ORIGINS = 9

# The bandwidth also grows with the root of the sample, by the rule of Lazarus and others (2018).
_BANDWIDTH_PER_ROOT = 1.3


class Ratio(NamedTuple):
    """The new errors' total over the old errors' total, and how sure that figure is."""

    value: float  # It is below 1 where the new errors are lower.
    margin: float | None  # This is half of the 95% interval, or None with too few origins.

    def is_clearly_below(self, limit: float = 1.0) -> bool:
        """Tell whether the whole interval lies below `limit`. Without an interval it does not."""
        return self.margin is not None and self.value + self.margin < limit

    def is_clearly_above(self, limit: float = 1.0) -> bool:
        """Tell whether the whole interval lies above `limit`. Without an interval it does not."""
        return self.margin is not None and self.value - self.margin > limit


def paired_ratio(new: Floats, old: Floats, origins: Integers, horizon: int) -> Ratio:
    """Compare two forecasters by their summed errors in each window, which are both `[windows]`.

    `origins` has the time step at which each window's forecast begins, in any order. Forecasts
    that begin fewer than `horizon` steps apart share outcomes, and so count for less.
    """
    # The entities of a panel meet the same events at one time, so their errors are added up.
    times, time_of_window = np.unique(origins, return_inverse=True)
    new_at_time = np.bincount(time_of_window, new).astype(np.float64)
    old_at_time = np.bincount(time_of_window, old).astype(np.float64)
    if old_at_time.sum() == 0:
        return Ratio(math.inf if new_at_time.sum() else 1.0, None)

    spacing = float(np.median(np.diff(times))) if len(times) > 1 else 1.0
    overlapping = math.ceil(horizon / spacing)
    value = float(new_at_time.sum() / old_at_time.sum())
    return Ratio(value, ratio_margin(new_at_time, old_at_time, overlapping))


def ratio_margin(new: Floats, old: Floats, overlapping: int) -> float | None:
    """Return half the 95% interval of `new.sum() / old.sum()`, or None with too few origins.

    Each array holds one sum of errors for each origin, in order of time. A forecast shares
    outcomes with `overlapping` consecutive origins, its own among them. The variance is Newey and
    West's, as in the Diebold-Mariano test.
    """
    origins = len(old)
    shortest_bandwidth = _BANDWIDTH_IN_HORIZONS * overlapping
    if origins < max(shortest_bandwidth, _FEWEST_ORIGINS) or old.sum() == 0:
        return None
    bandwidth = max(shortest_bandwidth, round(_BANDWIDTH_PER_ROOT * math.sqrt(origins)))

    deviations = new - old * (new.sum() / old.sum())
    # Their estimate equals the mean square of all moving sums that are one bandwidth long.
    running_sum = np.cumsum(np.pad(deviations, bandwidth))
    moving_sums = running_sum[bandwidth:] - running_sum[:-bandwidth]
    variance = np.square(moving_sums).sum() / bandwidth
    return float(_CRITICAL_VALUE(bandwidth / origins) * math.sqrt(variance) / old.sum())
