"""Named arrays whose first axis is the batch: what every model takes and gives."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from duet_core.data.arrays import Float32, Integers

HISTORY = "history"
KNOWN = "known"
FORECAST = "forecast"
LOWER, UPPER = "lower", "upper"

Tensors = Mapping[str, Float32]


def batch_size(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def select(tensors: Tensors, which: slice | Integers) -> dict[str, Float32]:
    return {name: array[which] for name, array in tensors.items()}


def chunks(tensors: Tensors, size: int) -> Iterator[dict[str, Float32]]:
    for start in range(0, batch_size(tensors), size):
        yield select(tensors, slice(start, start + size))


def join(parts: Sequence[Tensors]) -> dict[str, Float32]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
