"""What every forecaster returns: a point forecast and, where it has any, quantiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from duet_core.data.arrays import FORECAST, QUANTILES, SUM_QUANTILES, Floats


@dataclass(frozen=True)
class Forecast:
    """The forecast of a batch of windows. Every array is `[batch, horizon, channels]`.

    `quantiles` is keyed by probability, such as 0.1. NaN marks a quantile that cannot be given.
    `sums` has the quantiles of running totals: its step `h` is for the total of steps 1 to `h`.
    """

    point: Floats
    quantiles: Mapping[float, Floats] = field(default_factory=dict)
    sums: Mapping[float, Floats] = field(default_factory=dict)

    def interval(self, level: float) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of the central interval at `level` percent."""
        lower, upper = interval_quantiles([level])
        return self.quantiles[lower], self.quantiles[upper]

    def apply(self, change: Callable[[Floats], Floats]) -> "Forecast":
        return Forecast.combine([self], lambda arrays: change(arrays[0]))

    def widened(self, factor: Floats) -> "Forecast":
        """Return the forecast with each quantile `factor` times as far from the median."""

        def widen(kind: Mapping[float, Floats]) -> dict[float, Floats]:
            median = kind.get(0.5, self.point)
            return {q: median + factor * (one - median) for q, one in kind.items()}

        return Forecast(self.point, widen(self.quantiles), widen(self.sums))

    def stacked(self) -> Floats:
        """Return every array, one after another along the steps, to compare or learn as one.

        Running totals become running means, so that all are in the units of one step.
        """
        steps = np.arange(1, self.point.shape[1] + 1, dtype=self.point.dtype)[:, None]
        means = (total / steps for total in self.sums.values())
        return np.concatenate([self.point, *self.quantiles.values(), *means], axis=1)

    @classmethod
    def combine(
        cls, parts: Sequence["Forecast"], merge: Callable[[list[Floats]], Floats]
    ) -> "Forecast":
        """Merge several forecasts of one kind, array by array."""
        return cls(
            merge([part.point for part in parts]),
            {q: merge([part.quantiles[q] for part in parts]) for q in parts[0].quantiles},
            {q: merge([part.sums[q] for part in parts]) for q in parts[0].sums},
        )

    @classmethod
    def from_tensors(cls, outputs: Mapping[str, Floats], quantiles: Sequence[float]) -> "Forecast":
        """Take a model's named outputs, whose second axis has these `quantiles`."""

        def by_quantile(name: str) -> dict[float, Floats]:
            return {q: outputs[name][:, at] for at, q in enumerate(quantiles) if name in outputs}

        return cls(outputs[FORECAST], by_quantile(QUANTILES), by_quantile(SUM_QUANTILES))


def interval_quantiles(levels: Sequence[float]) -> list[float]:
    """Return the probabilities that bound these central intervals: 80 gives 0.1 and 0.9."""
    return [round(0.5 + side * level / 200, 12) for level in levels for side in (-1, 1)]


def interval_level(quantile: float) -> float:
    """Return the level of the central interval that this quantile bounds: 0.1 gives 80."""
    return round(200 * abs(quantile - 0.5), 9)
