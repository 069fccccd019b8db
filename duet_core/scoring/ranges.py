"""The ranges of the values that a model learned from, and the warning of values unlike them.

The world may really have changed, so nothing here refuses. `data/limits.py` has the refusals.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.limits import BELOW_ZERO, rounded_outward
from duet_core.data.schema import Range, Task
from duet_core.data.windows import Windows
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables import Table

# A value is far at this many widths beyond the training range. Growth and seasons stay inside.
_FAR = 4
# A range of one value has no width, so it gets this share of that value for float32's rounding.
_ROUNDING = 1e-6
# A column's small values are those at this quantile of its smallest entity's sizes.
_SMALL_QUANTILE = 0.25
# The smallest entity is sought among so many of the smallest on average, which spares a sort.
_SMALLEST_ENTITIES = 64
# A whole window this many times below the small values suggests a slipped decimal mark.
_TOO_SMALL = 10
# With this share of repeated values, a column is a flag or a sparse count, and may stay flat.
_OFTEN_FLAT = 0.25
# A window is stuck if it is flat for over this many times the longest flat run of training.
_TOO_LONG_FLAT = 2
# More columns than this would bury a warning's advice.
_MOST_NAMED = 5

_Kind = Literal["far", "small", "stuck"]


def measure_ranges(
    table: Table, rows: Booleans, earlier: Sequence[Range] | None = None
) -> tuple[Range, ...]:
    """Describe each column over the marked rows, and over what an `earlier` model learned from."""
    counts = np.add.reduceat(rows, table.offsets[:-1], dtype=np.int64)
    # These are the places, among the marked rows, at which an entity begins and the last ends.
    offsets = np.unique(np.concatenate([[0], counts.cumsum()]))
    ranges = [_range_of(column[rows], offsets) for column in table.measured.T]
    if earlier:
        ranges = [_joined(new, old) for new, old in zip(ranges, earlier, strict=False)]
    return tuple(ranges)


def _range_of(column: Floats, offsets: Integers) -> Range:
    """Describe one column, whose gaps are NaN. Figures are rounded, so none gives away a cell."""
    if np.isnan(column).all():
        return Range(0.0, 0.0, 0.0, 1 if len(column) else None)
    # A model reads its values as float32.
    low = float(np.float32(np.fmin.reduce(column)))
    high = float(np.float32(np.fmax.reduce(column)))
    low, high = rounded_outward(low, high)
    small = float(f"{_small_size(column, offsets):.1e}")
    return Range(low, high, small, _longest_flat_run(column, offsets))


def _small_size(column: Floats, offsets: Integers) -> float:
    """Return the lower quartile of the smallest entity's sizes, leaving zeros out."""
    sizes = np.abs(column)
    is_counted = sizes > 0
    sizes[~is_counted] = 0
    counts = np.add.reduceat(is_counted, offsets[:-1], dtype=np.int64)
    entities = np.flatnonzero(counts)
    mean_sizes = np.add.reduceat(sizes, offsets[:-1])[entities] / counts[entities]
    quartiles = []
    for entity in entities[mean_sizes.argsort()[:_SMALLEST_ENTITIES]]:
        of_entity = sizes[offsets[entity] : offsets[entity + 1]]
        quartiles.append(float(np.quantile(of_entity[of_entity > 0], _SMALL_QUANTILE)))
    return min(quartiles, default=0.0)


def _longest_flat_run(column: Floats, offsets: Integers) -> int | None:
    """Return the most rows in a row that hold one value, or None if the column is often flat."""
    is_repeat = column[1:] == column[:-1]
    is_repeat[offsets[1:-1] - 1] = False  # A run ends with its entity.
    repeats = np.flatnonzero(is_repeat)
    if len(repeats) >= _OFTEN_FLAT * len(column):
        return None
    # Within a run, a repeat's row and its rank among the repeats rise together.
    _, repeats_in_run = np.unique(repeats - np.arange(len(repeats)), return_counts=True)
    return int(repeats_in_run.max(initial=0)) + 1


def _joined(first: Range, second: Range) -> Range:
    return Range(
        low=min(first.low, second.low),
        high=max(first.high, second.high),
        small=min(first.small, second.small),
        flat=max(first.flat, second.flat) if first.flat and second.flat else None,
    )


class _Limits(NamedTuple):
    """The limits of what is usual, each `[columns]`."""

    lowest: Floats
    highest: Floats
    least_size: Floats
    longest_flat_run: Floats


@lru_cache(maxsize=256)
def _limits(ranges: tuple[Range, ...]) -> _Limits:
    low = np.array([column.low for column in ranges])
    high = np.array([column.high for column in ranges])
    with np.errstate(invalid="ignore"):  # A range may be infinite.
        margin = _FAR * (high - low) + _ROUNDING * np.abs(high)
    lowest_by_sign = np.where(low >= 0, BELOW_ZERO, -np.inf)
    flat_runs = np.array([column.flat or np.inf for column in ranges])
    return _Limits(
        lowest=np.maximum(low - margin, lowest_by_sign),
        highest=high + margin,
        least_size=np.array([column.small for column in ranges]) / _TOO_SMALL,
        longest_flat_run=_TOO_LONG_FLAT * flat_runs + 1,
    )


@dataclass
class _Findings:
    """Where values of one unusual kind were met."""

    value_of_column: dict[int, float] = field(default_factory=dict)  # The first one is quoted.
    entities: set[int] = field(default_factory=set)


