"""Array types, and the named arrays with a batch axis that every model takes and gives."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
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
