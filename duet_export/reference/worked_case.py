"""A worked case of encoding known values, by which a port to another language checks itself."""

from datetime import UTC, date, datetime, timedelta
from itertools import pairwise

import numpy as np

from duet_core.data.calendar import Holidays, named_zone
from duet_core.data.encoding import encode_known, wall_clock
from duet_core.data.known import Feature, from_columns
from duet_core.data.schema import Schema
from duet_export.formats.self_test import WorkedCase

# It is a leap year, so the week from 25 February has a 29th.
_USUAL_YEAR = 2024

# With this step, the hour and the minute change along with the day.
_STEP = timedelta(days=1, hours=1, minutes=7)
_DAYS_IN_A_WEEK = 7
_HOURS_IN_A_YEAR = 365 * 24


def worked_case(schema: Schema) -> WorkedCase | None:
    """Return a case that shows each weekday, a month's end, any clock change and any holiday."""
    if not schema.known:
        return None
    # A model's list of holidays ends, so the case lies in a year that it has in full.
    year = _USUAL_YEAR if schema.holidays is None else schema.holidays.last_year - 1
    start = datetime(year, 2, 25, 5, 45, tzinfo=UTC)
    times = [start + day * _STEP for day in range(_DAYS_IN_A_WEEK)]
    if schema.timezone:
        times += _around_clock_changes(schema.timezone, start)
    if schema.holidays is not None:
        times += _around_a_holiday(schema.holidays, start.date())
    if not schema.timezone:
        times = [time.replace(tzinfo=None) for time in times]

    texts = [time.isoformat() for time in times]
    columns = {feature.name: _cells(feature, len(times)) for feature in from_columns(schema.known)}
    return WorkedCase(
        times=texts,
        local_times=np.datetime_as_string(wall_clock(texts, schema), "s").tolist(),
        columns=columns,
        known=encode_known(schema, columns, texts).tolist(),
    )


def _around_clock_changes(zone: str, start: datetime) -> list[datetime]:
    """Return the hours on both sides of each change of the clock in the year from `start`."""
    clock = named_zone(zone)
    hours = [start + timedelta(hours=count) for count in range(_HOURS_IN_A_YEAR)]
    found = []
    for before, after in pairwise(hours):
        if before.astimezone(clock).utcoffset() != after.astimezone(clock).utcoffset():
            found += [before, after]
    return found


def _around_a_holiday(holidays: Holidays, start: date) -> list[datetime]:
    """Return noon on the last holiday in the year of `start`, and on the days before and after."""
    of_the_year = [day for day in holidays.dates if day.year == start.year]
    holiday = of_the_year[-1] if of_the_year else start
    noon = datetime(holiday.year, holiday.month, holiday.day, 12, tzinfo=UTC)
    return [noon + timedelta(days=days) for days in (-1, 0, 1)]


def _cells(feature: Feature, count: int) -> list[str | float]:
    """Make up a known column. Categories go backwards, so that no code equals its row's number."""
    if feature.kind == "number":
        return [float(row) for row in range(count)]
    return [str(feature.categories[-row % len(feature.categories)]) for row in range(count)]
