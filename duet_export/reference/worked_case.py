"""A worked case of encoding known values, made from none of the user's rows."""

from datetime import UTC, datetime, timedelta

import numpy as np

from duet_core.data.calendar import named_zone
from duet_core.data.encoding import encode_known, wall_clock
from duet_core.data.features import Feature, from_columns
from duet_core.data.schema import Schema
from duet_export.formats.selftest import WorkedCase

_HOUR, _DAY = timedelta(hours=1), timedelta(days=1)


def worked_case(schema: Schema) -> WorkedCase | None:
    """Return a case that shows each weekday, a month's end, any clock change and any holiday."""
    if not schema.known:
        return None
    year = 2024 if schema.holidays is None else schema.holidays.last_year - 1
    start = datetime(year, 2, 25, 5, 45, tzinfo=UTC)
    times = [start + step * (_DAY + _HOUR + timedelta(minutes=7)) for step in range(7)]
    if schema.timezone:
        times += _around_clock_changes(schema.timezone, start)
    if schema.holidays is not None:
        listed = [day for day in schema.holidays.dates if day.year == year]
        holiday = listed[-1] if listed else start.date()
        noon = datetime(holiday.year, holiday.month, holiday.day, 12, tzinfo=UTC)
        times += [noon + days * _DAY for days in (-1, 0, 1)]
    texts = [(one if schema.timezone else one.replace(tzinfo=None)).isoformat() for one in times]
    columns = {one.name: _values(one, len(times)) for one in from_columns(schema.known)}
    return WorkedCase(
        times=texts,
        local_times=np.datetime_as_string(wall_clock(texts, schema.timezone), "s").tolist(),
        columns=columns,
        known=encode_known(schema, columns, texts).tolist(),
    )


def _around_clock_changes(zone: str, start: datetime) -> list[datetime]:
    """Return the hours on both sides of each change of the clock in the year from `start`."""
    clock = named_zone(zone)
    hours = [start + count * _HOUR for count in range(365 * 24)]
    offsets = [hour.astimezone(clock).utcoffset() for hour in hours]
    changes = [at for at in range(1, len(hours)) if offsets[at] != offsets[at - 1]]
    return [hour for at in changes for hour in hours[at - 1 : at + 1]]


def _values(feature: Feature, count: int) -> list[str | float]:
    if feature.kind == "number":
        return [float(step) for step in range(count)]
    return [str(feature.categories[-step % len(feature.categories)]) for step in range(count)]
