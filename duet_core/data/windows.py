"""Windows over a block of rows, which are copied a batch at a time, and the rows that they lack."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duet_core.data.arrays import Booleans, Float32, Floats, Integers, as_tensors

FEWEST_ROWS = 3  # of real history, in a window that is learned or scored
_BATCH_VALUES = 2**20
_OF_ROWS = ("values", "entity", "padding", "known", "observed", "places")


def carry_forward(values: Floats, firsts: Integers | None = None) -> Floats:
    """Fill each NaN in `[..., rows, columns]`. Nothing is carried into the rows in `firsts`."""
    is_source = ~np.isnan(values)
    if firsts is not None:
        is_source[..., firsts, :] = True
    rows = np.arange(values.shape[-2], dtype=np.int32)[:, None]
    source = np.maximum.accumulate(rows * is_source, axis=-2)
    return np.take_along_axis(values, source, -2)


def is_padding(lookback: int, real: Integers) -> Booleans:
    """Mark the rows before each history's last `real` ones, `[batch, lookback, 1]`."""
    return np.asarray(np.arange(lookback)[:, None] < lookback - real[:, None, None])


def pad_start(history: Floats, real: Integers, season: int) -> Floats:
    """Make up all but the last `real` rows of each history, `[batch, lookback, channels]`.

    With two seasons of real rows, the first season repeats. With fewer, a season's pattern cannot
    be told from its noise, and the mean stands in.
    """
    lookback = history.shape[1]
    if real.min(initial=lookback) >= lookback:
        return history
    steps, first = np.arange(lookback), (lookback - real)[:, None]
    is_real = steps >= first
    source = np.where(is_real, steps, first + (steps - first) % season).clip(max=lookback - 1)
    repeated = np.take_along_axis(history, source[..., None], 1)
    mean = history.mean(1, keepdims=True, where=is_real[..., None])
    repeats = (real >= 2 * season) & (season > 1)
    return np.where((is_real | repeats[:, None])[..., None], repeated, mean)


def padded_widening(history: Floats, real: Integers, knows_padding: bool) -> Floats:
    """Return how much wider the band of each padded history must be, `[batch, 1, channels]`.

    Few rows say little about the level. Padding also hides the spread, from any model but one
    that learned its quantiles on padded histories.
    """
    lookback, rows = history.shape[1], real[:, None, None]
    factor = np.where(rows < lookback, np.sqrt(1 + 2 / rows), 1.0)
    if knows_padding:
        return factor
    padded = history.std(1, keepdims=True, dtype=np.float64)
    own = history.std(1, keepdims=True, dtype=np.float64, where=~is_padding(lookback, real))
    hidden = np.sqrt(lookback / rows) * np.ones_like(own)  # which also serves a flat history
    np.divide(own, padded, out=hidden, where=padded > 0)
    return np.asarray(factor * np.maximum(hidden, 1))


