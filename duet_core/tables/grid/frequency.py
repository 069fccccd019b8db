"""Finding the time axis that a table's rows lie on, and checking it against the model's."""

from dataclasses import replace

import numpy as np
import pandas as pd

from duet_core.data.arrays import Floats, Integers
from duet_core.errors import DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.columns.rows import Rows
from duet_core.tables.context import ReadContext
from duet_core.tables.grid.rule import Rule
from duet_core.tables.grid.runs import blocks, in_order_of_time
from duet_core.tables.grid.timeaxis import (
    DAY,
    LAST_DAY,
    WEEKDAYS,
    WORKING_WEEK,
    TimeAxis,
    day_of_month,
    weekday,
)
from duet_core.tables.values.zones import local_times, micros

# Times that are plain numbers are followed to a millionth, as timestamps are.
_MOST_DECIMALS = 6
# Rounding that moves a number by less than this has lost none of its written digits.
_FLOAT_NOISE = 1e-9

# A sample of this many entities shows a large panel's step, if it has this many rows. Any row that
# is off that step is still refused.
_TELLING_ENTITIES = 200
_TELLING_ROWS = 5000

_SHORTEST_MONTH = 28  # days

# Pay comes twice a month, and crop reports three times. More fixed days would be chance.
_MOST_PARTS_OF_A_MONTH = 4

# One absent weekend in a daily series is more likely a gap. An unusual week needs more proof.
_FEWEST_CLOSED_WEEKENDS = 2
_FEWEST_UNUSUAL_WEEKS = 3

# An open day of the week has rows in this share of the weeks. Holidays take the rest.
_USUALLY_OPEN = 0.8

# A day of the week is a stray if it has rows so few times, and five times fewer than the fullest.
_MOST_STRAY_DAYS = 3
_STRAY_RATIO = 5


def find_axis(rows: Rows, context: ReadContext, rule: Rule | None) -> tuple[TimeAxis, Integers]:
    """Return the time axis that the rows lie on, and each row's tick on it."""
    if rows.times is None or context.options.ignore_time:
        return TimeAxis(), count_rows(rows)
    if not isinstance(rows.times, pd.DatetimeIndex):
        return _number_axis(rows.times, rows.entity, context)

    axis, ticks = _date_axis(rows, context, rule)
    if rule is not None:
        # Days without rows stay out of a working week, unless they are to add up to zero.
        keeps_its_week = axis.unit == "business day" and rule.span == DAY and not rule.adds_up
        if not keeps_its_week:
            axis = rule.axis(rows.times)
            ticks = axis.ticks(rows.times)
    if not axis.step:
        raise DataError(
            "the time column needs two different times to show a frequency. To take the rows as "
            f"consecutive steps, pass {option('ignore_time', True)}"
        )
    return axis, ticks


def count_rows(rows: Rows) -> Integers:
    """Return each row's number in its entity, from 1, in order of time if there are times."""
    if rows.times is None and rows.entities is None:
        return np.arange(1, len(rows.entity) + 1)
    order = pd.Series(np.zeros(len(rows.entity)) if rows.times is None else rows.times)
    return order.groupby(rows.entity).rank(method="first").to_numpy(np.int64)


