"""Running sums over batches of windows, so that scoring a long table takes little memory."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers

# A breakdown is "channel", "step", "entity", or a period such as "month".
Breakdown = str
# For each breakdown, this has the group of each window (`[batch]`, as with entities), or of each
# step (`[batch, steps]`, as with months).
Groups = Mapping[Breakdown, Integers]


class Accumulator:
    """The sums of named quantities, each `[batch, steps, channels]`, in every breakdown."""

    def __init__(
        self,
        steps: int,
        channels: int,
        group_counts: Mapping[Breakdown, int],
        keeps_windows: bool = False,
    ) -> None:
        """Start at zero. `group_counts` has the number of entities, and of any periods."""
        # For each breakdown and quantity, this has an array `[groups, channels]`.
        self._sums: dict[Breakdown, dict[str, Floats]] = {}
        for by, count in {"step": steps, **group_counts}.items():
            self._sums[by] = defaultdict(partial(np.zeros, (count, channels)))
        self._has_batches = False
        self._keeps_windows = keeps_windows
        self._window_sums: dict[str, list[Floats]] = defaultdict(list)

    def add(self, groups: Groups, counted: Booleans, **quantities: Floats | Booleans) -> None:
        """Add the `counted` cells of each quantity. Their number is kept as "count"."""
        self._has_batches = True
        is_all_counted = counted.all()
        for name, values in {**quantities, "count": counted}.items():
            cells = values if is_all_counted else np.where(counted, values, 0)
            window_sums = cells.sum(axis=1, dtype=np.float64)
            self._sums["step"][name] += cells.sum(axis=0, dtype=np.float64)
            for by, group in groups.items():
                np.add.at(self._sums[by][name], group, window_sums if group.ndim == 1 else cells)
            if self._keeps_windows:
                self._window_sums[name].append(window_sums)

    def total(self, name: str, by: Breakdown | None = None, unit: Floats | float = 1.0) -> Floats:
        """Return the sum for each group, or the grand total without `by`.

        `unit` is a factor for each channel, such as its standard deviation.
        """
        # A quantity that no batch had would read as zero, which is a perfect score.
        if self._has_batches and name not in self._sums["step"]:
            raise KeyError(name)
        if by is None:
            return np.asarray((self._sums["step"][name] * unit).sum())
        if by == "channel":
            return np.asarray((self._sums["step"][name] * unit).sum(axis=0))
        return np.asarray((self._sums[by][name] * unit).sum(axis=1))

    def mean(self, name: str, by: Breakdown | None = None, unit: Floats | float = 1.0) -> Floats:
        """Return the mean for each group, or NaN where nothing was counted."""
        return divide(self.total(name, by, unit), self.total("count", by))

    def by_window(self, name: str) -> Floats:
        """Return each window's sum over its steps, `[windows, channels]`, if those are kept."""
        return np.concatenate(self._window_sums[name])


def divide(total: Floats, count: Floats) -> Floats:
    """Divide, and give NaN where the divisor is zero."""
    return np.asarray(total / np.where(count == 0, np.nan, count))