class RangeCheck:
    """Collects the windows whose values are unlike those of training, and warns once of each kind.

    A window is unlike training if it has a far value, only tiny values, or one value throughout.
    """

    def __init__(self, table: Table, task: Task) -> None:
        self._table = table
        self._task = task
        self._ranges = task.schema.ranges or ()
        self._findings: dict[_Kind, _Findings] = {}

    def add(
        self, entities: Integers, history: Floats, known: Floats | None, observed: Booleans | None
    ) -> Booleans:
        """Check the inputs of a batch of windows, and mark the windows that have a finding."""
        if not self._ranges:
            return np.zeros(len(history), bool)
        channels = len(self._table.channels)
        least = np.fmin.reduce(history, axis=1)
        most = np.fmax.reduce(history, axis=1)
        if self._table.known and known is not None:
            # The calendar follows the table's known columns, and only numbers have a range.
            columns = known[..., : len(self._table.known)]
            is_checked = [
                feature.kind == "number" and place not in self._task.idle_known
                for place, feature in enumerate(self._table.known)
            ]
            least = np.hstack([least, np.where(is_checked, np.fmin.reduce(columns, 1), np.nan)])
            most = np.hstack([most, np.where(is_checked, np.fmax.reduce(columns, 1), np.nan)])
        limits = _limits(self._ranges)

        is_below = least < limits.lowest
        is_far = is_below | (most > limits.highest)
        if self._task.reads_raw_windows:
            # Such a model passes over an outlier, so only a window that is all far is a finding.
            is_all_far = (most < limits.lowest) | (least > limits.highest)
            is_far[:, :channels] = is_all_far[:, :channels]

        size = np.maximum(most, -least)
        is_small = (size > 0) & (size < limits.least_size)

        is_stuck = (least == most) & (self._task.lookback > limits.longest_flat_run)
        if is_stuck.any():
            is_stuck[:, channels:] = False  # A plan may well be constant.
            # A window with gaps may be flat because of them, and they have their own note.
            is_stuck[:, :channels] &= ~np.isnan(history).any(axis=1)
            if observed is not None:
                is_stuck[:, :channels] &= observed.all(axis=1)

        is_unusual = is_far | is_small | is_stuck
        if is_unusual.any():
            furthest = np.array(np.where(is_below, least, most), dtype=np.float64)
            self._record("far", entities, is_far, furthest)
            self._record("small", entities, is_small, most)
            self._record("stuck", entities, is_stuck, most)
        return np.asarray(is_unusual.any(axis=1))

    def _record(self, kind: _Kind, entities: Integers, is_found: Booleans, values: Floats) -> None:
        """Keep the findings of a batch. The last two arguments are `[windows, columns]`."""
        if not is_found.any():
            return
        findings = self._findings.setdefault(kind, _Findings())
        for column in np.flatnonzero(is_found.any(axis=0)).tolist():
            first_window = is_found[:, column].argmax()
            findings.value_of_column.setdefault(column, float(values[first_window, column]))
        findings.entities.update(entities[is_found.any(axis=1)].tolist())

    def warn(self) -> None:
        """Log one warning for each kind of finding."""
        for kind, findings in self._findings.items():
            named = list(findings.value_of_column.items())[:_MOST_NAMED]
            parts = [self._describe(kind, column, value) for column, value in named]
            if unnamed := len(findings.value_of_column) - len(named):
                parts.append(f"{unnamed:,} more columns do too")
            log.warning(
                "unlike training%s: %s. %s",
                self._table.in_entities(np.array(sorted(findings.entities))),
                "; ".join(parts),
                self._advice(kind, findings),
            )

    def _describe(self, kind: _Kind, column: int, value: float) -> str:
        rows = self._task.lookback
        finding = {
            "far": f"holds {value:.7g}",
            "small": f"reaches only {value:.7g} in {rows} rows",
            "stuck": f"stays at {value:.7g} for {rows} rows",
        }[kind]
        learned = self._ranges[column]
        name = self._table.columns[column]
        return f"{name!r} {finding}, where training saw {learned.low:.6g} to {learned.high:.6g}"

    def _advice(self, kind: _Kind, findings: _Findings) -> str:
        if kind == "stuck":
            value = next(iter(findings.value_of_column.values()))
            return (
                "It always varied then. If it has really stopped, the forecast stands; if that "
                f"value means no reading, pass {option('missing', f'{value:.7g}')}"
            )
        are_all_channels = max(findings.value_of_column) < len(self._table.channels)
        if self._task.reads_raw_windows and are_all_channels:
            return f"The forecast follows these values, so check the units and {option('decimal')}"
        if kind == "small":
            return f"Check the units, and {option('decimal')}"
        return (
            "Forecasts from such values are not to be trusted. Check the units and "
            f"{option('decimal')}; for a value that stands for a gap, pass {option('missing')}"
        )


def note_unusual_windows(table: Table, task: Task, windows: Windows) -> float:
    """Check every window of a backtest, and return the share of them that have a finding."""
    check = RangeCheck(table, task)

    def add(batch: Windows) -> Booleans:
        return check.add(
            batch.entities(), batch.history(), batch.known_values(), batch.history_observed()
        )

    unusual = sum(int(add(batch).sum()) for batch in windows.batches())
    # The last outcomes are in no window's history, and a sentinel there would spoil the scores.
    ends_a_run = np.diff(windows.starts, append=windows.starts[-1:]) != 1
    last_windows = windows[np.flatnonzero(ends_a_run)]
    with_outcomes = replace(last_windows, lookback=windows.lookback + windows.horizon, horizon=0)
    for batch in with_outcomes.batches():
        add(batch)
    check.warn()
    return unusual / len(windows)
