"""What models take and give: named arrays with a batch axis, and a `Forecast`."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Float32 = NDArray[np.float32]
Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]
HISTORY = "history"
KNOWN = "known"
FORECAST = "forecast"
LOWER, UPPER = "lower", "upper"
QUANTILES, SUM_QUANTILES = "quantiles", "sum_quantiles"

Tensors = Mapping[str, Float32]


def named(history: Any, known: Any) -> dict[str, Any]:
    return {HISTORY: history} if known is None else {HISTORY: history, KNOWN: known}


def as_tensors(history: Floats, known: Floats | None) -> dict[str, Float32]:
    """Return a model's inputs by name, as contiguous float32."""
    given = named(history, known)
    with np.errstate(over="ignore"):  # a forecast that is not finite is reported later, by name
        return {name: np.ascontiguousarray(array, np.float32) for name, array in given.items()}


def batch_size(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def select(tensors: Tensors, which: slice | Integers) -> dict[str, Float32]:
    return {name: array[which] for name, array in tensors.items()}


def chunks(tensors: Tensors, size: int) -> Iterator[dict[str, Float32]]:
    for start in range(0, batch_size(tensors), size):
        yield select(tensors, slice(start, start + size))


def join(parts: Sequence[Tensors]) -> dict[str, Float32]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def checksum(*arrays: NDArray[Any] | None) -> int:
    """Return a number that tells whether these are the arrays that an earlier run had."""
    total = 0
    for array in arrays:
        if array is not None:
            total = zlib.crc32(np.ascontiguousarray(array).data, total)
    return total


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
