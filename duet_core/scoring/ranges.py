"""The ranges of the values that a model learned from, and the check of incoming values by them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.data.limits import BELOW_ZERO, rounded_outward
from duet_core.data.schema import Range, Task
from duet_core.data.windows import Windows
from duet_core.logs import log
from duet_core.tables import Table

_FAR = 4  # widths of the training range; growth and seasons stay well inside that
_TOO_SMALL = 10  # times below the small values of training
_OFTEN_FLAT = 0.25  # with this share of repeated values, a column is a flag or a sparse count
_MOST_NAMED = 5
_FEWEST_DISTINCT = 8  # flags and small counts have no bulk to lie far from
_FAR_FROM_BULK = 20  # widths of it


def measure_ranges(
    table: Table, rows: Booleans, earlier: Sequence[Range] | None = None
) -> tuple[Range, ...]:
    """Describe each column over these rows, and over what an `earlier` model learned from."""
    cells, entity = table.measured[rows], table.entity_of_row[rows]
    sizes = pd.DataFrame(np.where(cells == 0, np.nan, np.abs(cells)))
    small = np.nan_to_num(sizes.groupby(entity).quantile(0.25).min().to_numpy())
    repeats = (cells[1:] == cells[:-1]) & (entity[1:] == entity[:-1])[:, None]
    ranges = []
    for index, column in enumerate(cells.T):
        values = column[~np.isnan(column)].astype(np.float32)  # as a model reads them
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        changes = np.flatnonzero(np.concatenate([[True], ~repeats[:, index], [True]]))
        varies = repeats[:, index].sum() < _OFTEN_FLAT * len(column)
        longest = int(np.diff(changes).max()) if varies else None
        own = Range(*rounded_outward(low, high), float(f"{small[index]:.1e}"), longest)
        ranges.append(_joined(own, earlier[index]) if earlier else own)
    return tuple(ranges)


def _joined(one: Range, other: Range) -> Range:
    flat = max(one.flat, other.flat) if one.flat and other.flat else None
    low, high = min(one.low, other.low), max(one.high, other.high)
    return Range(low, high, min(one.small, other.small), flat)


@lru_cache(maxsize=256)
def _limits(ranges: tuple[Range, ...]) -> tuple[Floats, ...]:
    """Return each column's lowest and highest value, its least size and its longest run."""
    rows = [(one.low, one.high, one.small, one.flat or np.inf) for one in ranges]
    low, high, small, flat = np.array(rows).T
    with np.errstate(invalid="ignore"):
        margin = _FAR * (high - low) + 1e-6 * np.abs(high)
    lowest = np.maximum(low - margin, np.where(low >= 0, BELOW_ZERO, -np.inf))
    return lowest, high + margin, small / _TOO_SMALL, flat