def _find_step(ticks: Integers, entity: Integers, context: ReadContext) -> int:
    """Return the commonest distance between an entity's consecutive times, or 0 if none has two."""
    entity_count = int(entity.max()) + 1
    if entity_count == 1 and len(ticks) > 1:
        # One series in order, with one step throughout, is the commonest table and needs no more.
        changes = ticks[1:] - ticks[:-1]
        if changes[0] > 0 and not np.count_nonzero(changes != changes[0]):
            return int(changes[0])
    if entity_count > _TELLING_ENTITIES:
        is_sampled = np.arange(entity_count) % (entity_count // _TELLING_ENTITIES) == 0
        rows = np.flatnonzero(is_sampled[entity])
        if len(rows) >= _TELLING_ROWS:
            ticks = ticks[rows]
            entity = entity[rows]
    steps = _steps(ticks, entity)
    if not len(steps):
        return 0
    sizes, counts = np.unique(steps, return_counts=True)
    if context.options.fill_zero:
        # Where most rows may be absent, the commonest step may span several.
        return int(np.gcd.reduce(sizes))
    return int(sizes[counts.argmax()])


def _steps(ticks: Integers, entity: Integers) -> Integers:
    """Return the distance from each of an entity's different times to its next."""
    ticks, entity = in_order_of_time(ticks, entity)
    steps = ticks[1:] - ticks[:-1]
    return np.asarray(steps[(entity[1:] == entity[:-1]) & (steps > 0)])


def _number_axis(
    numbers: Floats, entity: Integers, context: ReadContext
) -> tuple[TimeAxis, Integers]:
    """Return an axis and ticks for plain numbers: step counts, years, or seconds from a start."""
    for decimals in range(_MOST_DECIMALS + 1):
        if np.abs(numbers.round(decimals) - numbers).max() <= _FLOAT_NOISE:
            break
    ticks = (numbers * 10**decimals).round().astype(np.int64)
    step = _find_step(ticks, entity, context) or 1
    return TimeAxis("number", step, decimals=decimals), ticks


def _date_axis(rows: Rows, context: ReadContext, rule: Rule | None) -> tuple[TimeAxis, Integers]:
    """Return the axis that timestamps lie on, and their ticks. A model settles a short table."""
    times = rows.times
    entity = rows.entity
    assert isinstance(times, pd.DatetimeIndex)
    wall = local_times(times).view(np.int64)
    clock = int(wall[0]) % DAY
    if context.frequency and len(times) == entity.max() + 1:
        # A single row for each entity shows no step.
        day = LAST_DAY if times.is_month_end.all() else int(times.day.max())
        axis = TimeAxis.of_frequency(context.frequency, times.tz, clock, day)
        return axis, axis.ticks(times)

    days = _whole_days(wall, clock)
    if days is None:
        ticks = micros(times)
        return TimeAxis("time", _find_step(ticks, entity, context), times.tz), ticks

    daily = TimeAxis("day", _find_step(days, entity, context), times.tz, clock)
    present = _distinct_days(days)
    axis = (
        _monthly_axis(daily, present, days, entity, context)
        or _parts_of_months_axis(daily, present, context.frequency)
        or _working_week_axis(daily, present, context)
        or daily
    )
    absence_is_settled = rule is not None or context.options.fill_zero
    if axis.frequency != context.frequency and not absence_is_settled:
        _check_no_stray_weekday(rows, axis, present)
    return axis, axis.ticks_of_days(days)


def _whole_days(wall: Integers, clock: int) -> Integers | None:
    """Return the days since 1970 began, if every time is at this time of day."""
    if int(wall[min(1, len(wall) - 1)]) % DAY != clock:
        return None
    days = wall // DAY
    for block in blocks(len(days)):
        if (days[block] * DAY + clock != wall[block]).any():
            return None
    return days


def _distinct_days(days: Integers) -> Integers:
    """Return the days that occur, in order."""
    first = days.min()
    occurs = np.zeros(days.max() - first + 1, bool)
    for block in blocks(len(days)):
        occurs[days[block] - first] = True
    return np.asarray(first + np.flatnonzero(occurs))


def _holds(axis: TimeAxis, present: Integers) -> bool:
    """Tell whether each of these days is one of the axis."""
    return np.array_equal(axis.days(axis.ticks_of_days(present)).view(np.int64), present)


def _monthly_axis(
    daily: TimeAxis, present: Integers, days: Integers, entity: Integers, context: ReadContext
) -> TimeAxis | None:
    """Return an axis of months, if all rows lie on the same day of theirs."""
    # Months differ in length, so the common divisor that `fill_zero` takes is a single day.
    if daily.step < _SHORTEST_MONTH and not (context.options.fill_zero and daily.step):
        return None
    latest_day = int(day_of_month(present.view("datetime64[D]")).max())
    for day in (LAST_DAY, latest_day, "first business", "last business"):
        axis = replace(daily, unit="month", day=day)
        if _holds(axis, present):
            return replace(axis, step=_find_step(axis.ticks_of_days(days), entity, context))
    return None


def _parts_of_months_axis(
    daily: TimeAxis, present: Integers, expected: str | None
) -> TimeAxis | None:
    """Return an axis of a few days in each month, such as the 1st and the 15th, if that fits."""
    if expected and expected.startswith("M("):
        axis = TimeAxis.of_frequency(expected, daily.zone, daily.clock, 1)
        return axis if daily.step < _SHORTEST_MONTH and _holds(axis, present) else None
    if len(present) < 2 or np.diff(present).min() == 1 or daily.step >= _SHORTEST_MONTH:
        return None
    if daily.step > 1 and not (np.diff(present) % daily.step).any():
        return None
    numbers = day_of_month(present.view("datetime64[D]"))
    ends_its_month = day_of_month((present + 1).view("datetime64[D]")) == 1
    with_last_days = np.unique(np.where(ends_its_month, LAST_DAY, numbers))
    # The 30th of February is its last day.
    without_february = np.unique(numbers[~(ends_its_month & (numbers < 30))])
    for month_days in sorted((with_last_days, without_february), key=len):
        axis = replace(daily, unit="part of a month", step=1, month_days=tuple(month_days.tolist()))
        has_come_twice = len(present) >= 2 * len(month_days)
        are_few = 2 <= len(month_days) <= _MOST_PARTS_OF_A_MONTH
        if are_few and has_come_twice and _holds(axis, present):
            return axis
    return None


def _working_week_axis(daily: TimeAxis, present: Integers, context: ReadContext) -> TimeAxis | None:
    """Return an axis of some days of the week, if the others never have rows."""
    expected = context.frequency
    if not 0 < daily.step < 7 or (expected == "D" and context.options.fill_zero):
        return None
    is_open = np.bincount(weekday(present), minlength=7) > 0
    open_days = [name for name, has_rows in zip(WEEKDAYS, is_open, strict=True) if has_rows]
    if expected == "B" or (expected or "").startswith("C("):
        remembered = TimeAxis.of_frequency(str(expected), daily.zone, daily.clock, 1)
        if set(open_days) <= set(remembered.week.split()):
            return remembered
    if is_open.all():
        return None

    every_day = np.arange(present[0], present[-1] + 1)
    days_open = np.count_nonzero(is_open[weekday(every_day)])
    weeks_closed = (len(every_day) - days_open) // (7 - len(open_days))
    week = " ".join(open_days)
    if week == WORKING_WEEK:
        is_shown = daily.step == 1 and weeks_closed >= _FEWEST_CLOSED_WEEKENDS
    else:
        is_full = len(present) >= _USUALLY_OPEN * days_open
        is_repeated = len(open_days) > 1 and weeks_closed >= _FEWEST_UNUSUAL_WEEKS
        is_shown = expected is None and is_full and is_repeated
    return replace(daily, unit="business day", step=1, week=week) if is_shown else None


def _check_no_stray_weekday(rows: Rows, axis: TimeAxis, present: Integers) -> None:
    """Refuse one Saturday among weekdays, which would make a gap of every other Saturday."""
    if axis.unit not in ("day", "business day") or axis.step != 1:
        return
    assert isinstance(rows.times, pd.DatetimeIndex)
    counts = np.bincount(weekday(present), minlength=7)
    is_stray = (counts > 0) & (counts <= min(counts.max() // _STRAY_RATIO, _MOST_STRAY_DAYS))
    weeks = np.ptp(present) / 7
    if is_stray.any() and counts.max() >= _USUALLY_OPEN * weeks:
        row = int(is_stray[rows.times.day_of_week].argmax())
        time = rows.times[row]
        raise DataError(
            f"{time.date()} on {rows.lines.name} {rows.lines[row]} is a {time.day_name()}, and "
            "hardly any other row is. Remove such rows, or take the rows as consecutive steps "
            f"with {option('ignore_time', True)}"
        )


def check_frequency(axis: TimeAxis, context: ReadContext) -> None:
    """Refuse a table whose frequency is not the model's, or whose clock may not be."""
    has_clock = axis.unit == "time" or axis.clock
    if context.schema and axis.zone and has_clock and not context.options.timezone:
        advice = f"name the clock of its training table with {option('timezone')}"
        context.schema.check_zone(str(axis.zone), advice)
    expected = context.frequency
    if expected is None or axis.frequency == expected:
        return
    if axis.frequency is None:
        if not context.options.ignore_time:
            log.warning("the table has no dates, so its rows are taken to be %s apart", expected)
        return
    advice = "Train a model on it"
    if not expected.startswith("M("):
        # Daily bins keep a working week.
        step = "D" if expected.startswith(("B", "C(")) else expected
        advice = (
            f"If it is finer, gather its rows, as with {option('resample', f'{step}:mean')}; "
            "otherwise train a model on it"
        )
    raise DataError(
        f"the model was trained on data at frequency {expected}, and this table is at "
        f"{axis.frequency}. {advice}"
    )
