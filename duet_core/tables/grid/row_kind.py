"""Whether rows are readings or events, which decides what an absent or repeated row means.

A reading comes at each step of a clock, so an absent one is a gap and a repeated one is a mistake.
Events come when they will, so a bin without one is worth zero, and two may share a time.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Booleans, Floats, Integers
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import listing, option
from duet_core.table_options import RowKind
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.runs import in_order_of_time
from duet_core.tables.grid.timeaxis import DAY, WEEK
from duet_core.tables.values.zones import local_times, micros

# Holidays and lost rows break fewer than one step in ten of readings. Chance gives random events at
# most six regular steps in ten, whatever their rate. Between the two limits, the user is asked.
_REGULARITY_OF_READINGS = 0.9
_REGULARITY_OF_EVENTS = 0.7

# A step this near the usual one is the same step, which allows for jitter and for short months.
_STEP_TOLERANCE = 0.25

# A longer step is a habit, such as a night or a weekend, once it has come this many times.
_FEWEST_REPEATS_OF_A_HABIT = 3

# Fewer steps can look regular or irregular by chance, so longer series or a model's memory decide.
_FEWEST_TELLING_STEPS = 20

# The chance that so many amounts come in rising order is one in millions.
_FEWEST_RISES = 10


def kind_of_rows(rows: Rows, rule: Rule, context: ReadContext) -> RowKind:
    """Say whether the rows are events or readings. Where a sum hangs on a doubt, ask the user."""
    if rule.how == "count":
        return "events"
    if context.options.rows_are:
        return context.options.rows_are
    regularity, steps = _regularity(rows.take(of_channels(rows)))
    is_in_doubt = _REGULARITY_OF_EVENTS < regularity < _REGULARITY_OF_READINGS
    remembered = context.remembered.rows_seemed
    if remembered and (is_in_doubt or steps < _FEWEST_TELLING_STEPS):
        return remembered
    if is_in_doubt and rule.adds_up and not context.options.fill_zero:
        raise DataError(
            f"only {regularity:.0%} of the rows follow at the usual step, so they could "
            "be events or readings. If a time without a row is worth 0, as in a list of sales, "
            f"pass {option('rows_are', 'events')}. If its reading was lost, pass "
            f"{option('rows_are', 'readings')}"
        )
    kind: RowKind = "events" if regularity <= _REGULARITY_OF_EVENTS else "readings"
    context.found.rows_seemed = kind
    return kind


def of_channels(rows: Rows) -> Booleans:
    """Mark the rows that hold channels. A long table also has rows for its known values."""
    if rows.column is None:
        return np.ones(len(rows.entity), bool)
    return rows.column < len(rows.channels)


def _regularity(rows: Rows) -> tuple[float, int]:
    """Return the share of the table's steps that are regular, and the number of all steps.

    A step leads from one of a series' times to its next. It is regular if it has the usual length,
    and leads to about as many rows as it left: overlapping exports add or drop one at a time.

    A best seller has a row every day, so a panel is judged by the lower quartile of its series.
    """
    assert isinstance(rows.times, pd.DatetimeIndex)
    if not len(rows.entity):
        return 0.0, 0
    clock, series = in_order_of_time(local_times(rows.times).view(np.int64), rows.series)
    is_new = np.ones(len(clock), bool)
    is_new[1:] = (clock[1:] != clock[:-1]) | (series[1:] != series[:-1])
    firsts = np.flatnonzero(is_new)
    rows_at_time = np.diff(firsts, append=len(clock))
    clock = clock[firsts]
    series = series[firsts]

    is_step = series[1:] == series[:-1]
    if not is_step.any():
        return 0.0, 0
    steps = pd.DataFrame({"series": series[:-1], "start": clock[:-1], "length": np.diff(clock)})
    steps = steps[is_step]
    usual = steps["length"].quantile(0.5, interpolation="lower")
    is_usual = (steps["length"] - usual).abs() <= _STEP_TOLERANCE * usual
    if not is_usual.all():
        is_usual |= _is_habit(steps, DAY) | _is_habit(steps, WEEK)
    is_regular = is_usual & (np.abs(np.diff(rows_at_time))[is_step] <= 1)
    of_series = is_regular.groupby(steps["series"]).mean()
    is_telling = steps.groupby("series")["length"].sum() >= _FEWEST_TELLING_STEPS * usual
    if is_telling.any():
        of_series = of_series[is_telling]
    return float(of_series.quantile(0.25, interpolation="lower")), len(steps)


def _is_habit(steps: pd.DataFrame, cycle: int) -> pd.Series:
    """Mark the steps that their series mostly takes at that time of the day, or of the week."""
    occasion = steps.groupby(["series", steps["start"] % cycle], sort=False).ngroup().to_numpy()
    occasions = np.bincount(occasion)[occasion]
    repeats = steps.groupby([occasion, "length"], sort=False)["length"].transform("size")
    return (repeats >= _FEWEST_REPEATS_OF_A_HABIT) & (2 * repeats > occasions)


def without_rising_numbers(rows: Rows, rule: Rule, kind: RowKind, context: ReadContext) -> Rows:
    """Keep a number that only rises with time, such as a receipt's or a meter's, out of a sum."""
    if context.schema is not None or context.options.columns:
        return rows
    assert isinstance(rows.times, pd.DatetimeIndex)
    time = micros(rows.times)
    order = np.lexsort((time, rows.entity))
    rising = []
    for index, name in enumerate(rows.channels):
        chosen = order if rows.column is None else order[rows.column[order] == index]
        values = rows.values[chosen, index if rows.column is None else 0]
        if _only_rises(values, time[chosen], rows.entity[chosen], kind):
            rising.append(name)
    if not rising:
        return rows

    if kind == "events" and rows.column is None and len(rising) < len(rows.channels):
        log.warning(
            "left out %s, which only rises with time; %s keeps it",
            listing(rising),
            option("columns"),
        )
        places = [rows.channels.index(name) for name in rising]
        channels = tuple(name for name in rows.channels if name not in rising)
        return replace(rows, channels=channels, values=np.delete(rows.values, places, axis=1))
    if kind == "events":
        likely = f"a receipt's number. To count the rows, pass {_with_how(rule, 'count')}"
    else:
        likely = f"a meter. To keep its last reading in each bin, pass {_with_how(rule, 'last')}"
    raise DataError(
        f"{listing(rising)} only rises with time, so it is no amount to sum, and may be {likely}. "
        f"To sum it all the same, name the channels with {option('columns')}"
    )


def _with_how(rule: Rule, how: str) -> str:
    return option("resample", f"{rule.step}:{how}")


def _only_rises(values: Floats, time: Integers, entity: Integers, kind: RowKind) -> bool:
    """Tell whether a column, in order of entity and time, never falls and mostly rises."""
    has_value = ~np.isnan(values)
    if not has_value.any():
        return False
    values = values[has_value]
    time = time[has_value]
    entity = entity[has_value]
    # The rows of one time have no order, so a time's lowest is held to the last time's highest.
    is_new = np.ones(len(values), bool)
    is_new[1:] = (time[1:] != time[:-1]) | (entity[1:] != entity[:-1])
    firsts = np.flatnonzero(is_new)
    changes = np.minimum.reduceat(values, firsts)[1:] - np.maximum.reduceat(values, firsts)[:-1]
    changes = changes[np.diff(entity[firsts]) == 0]
    rises = np.count_nonzero(changes > 0)
    if rises < max(_FEWEST_RISES, len(changes) / 2) or (changes < 0).any():
        return False
    # No meter runs at an exactly even pace, so readings on a straight line are a trend.
    return kind == "events" or not np.allclose(changes, changes[0])
