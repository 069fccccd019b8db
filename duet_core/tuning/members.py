"""Which candidates to blend. Validation drops the failures, and picks no winner."""

from collections.abc import Callable, Sequence

import numpy as np

from duet_core.data.arrays import Floats
from duet_core.data.windows import Windows

NAIVE_WEIGHT = 0.5  # of the blend, where the last value is as good as the models
NAIVE_IS_AS_GOOD = 0.03
_FAILED = 0.25  # past the tolerance: such a candidate is left out, whatever it adds


def tolerance(validation: Windows) -> float:
    """The share of a loss that may be luck. It is large where validation has few horizons."""
    horizons = (len(validation) + validation.horizon - 1) / validation.horizon
    return float(np.clip(0.5 / horizons, 0.02, 0.15))


def select_members(
    forecasts: Sequence[Floats], loss: Callable[[Floats], float], slack: float
) -> list[int]:
    """The most candidates, best first, whose mean is within `slack` of the best such mean."""
    own = np.array([loss(one) for one in forecasts])
    limit = own.min() * (1 + slack + _FAILED)
    order = [int(index) for index in own.argsort(kind="stable") if own[index] <= limit]
    total, means = np.zeros(forecasts[0].shape), []
    for count, index in enumerate(order, 1):
        total += forecasts[index]
        means.append(loss(total / count))
    return order[: np.flatnonzero(np.array(means) <= min(means) * (1 + slack))[-1] + 1]
