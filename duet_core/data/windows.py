"""Windows over a block of rows. They share those rows, which are copied a batch at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duet_core.data.arrays import Booleans, Float32, Floats, Integers, as_tensors
from duet_core.data.padding import pad_start

# A window that is learned or scored has this many real rows of history, the fewest with a trend
# and a spread around it.
FEWEST_ROWS = 3

# A batch holds about this many numbers, which keeps its copies to a few megabytes.
_VALUES_IN_A_BATCH = 2**20

# A larger batch of small windows runs no faster.
_MOST_WINDOWS_IN_A_BATCH = 512

# The known values' network holds about this many numbers for each row of history.
_KNOWN_NETWORK_WIDTH = 32

# These fields of `Windows` have an entry for each row.
_FIELDS_BY_ROW = ("values", "entity", "padding", "known", "observed", "places")


class Places(Protocol):
    """Where rows stand in the user's table, as text for messages. An array of text will do."""

    def __getitem__(self, rows: Integers, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Windows:
    """A set of windows, each a history of `lookback` rows and a future of `horizon` rows.

    For a model that reads raw windows, every absent cell is NaN in `values`, as are the rows before
    an entity began. Any other model needs complete windows, and `observed` and `padding` tell which
    cells were made up for it.
    """

    values: Floats  # The channels' cells, [rows, channels].
    starts: Integers  # The row at which each window's history begins.
    lookback: int
    horizon: int
    observed: Booleans | None = None  # False at each cell that was filled in; None if none was.
    places: Places | None = None
    known: Floats | None = None  # The known values, [rows, features].
    entity: Integers | None = None  # The number of each row's entity in a panel.
    padding: Booleans | None = None  # True at placeholders for the time before an entity began.
    season: int = 1  # The rows in the cycle that padding repeats.

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, which: slice | Integers) -> "Windows":
        return replace(self, starts=self.starts[which])

    @property
    def last_rows(self) -> Integers:
        """The last row of each window's history."""
        return self.starts + self.lookback - 1

    def entities(self) -> Integers:
        """Return the number of each window's entity, which is 0 outside a panel."""
        if self.entity is None:
            return np.zeros(len(self), np.int64)
        return self.entity[self.last_rows]

    def real_rows(self) -> Integers:
        """Count the rows of each history that are not padding."""
        if self.padding is None:
            return np.full(len(self), self.lookback)
        padded = sliding_window_view(self.padding, self.lookback)[self.starts]
        return np.asarray(self.lookback - padded.sum(axis=1))

    def past(self) -> Floats:
        """Return the histories, `[windows, lookback, channels]`, in the table's own precision."""
        history = _runs_of_rows(self.values, self.starts, self.lookback)
        if self.padding is None:
            return history
        return pad_start(history, self.real_rows(), self.season)

    def history(self) -> Float32:
        """Return the histories in float32, as a model reads them."""
        return np.ascontiguousarray(self.past(), np.float32)

    def known_values(self) -> Floats | None:
        """Return any known values, `[windows, lookback + horizon, features]`."""
        if self.known is None:
            return None
        return _runs_of_rows(self.known, self.starts, self.lookback + self.horizon)

    def inputs(self) -> dict[str, Float32]:
        """Return a model's inputs for these windows, by name."""
        return as_tensors(self.past(), self.known_values())

    def history_observed(self) -> Booleans | None:
        """Mark the histories' cells that were not filled in. Return None if no cell was."""
        if self.observed is None:
            return None
        return _runs_of_rows(self.observed, self.starts, self.lookback)

    def future(self) -> Floats:
        """Return the rows that follow each history, `[windows, horizon, channels]`."""
        return _runs_of_rows(self.values, self.starts + self.lookback, self.horizon)

    def outcomes(self) -> Floats:
        """Return the future with NaN at filled cells, which are nothing to learn from or score."""
        if self.observed is None:
            return self.future()
        is_observed = _runs_of_rows(self.observed, self.starts + self.lookback, self.horizon)
        return np.where(is_observed, self.future(), np.nan)

    def with_lookback(self, lookback: int) -> "Windows":
        """Return the same futures after another length of history, which must be in the table."""
        return replace(self, starts=self.starts + self.lookback - lookback, lookback=lookback)

    def drawn(self, count: int) -> "Windows":
        """Draw at most `count` windows at random, since even spacing could follow a season."""
        if len(self) <= count:
            return self
        chosen = np.random.default_rng(0).choice(len(self), count, replace=False)
        return self[np.sort(chosen)]

    def affordable(self, work: int, fewest: int) -> "Windows":
        """Draw the windows that cost as much as forecasting `work` steps of one channel."""
        # Reading a row of history costs about half as much as forecasting a step.
        work_per_window = self.horizon * self.values.shape[1] + self.lookback // 2
        return self.drawn(max(work // work_per_window, fewest))

    def exactly(self, count: int) -> "Windows":
        """Return exactly `count` windows for timing, with repeats if there are too few."""
        return replace(self, starts=np.resize(self.drawn(count).starts, count))

    def interleaved(self) -> "Windows":
        """Order a panel's windows from early to late, so that any run of them mixes entities."""
        if self.entity is None:
            return self
        _, first_window, owner, counts = np.unique(
            self.entities(), return_index=True, return_inverse=True, return_counts=True
        )
        place_in_entity = np.arange(len(self)) - first_window[owner]
        progress = (place_in_entity + 0.5) / counts[owner]
        tie_breaker = np.random.default_rng(0).random(len(self))
        return self[np.lexsort((tie_breaker, progress))]

    @property
    def columns(self) -> int:
        """The number of channels and known values together."""
        features = 0 if self.known is None else self.known.shape[1]
        return int(self.values.shape[1] + features)

    @property
    def horizons(self) -> int:
        """About how many of the windows' futures could be chosen so that none overlap."""
        return max(len(np.unique(self.starts // self.horizon)), 1)

    @property
    def batch_size(self) -> int:
        """The number of windows in a batch, chosen so that memory stays bounded."""
        channels = self.values.shape[1]
        # Each channel has its history, its future and a row of the mask between channels.
        values_per_window = channels * (self.lookback + self.horizon + channels)
        if self.known is not None:
            values_per_window += _KNOWN_NETWORK_WIDTH * self.lookback
        windows = _VALUES_IN_A_BATCH // values_per_window
        return int(min(max(windows, 1), _MOST_WINDOWS_IN_A_BATCH))

    def spans(self) -> Iterator[slice]:
        """Yield the slices that cut these windows into batches."""
        size = self.batch_size
        return (slice(start, start + size) for start in range(0, len(self), size))

    def batches(self) -> Iterator["Windows"]:
        """Yield the windows in batches that are small enough to copy."""
        return (self[span] for span in self.spans())

    def rows_used(self) -> Booleans:
        """Mark the rows that lie in at least one window."""
        edges = len(self.values) + 1
        opened = np.bincount(self.starts, minlength=edges)
        closed = np.bincount(self.starts + self.lookback + self.horizon, minlength=edges)
        return np.cumsum(opened - closed)[:-1] > 0

    def compact(self) -> "Windows":
        """Return the same windows over a copy of only the rows that they touch."""
        used_rows = np.flatnonzero(self.rows_used())
        kept = {}
        for name in _FIELDS_BY_ROW:
            if (by_row := getattr(self, name)) is not None:
                kept[name] = by_row[used_rows]
        return replace(self, starts=np.searchsorted(used_rows, self.starts), **kept)

    def entity_moments(self) -> tuple[Floats, Floats]:
        """Return each entity's mean and spread in these windows, both `[entities, channels]`.

        They are NaN where the windows hold no reading of that entity and channel.
        """
        is_used = self.rows_used()
        if self.padding is not None:
            is_used &= ~self.padding
        entity = np.zeros(len(is_used), np.int64) if self.entity is None else self.entity
        entities = int(entity[-1]) + 1
        owner = entity[is_used]
        rows = self.values[is_used]
        is_reading = ~np.isnan(rows)

        def totals(cells: NDArray[Any]) -> Floats:
            return np.stack([np.bincount(owner, column, entities) for column in cells.T], axis=1)

        readings = totals(is_reading)
        readings = np.where(readings > 0, readings, np.nan)
        mean = totals(np.where(is_reading, rows, 0)) / readings
        squares = np.where(is_reading, np.square(rows - mean[owner]), 0)
        return mean, np.sqrt(totals(squares) / readings)

    def entity_sizes(self) -> Floats:
        """Return each entity's spread, with the channel's usual one where it has none."""
        _, spread = self.entity_moments()
        usual = []
        for of_channel in spread.T:
            positive = of_channel[of_channel > 0]
            usual.append(np.median(positive) if len(positive) else 1)
        return np.where(spread > 0, spread, usual)

    def constant_known(self) -> Booleans:
        """Mark the known values that take at most one value in all of these windows."""
        assert self.known is not None
        used = self.known[self.rows_used()]
        return np.asarray(~(np.fmin.reduce(used) < np.fmax.reduce(used)))


def _runs_of_rows(rows: NDArray[Any], starts: Integers, length: int) -> NDArray[Any]:
    """Copy `length` rows of `[rows, columns]` from each start, as `[starts, length, columns]`."""
    if len(starts) == 1:
        # One table's forecast needs one run, and the view below would cost more than copying it.
        return rows[None, starts[0] : starts[0] + length].copy()
    every_run = sliding_window_view(rows, length, axis=0).transpose(0, 2, 1)
    return every_run[starts]


def touching(rows: Booleans, starts: Integers, length: int) -> Booleans:
    """Mark the windows of `length` rows that hold at least one of the marked `rows`."""
    marked_before = np.concatenate([[0], np.cumsum(rows)])
    return np.asarray(marked_before[starts + length] > marked_before[starts])
