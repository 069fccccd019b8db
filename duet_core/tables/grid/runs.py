"""Arithmetic on long columns of whole numbers, in which each entity's rows make a run."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers

# The intermediate results for this many rows stay in the processor's cache, and take no memory to
# speak of.
_BLOCK_ROWS = 2**15


def blocks(count: int) -> Iterator[slice]:
    """Yield the slices that cut so many rows into blocks."""
    for start in range(0, count, _BLOCK_ROWS):
        yield slice(start, start + _BLOCK_ROWS)


def counting_from(firsts: Integers, lengths: Integers, step: int = 1) -> Integers:
    """Join runs of numbers that count up by `step`, each from its first and with its length."""
    run_starts = np.cumsum(lengths) - lengths
    numbers = np.arange(0, int(lengths.sum()) * step, step, dtype=np.int64)
    numbers += (firsts - run_starts * step).repeat(lengths)
    return numbers


def in_order_of_time(ticks: Integers, entity: Integers) -> tuple[Integers, Integers]:
    """Return ticks and their entities, with each entity's together and in order."""
    changes = entity[1:] != entity[:-1]
    may_be_in_runs = np.count_nonzero(changes) <= entity.max()
    if may_be_in_runs and (changes | (ticks[1:] >= ticks[:-1])).all():
        next_entities = entity[1:][changes].tolist()
        if len({int(entity[0]), *next_entities}) == len(next_entities) + 1:
            return ticks, entity
    first = int(ticks.min())
    span = int(ticks.max()) - first + 1
    if span * (int(entity.max()) + 1) < np.iinfo(np.int64).max:
        # Sorting one number for each row is ten times as fast as sorting by two keys.
        keys = entity * span + (ticks - first)
        keys.sort()
        entity, ticks = np.divmod(keys, span)
        return ticks + first, entity
    order = np.lexsort((ticks, entity))
    return ticks[order], entity[order]


def number_pairs(first: Integers, second: Integers) -> tuple[Integers, Integers]:
    """Number the different pairs, in the order in which they appear.

    The result is each row's number, and the first row of each number. `first` is at least 0.
    """
    second_numbers, seconds = pd.factorize(second)
    numbers, _ = pd.factorize(first * len(seconds) + second_numbers)
    is_new = np.diff(np.maximum.accumulate(numbers), prepend=-1) > 0
    return numbers, np.flatnonzero(is_new)
