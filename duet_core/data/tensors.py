"""Named arrays whose first axis is the batch: what every model takes and gives."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from duet_core.data.arrays import Float32, Floats, Integers

HISTORY = "history"
KNOWN = "known"
FORECAST = "forecast"
LOWER, UPPER = "lower", "upper"
QUANTILES, SUM_QUANTILES = "quantiles", "sum_quantiles"

Tensors = Mapping[str, Float32]


def named(history: Any, known: Any) -> dict[str, Any]:
    """Return a model's inputs by name, as they are."""
    return {HISTORY: history} if known is None else {HISTORY: history, KNOWN: known}


def as_tensors(history: Floats, known: Floats | None) -> dict[str, Float32]:
    """Return a model's inputs by name, as contiguous float32."""
    given = named(history, known)
    with np.errstate(over="ignore"):  # a forecast that is not finite is reported later, by name
        return {name: np.ascontiguousarray(array, np.float32) for name, array in given.items()}


def batch_size(tensors: Tensors) -> int:
    """Return the number of windows in these tensors."""
    return len(next(iter(tensors.values())))


def select(tensors: Tensors, which: slice | Integers) -> dict[str, Float32]:
    """Return some of the windows of every tensor."""
    return {name: array[which] for name, array in tensors.items()}


def chunks(tensors: Tensors, size: int) -> Iterator[dict[str, Float32]]:
    """Cut tensors into batches of at most `size` windows."""
    for start in range(0, batch_size(tensors), size):
        yield select(tensors, slice(start, start + size))


def join(parts: Sequence[Tensors]) -> dict[str, Float32]:
    """Concatenate batches of tensors."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
