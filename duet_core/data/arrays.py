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

# These are the names of a model's inputs and outputs, in every form that it is exported to.
HISTORY = "history"
KNOWN = "known"
FORECAST = "forecast"
LOWER = "lower"
UPPER = "upper"
QUANTILES = "quantiles"
SUM_QUANTILES = "sum_quantiles"

# A model's inputs or outputs by name. The first axis of each counts the windows.
Tensors = Mapping[str, Float32]

_FLOAT32 = np.dtype(np.float32)


def named(history: Any, known: Any) -> dict[str, Any]:
    """Return a model's inputs by name, as they are. `known` is left out if it is None."""
    if known is None:
        return {HISTORY: history}
    return {HISTORY: history, KNOWN: known}


def as_tensors(history: Floats, known: Floats | None) -> dict[str, Float32]:
    """Return a model's inputs by name, as contiguous float32."""
    if known is None:
        return {HISTORY: as_float32(history)}
    return {HISTORY: as_float32(history), KNOWN: as_float32(known)}


def as_float32(array: Floats) -> Float32:
    """Return an array as contiguous float32, and copy it only if it is not."""
    if array.dtype is _FLOAT32:
        return np.ascontiguousarray(array)
    # A value that overflows is reported by name, once its forecast turns out not to be finite.
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(array, np.float32)


def batch_size(tensors: Tensors) -> int:
    """Return the number of windows in these tensors."""
    return len(next(iter(tensors.values())))


def select(tensors: Tensors, which: slice | Integers) -> dict[str, Float32]:
    """Return some of the windows of every tensor."""
    return {name: array[which] for name, array in tensors.items()}


def chunks(tensors: Tensors, size: int) -> Iterator[dict[str, Float32]]:
    """Yield the windows in order, at most `size` at a time."""
    for start in range(0, batch_size(tensors), size):
        yield select(tensors, slice(start, start + size))


def join(parts: Sequence[Tensors]) -> dict[str, Float32]:
    """Return the windows of several batches as one batch."""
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
        """Return the forecast with each of its arrays changed by one function."""
        return Forecast(
            change(self.point),
            {level: change(array) for level, array in self.quantiles.items()},
            {level: change(array) for level, array in self.sums.items()},
        )

    def widened(self, factor: Floats) -> "Forecast":
        """Return the forecast with each quantile `factor` times as far from the median."""

        def widen(quantiles: Mapping[float, Floats]) -> dict[float, Floats]:
            median = quantiles.get(0.5, self.point)
            return {level: median + factor * (array - median) for level, array in quantiles.items()}

        return Forecast(self.point, widen(self.quantiles), widen(self.sums))

    def stacked(self) -> Floats:
        """Return every array, one after another along the steps, to compare or learn as one.

        Running totals become running means, so that all are in the units of one step.
        """
        steps = np.arange(1, self.point.shape[1] + 1, dtype=self.point.dtype)[:, None]
        running_means = [total / steps for total in self.sums.values()]
        return np.concatenate([self.point, *self.quantiles.values(), *running_means], axis=1)

    @classmethod
    def combine(
        cls, parts: Sequence["Forecast"], merge: Callable[[list[Floats]], Floats]
    ) -> "Forecast":
        """Merge several forecasts that have the same quantiles, array by array."""
        first = parts[0]
        return cls(
            merge([part.point for part in parts]),
            {level: merge([part.quantiles[level] for part in parts]) for level in first.quantiles},
            {level: merge([part.sums[level] for part in parts]) for level in first.sums},
        )

    @classmethod
    def from_tensors(cls, outputs: Mapping[str, Floats], quantiles: Sequence[float]) -> "Forecast":
        """Take a model's named outputs, whose second axis has these `quantiles`."""

        def by_level(name: str) -> dict[float, Floats]:
            if name not in outputs:
                return {}
            return {level: outputs[name][:, index] for index, level in enumerate(quantiles)}

        return cls(outputs[FORECAST], by_level(QUANTILES), by_level(SUM_QUANTILES))


def interval_quantiles(levels: Sequence[float]) -> list[float]:
    """Return the probabilities that bound these central intervals: 80 gives 0.1 and 0.9."""
    # They are rounded, so that they equal the keys of `Forecast.quantiles`.
    return [round(0.5 + side * level / 200, 12) for level in levels for side in (-1, 1)]


def interval_level(quantile: float) -> float:
    """Return the level of the central interval that this quantile bounds: 0.1 gives 80."""
    return round(200 * abs(quantile - 0.5), 9)