class Places(Protocol):
    """Where rows stand in the user's table, as text for messages. An array of text will do."""

    def __getitem__(self, rows: Integers, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Windows:
    """A set of windows, each a history of `lookback` rows and a future of `horizon` rows."""

    values: Floats  # [rows, channels]
    starts: Integers  # the row at which each window's history begins
    lookback: int
    horizon: int
    observed: Booleans | None = None  # False where a value was filled in; None if none was
    places: Places | None = None
    known: Floats | None = None  # [rows, features]
    entity: Integers | None = None  # of each row, in a panel
    padding: Booleans | None = None  # the rows that stand in for the time before an entity began
    season: int = 1

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | Integers) -> "Windows":
        return replace(self, starts=self.starts[which])

    def _take(self, rows: Floats, offset: int, length: int) -> Floats:
        views = sliding_window_view(rows, length, axis=0).transpose(0, 2, 1)
        return views[self.starts + offset]

    def past(self) -> Floats:
        """Return each window's history, in the table's own precision."""
        history = self._take(self.values, 0, self.lookback)
        if self.padding is None:
            return history
        return pad_start(history, self.real_rows(), self.season)

    def real_rows(self) -> Integers:
        """Count the rows of each history that are not padding."""
        if self.padding is None:
            return np.full(len(self), self.lookback)
        padded = sliding_window_view(self.padding, self.lookback)[self.starts]
        return np.asarray(self.lookback - padded.sum(1))

    def known_values(self) -> Floats | None:
        """Return the values that are known ahead, for the history's rows and then the future's."""
        if self.known is None:
            return None
        return self._take(self.known, 0, self.lookback + self.horizon)

    def history(self) -> Float32:
        return np.ascontiguousarray(self.past(), np.float32)

    def inputs(self) -> dict[str, Float32]:
        return as_tensors(self.past(), self.known_values())

    def history_observed(self) -> Booleans | None:
        """Mark the history's cells that were not filled in, if any cell was."""
        if self.observed is None:
            return None
        return np.asarray(self.observed[self.starts[:, None] + np.arange(self.lookback)])

    def future(self) -> Floats:
        return self._take(self.values, self.lookback, self.horizon)

    def outcomes(self) -> Floats:
        """The future, with NaN for filled cells: they are nothing to learn from or score."""
        if self.observed is None:
            return self.future()
        rows = self.starts[:, None] + self.lookback + np.arange(self.horizon)
        return np.where(self.observed[rows], self.future(), np.nan)

    def with_lookback(self, lookback: int) -> "Windows":
        """Return the same futures after another length of history, which must be in the table."""
        return replace(self, starts=self.starts + self.lookback - lookback, lookback=lookback)

    def drawn(self, count: int) -> "Windows":
        """At most `count` of the windows. Even spacing could fall in step with a season."""
        if len(self) <= count:
            return self
        return self[np.sort(np.random.default_rng(0).choice(len(self), count, replace=False))]

    def affordable(self, work: int, fewest: int) -> "Windows":
        """Draw as many windows as forecasting so many steps of one channel would cost."""
        return self.drawn(
            max(work // (self.horizon * self.values.shape[1] + self.lookback // 2), fewest)
        )

    def interleaved(self) -> "Windows":
        """Order a panel's windows from early to late, so that any stretch mixes its entities."""
        if self.entity is None:
            return self
        _, first, inverse, counts = np.unique(
            self.entities(), return_index=True, return_inverse=True, return_counts=True
        )
        progress = (np.arange(len(self)) - first[inverse] + 0.5) / counts[inverse]
        return self[np.lexsort((np.random.default_rng(0).random(len(self)), progress))]

    def exactly(self, count: int) -> "Windows":
        """Return exactly `count` windows for timing, with repeats if there are too few."""
        return replace(self, starts=np.resize(self.drawn(count).starts, count))

    @property
    def columns(self) -> int:
        """The number of channels and known values together."""
        return int(self.values.shape[1] + (0 if self.known is None else self.known.shape[1]))

    @property
    def horizons(self) -> int:
        """About how many of the windows' futures could be chosen so that none overlap."""
        return max(len(np.unique(self.starts // self.horizon)), 1)

    @property
    def batch_size(self) -> int:
        """The number of windows in a batch, chosen so that memory stays bounded."""
        channels = self.values.shape[1]
        per_window = channels * (self.lookback + self.horizon + channels)
        per_window += 0 if self.known is None else 32 * self.lookback  # in their network's layers
        return int(min(max(_BATCH_VALUES // per_window, 1), 512))

    def spans(self) -> Iterator[slice]:
        """Yield the slices that cut these windows into batches."""
        return (slice(at, at + self.batch_size) for at in range(0, len(self), self.batch_size))

    def batches(self) -> Iterator["Windows"]:
        """Yield the windows in batches that are small enough to copy."""
        return (self[span] for span in self.spans())

    def entities(self) -> Integers:
        """Return the number of each window's entity, which is 0 outside a panel."""
        return np.zeros(len(self), np.int64) if self.entity is None else self.entity[self.starts]

    def rows_used(self) -> Booleans:
        """Mark the rows that lie in at least one window."""
        edges = np.zeros(len(self.values) + 1, np.int64)
        np.add.at(edges, self.starts, 1)
        np.add.at(edges, self.starts + self.lookback + self.horizon, -1)
        return edges.cumsum()[:-1] > 0

    def entity_moments(self) -> tuple[Floats, Floats]:
        """Return each entity's mean and spread in these windows, both `[entities, channels]`.

        Entities that the windows lack get NaN.
        """
        used = self.rows_used() if self.padding is None else self.rows_used() & ~self.padding
        entity = np.zeros(len(used), np.int64) if self.entity is None else self.entity
        rows, owner, count = self.values[used], entity[used], int(entity[-1]) + 1

        def means(columns: Floats) -> Floats:
            totals = np.stack([np.bincount(owner, column, count) for column in columns.T], 1)
            sizes = np.bincount(owner, minlength=count)[:, None]
            return np.asarray(totals / np.where(sizes > 0, sizes, np.nan))

        mean = means(rows)
        return mean, np.sqrt(means(np.square(rows - mean[owner])))

    def entity_sizes(self) -> Floats:
        """Return each entity's spread, with the channel's usual one where it has none."""
        _, spread = self.entity_moments()
        usual = [np.median(one[one > 0]) if (one > 0).any() else 1 for one in spread.T]
        return np.where(spread > 0, spread, usual)

    def constant_known(self) -> Booleans:
        """Mark the known values that have one value in all of these windows."""
        assert self.known is not None
        used = self.known[self.rows_used()]
        return np.asarray((used == used[0]).all(0))

    def compact(self) -> "Windows":
        """The same windows over a copy of only the rows that they touch."""
        used = self.rows_used()
        starts = used.cumsum()[self.starts] - 1
        by_row = {name: getattr(self, name) for name in _OF_ROWS}
        kept = {name: one[np.flatnonzero(used)] for name, one in by_row.items() if one is not None}
        return replace(self, starts=starts, **kept)


def touching(rows: Booleans, starts: Integers, length: int) -> Booleans:
    """Mark the windows that hold at least one of these rows."""
    before = np.concatenate([[0], np.cumsum(rows)])
    return np.asarray(before[starts + length] > before[starts])
