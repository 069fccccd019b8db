"""What every forecaster returns: a point forecast and, where it has any, quantiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from duet_core.data.arrays import Floats


@dataclass(frozen=True)
class Forecast:
    """The forecast of a batch of windows. Every array is `[batch, horizon, channels]`.

    `quantiles` is keyed by probability, such as 0.1. NaN marks a quantile that cannot be given.
    """

    point: Floats
    quantiles: Mapping[float, Floats] = field(default_factory=dict)

    def interval(self, level: float) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of the central interval at `level` percent."""
        lower, upper = interval_quantiles([level])
        return self.quantiles[lower], self.quantiles[upper]

    def apply(self, change: Callable[[Floats], Floats]) -> "Forecast":
        """Return the forecast with `change` applied to each of its arrays."""
        return Forecast(change(self.point), {q: change(one) for q, one in self.quantiles.items()})

    @classmethod
    def join(cls, parts: Sequence["Forecast"]) -> "Forecast":
        """Concatenate the forecasts of several batches."""
        quantiles = {
            q: np.concatenate([part.quantiles[q] for part in parts]) for q in parts[0].quantiles
        }
        return cls(np.concatenate([part.point for part in parts]), quantiles)


def interval_quantiles(levels: Sequence[float]) -> list[float]:
    """Return the probabilities that bound these central intervals: 80 gives 0.1 and 0.9."""
    return [round(0.5 + side * level / 200, 12) for level in levels for side in (-1, 1)]


def interval_level(quantile: float) -> float:
    """Return the level of the central interval that this quantile bounds: 0.1 gives 80."""
    return round(200 * abs(quantile - 0.5), 9)
