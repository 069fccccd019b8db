"""Running sums of errors, in memory that a longer table does not grow."""

from collections import defaultdict
from typing import Literal

import numpy as np

from duet_core.data.arrays import Floats, Integers

Breakdown = Literal["channel", "step", "entity"]


class Tally:
    """Sums of named `[batch, horizon, channels]` quantities, by step and by entity."""

    def __init__(self, horizon: int, entities: int, channels: int) -> None:
        self._by_step: dict[str, Floats] = defaultdict(lambda: np.zeros((horizon, channels)))
        self._by_entity: dict[str, Floats] = defaultdict(lambda: np.zeros((entities, channels)))

    def add(self, entity: Integers, **quantities: Floats) -> None:
        """NaN marks a cell that does not count."""
        for name, values in quantities.items():
            counted = ~np.isnan(values)
            for key, cells in ((name, np.where(counted, values, 0)), (f"{name} count", counted)):
                self._by_step[key] += cells.sum(0)
                np.add.at(self._by_entity[key], entity, cells.sum(1))

    def total(self, name: str, by: Breakdown | None, unit: Floats | float = 1.0) -> Floats:
        """In each channel's `unit`."""
        sums = (self._by_entity if by == "entity" else self._by_step)[name] / unit
        axis = {None: None, "channel": 0, "step": 1, "entity": 1}[by]
        return np.asarray(sums.sum(axis))

    def mean(self, name: str, by: Breakdown | None, unit: Floats | float = 1.0) -> Floats:
        """NaN where nothing was counted."""
        return ratio(self.total(name, by, unit), self.total(f"{name} count", by))


def ratio(total: Floats, count: Floats) -> Floats:
    return np.asarray(total / np.where(count == 0, np.nan, count))


def interval_score(width: Floats, outside: Floats, level: float) -> Floats:
    """Winkler's score: the width, plus a penalty for how far the outcome lies outside."""
    return np.asarray(width + outside * 200 / (100 - level))