class RangeCheck:
    """Collects the windows whose values are unlike those of training, and warns once of each kind.

    The world may really have changed, so only `InputCheck` refuses.
    """

    def __init__(self, table: Table, task: Task) -> None:
        self._table, self._lookback = table, task.lookback
        self._ranges = task.schema.ranges or ()
        self._findings: dict[str, dict[int, float]] = {}  # by kind and column, a value to quote
        self._entities: dict[str, set[int]] = {}

    def add(
        self, entities: Integers, history: Floats, known: Floats | None, observed: Booleans | None
    ) -> Booleans:
        """Check the inputs of a batch of windows, and mark those that have a finding."""
        table = self._table
        if not self._ranges:
            return np.zeros(len(history), bool)
        least, most = history.min(1), history.max(1)
        if table.known and known is not None:
            columns = known[..., : len(table.known)]
            least, most = np.hstack([least, columns.min(1)]), np.hstack([most, columns.max(1)])
        lowest, highest, too_small, flat = _limits(self._ranges)
        size = np.maximum(most, -least)
        below, above = least < lowest, most > highest
        kinds = {
            "far": (below | above, np.where(below, least, most)),
            "small": ((size < too_small) & (size > 0), most),
            "stuck": ((least == most) & (self._lookback > 2 * flat + 1), most),
        }
        found = np.zeros(len(history), bool)
        for kind, (cells, values) in kinds.items():
            if cells.any():
                found |= self._record(kind, entities, cells, values, observed)
        return found

    def _record(
        self,
        kind: str,
        entities: Integers,
        cells: Booleans,
        values: Floats,
        observed: Booleans | None,
    ) -> Booleans:
        channels = len(self._table.channels)
        cells[:, channels:] &= np.array([one.kind == "number" for one in self._table.known], bool)
        if kind == "stuck":  # a plan may be constant, and filled gaps have a note of their own
            cells[:, channels:] = False
            cells[:, :channels] &= True if observed is None else observed.all(1)
        for column in np.flatnonzero(cells.any(0)).tolist():
            value = float(values[cells[:, column].argmax(), column])
            self._findings.setdefault(kind, {}).setdefault(column, value)
        self._entities.setdefault(kind, set()).update(entities[cells.any(1)].tolist())
        return np.asarray(cells.any(1))

    def warn(self) -> None:
        """Log one warning for each kind of finding."""
        for kind, findings in self._findings.items():
            finding, advice = _WORDING[kind]
            parts = [
                f"{self._table.columns[column]!r} {finding.format(value, self._lookback)}, where "
                f"training saw {self._ranges[column].low:.6g} to {self._ranges[column].high:.6g}"
                for column, value in list(findings.items())[:_MOST_NAMED]
            ]
            if rest := len(findings) - len(parts):
                parts.append(f"{rest:,} more columns do too")
            where = self._table.in_entities(np.array(sorted(self._entities[kind])))
            advice = advice.format(*findings.values())
            log.warning("unlike training%s: %s. %s", where, "; ".join(parts), advice)


_WORDING = {
    "far": (
        "holds {0:.7g}",
        "Forecasts from such values are not to be trusted. Check the units and --decimal; for a "
        "value that stands for a gap, pass --missing",
    ),
    "small": ("reaches only {0:.7g} in {1} rows", "Check the units, and --decimal"),
    "stuck": (
        "stays at {0:.7g} for {1} rows",
        "It always varied then. If it has really stopped, the forecast stands; if that value "
        "means no reading, pass --missing {0:.7g}",
    ),
}


def note_unusual_windows(table: Table, task: Task, windows: Windows) -> float:
    """Check every window of a backtest, and return the share that have a finding."""
    check, found = RangeCheck(table, task), 0
    for batch in windows.batches():
        inputs = batch.history(), batch.known_values(), batch.history_observed()
        found += int(check.add(batch.entities(), *inputs).sum())
    # The last outcomes are in no window's history, and a sentinel there would spoil the scores.
    last = windows[np.flatnonzero(np.diff(windows.starts, append=-1) != 1)]
    for batch in last.batches():
        whole = replace(batch, lookback=batch.lookback + batch.horizon, horizon=0)
        check.add(whole.entities(), whole.history(), whole.known_values(), whole.history_observed())
    check.warn()
    return found / len(windows)


def note_far_values(table: Table) -> None:
    """Warn of a value that lies so far from its column's others that it may be a mistake."""
    for name, column in zip(table.columns, table.measured.T, strict=True):
        distinct = np.unique(column[~np.isnan(column)])
        if len(distinct) < _FEWEST_DISTINCT:
            continue
        trimmed = max(len(distinct) // 20, 1)
        low, high = distinct[trimmed], distinct[-1 - trimmed]
        value = max(distinct[[0, -1]], key=lambda one: max(low - one, one - high) * bool(one))
        is_far = max(low - value, value - high) > _FAR_FROM_BULK * (high - low)
        if value and (is_far or (value < BELOW_ZERO and distinct[1] >= 0)):
            log.warning(
                "%r has %.10g at %s, far from its other values. If that is no reading, pass "
                "--missing %.10g",
                *(name, value, table.place(int(np.argmax(column == value))), value),
            )
