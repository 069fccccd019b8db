"""Finding a table's frequency, or the reason why its times have none."""

import logging

import numpy as np
import pandas as pd

from duet_core.data.arrays import Integers
from duet_core.errors import DataError
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.resampling import Rule
from duet_core.tables.grid.timeaxis import DAY, TimeAxis, date_axis, number_axis
from duet_core.tables.values.zones import local_times, micros

log = logging.getLogger(__name__)

_SECONDS = {"W": 604_800, "D": 86_400, "h": 3600, "min": 60, "s": 1}
_MOST_STRAYS = 3
_LONG_JUMP = 30  # steps


def find_axis(rows: Rows, context: ReadContext, rule: Rule | None) -> tuple[TimeAxis, Integers]:
    """Return the time axis that the rows lie on, and each row's tick on it."""
    if rows.times is None or context.options.ignore_time:
        axis, ticks = TimeAxis(), count_rows(rows)
    elif isinstance(rows.times, pd.DatetimeIndex):
        axis = date_axis(rows.times, rows.series, context.frequency)
        # Days without rows stay out of a working week, unless they are to add up to zero.
        is_daily_level = rule and rule.span == DAY and rule.how != "sum"
        keeps_its_week = axis.unit == "business day" and is_daily_level
        if rule is not None and not keeps_its_week:
            axis = rule.axis(rows.times)
        if rule is None and axis.frequency != context.frequency:
            _check_no_stray_weekday(rows, axis)
        ticks = axis.ticks(rows.times)
    else:
        axis, ticks = number_axis(rows.times, rows.series)
    if not axis.step:
        raise DataError(
            "the time column needs two different times to show a frequency. To take the rows as "
            "consecutive steps, pass --ignore-time"
        )
    return axis, ticks


def _check_no_stray_weekday(rows: Rows, axis: TimeAxis) -> None:
    """One Saturday among weekdays would otherwise make a gap of every other Saturday."""
    if axis.unit not in ("day", "business day") or axis.step != 1:
        return
    assert isinstance(rows.times, pd.DatetimeIndex)
    days = local_times(rows.times).astype("datetime64[D]").astype(np.int64)
    present = days.min() + np.flatnonzero(np.bincount(days - days.min()))
    counts = np.bincount(present % 7, minlength=7)
    rare = (counts > 0) & (counts <= min(counts.max() // 5, _MOST_STRAYS))
    if rare.any() and counts.max() >= 0.8 * (np.ptp(days) / 7):
        row = int(rare[days % 7].argmax())
        time = rows.times[row]
        raise DataError(
            f"{time.date()} on {rows.lines.name} {rows.lines[row]} is a {time.day_name()}, and "
            "hardly any other row is. Remove such rows, or take the rows as consecutive steps "
            "with --ignore-time"
        )


def count_rows(rows: Rows) -> Integers:
    """Each row's number in its series, from 1, in order of time if there are times."""
    if rows.times is None and rows.column is None and rows.entities is None:
        return np.arange(1, len(rows.entity) + 1)
    order = pd.Series(np.zeros(len(rows.entity)) if rows.times is None else rows.times)
    if rows.column is None or rows.times is None:
        return order.groupby(rows.series).rank(method="first").to_numpy(np.int64)
    # The channels of a long table must stay side by side where one of them lacks a row.
    return order.groupby(rows.entity).rank(method="dense").to_numpy(np.int64)


def check_frequency(axis: TimeAxis, context: ReadContext) -> None:
    """Refuse a table whose frequency is not the model's, and warn if its clock may not be."""
    expected, schema = context.frequency, context.schema
    reads_clock = schema and any(one.kind == "calendar" for one in schema.known)
    has_own_zone = axis.zone and not context.options.timezone
    if reads_clock and has_own_zone and (axis.unit == "time" or axis.clock):
        log.warning(
            "the model learned its calendar from times with no zone, and these are in %s. If that "
            "is not the clock of its training table, name that clock with --timezone",
            axis.zone,
        )
    if expected is None or axis.frequency == expected:
        return
    if axis.frequency is None:
        if not context.options.ignore_time:
            log.warning("the table has no dates, so its rows are taken to be %s apart", expected)
        return
    raise DataError(
        f"the model was trained on data at frequency {expected}, and this table is at "
        f"{axis.frequency}. If it is finer, gather its rows with --resample, such as "
        f"{expected}:mean; otherwise train a model on it"
    )


def off_grid(rows: Rows, axis: TimeAxis, ticks: Integers) -> DataError:
    """Return the error that names a time which lies between the grid's steps."""
    phase, entity = pd.Series(ticks % axis.step), rows.entity
    # Blame the rarest phase, which need not be the one that differs from the first row.
    rarest = phase.groupby([entity, phase.to_numpy()]).transform("size")
    mixed = phase.groupby(entity).transform("nunique") > 1
    row = int(rarest.where(mixed, len(ticks)).argmin())
    where = f"{axis.describe(ticks[row])} is off the regular grid of the other times"
    where += f" ({rows.lines.name} {rows.lines[row]})"
    as_steps = "--ignore-time takes the rows as consecutive steps"
    if axis.frequency is None:
        return DataError(f"{where}. Correct it; or {as_steps}")
    assert isinstance(rows.times, pd.DatetimeIndex)
    seconds = np.median(np.diff(np.unique(micros(rows.times) / 1e6)))
    step = _round_step(float(seconds))
    return DataError(
        f"{where}. For readings that come a little early or late, --resample {step} moves each to "
        f"the nearest step. For events, choose a bin and how to gather them, as in --resample "
        f"1h:sum. Otherwise {as_steps}"
    )


def _round_step(seconds: float) -> str:
    """In the largest unit of which it is nearly a whole number."""
    if seconds > 27 * _SECONDS["D"]:
        return "M"
    for unit, size in _SECONDS.items():
        count = round(seconds / size)
        if abs(count * size - seconds) < 0.05 * seconds:
            return unit if count == 1 and unit.isupper() else f"{count}{unit}"
    return f"{max(round(1000 * seconds), 1)}ms"


def stray_time(rows: Rows, axis: TimeAxis, ticks: Integers) -> tuple[str, bool] | None:
    """Describe a time that lies far from all others, and say whether it is the latest."""
    distinct = np.unique(ticks)
    jumps = np.diff(distinct)
    at = int(jumps.argmax())
    before, after = distinct[: at + 1], distinct[at + 1 :]
    strays, others = (after, before) if len(after) <= len(before) else (before, after)
    if (
        len(strays) > _MOST_STRAYS
        or len(others) < 3 * len(strays)
        or jumps[at] < _LONG_JUMP * axis.step
    ):
        return None
    edges = axis.times(distinct[at : at + 2])
    most_of_a_year = axis.frequency is not None and (edges[1] - edges[0]).days > 200
    if jumps[at] < np.ptp(others) and not most_of_a_year:
        return None
    row = int(np.argmax(ticks == strays[0]))
    message = (
        f"{axis.describe(strays[0])} on {rows.lines.name} {rows.lines[row]} lies far from the "
        f"other times, which run from {axis.describe(others[0])} to {axis.describe(others[-1])}. "
        "Correct it, or remove that row"
    )
    return message, strays is after
