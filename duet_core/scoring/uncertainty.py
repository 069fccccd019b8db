"""How sure a difference between two models' errors is, when their windows overlap."""

import numpy as np

from duet_core.data.arrays import Floats

# The 97.5% point under a Bartlett kernel, as a polynomial in its share of the sample (Kiefer and
# Vogelsang, 2005). The normal 1.96 would be too sure of itself on a few horizons of data.
_CRITICAL = np.polynomial.Polynomial([1.96, 2.9694, 0.4160, -0.5324])
_FEWEST_HORIZONS = 3


def ratio_margin(new: Floats, old: Floats, horizon: int) -> float | None:
    """Half the 95% interval of `new.sum() / old.sum()`, or None with too few origins.

    Each holds one sum of errors for each forecast origin, in order of time. The variance is Newey
    and West's, as in the Diebold-Mariano test.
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
