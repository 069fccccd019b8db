"""The calendar and public holidays as known values, on the local clock and in NumPy alone."""

import warnings
import zoneinfo
from collections import Counter
from collections.abc import Sequence
from datetime import UTC, date, datetime, tzinfo
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from duet_core.data.arrays import Floats, Integers
from duet_core.data.known import Feature
from duet_core.errors import ConfigError, DataError
from duet_core.extras import require_extras

MOST_COUNTED = 6  # holidays in the span of one row
YEARS_AHEAD = 10
# "public holiday" is 1 on one, 2 on the day before, 3 on the day after, and otherwise 0.
_OF_DAYS = {"public holiday": 4, "day off": 2}
_OF_LONGER_ROWS = dict.fromkeys(("holidays ahead", "holidays behind"), MOST_COUNTED + 1)
HOLIDAY_NAMES = (*_OF_DAYS, *_OF_LONGER_ROWS)
Wall = NDArray[np.datetime64]

_DAY = np.timedelta64(1, "D")
_RANGES = {
    "minute": range(60),
    "hour": range(24),
    "weekday": range(7),  # Monday is 0
    "day": range(1, 32),
    "month": range(1, 13),
}
CALENDAR_NAMES = (*_RANGES, *HOLIDAY_NAMES)  # in the order that C has them


class Holidays(Struct, frozen=True, kw_only=True, dict=True):
    """A region's holidays, from a year before `first_year` to a year after `last_year`."""

    region: str
    first_year: int
    last_year: int
    weekend: tuple[int, ...]  # Monday is 0
    span: int  # the days that one row covers, and 1 for any shorter step
    dates: tuple[date, ...]

    @cached_property
    def days(self) -> Integers:
        """The dates in order, as days since 1970 began."""
        return np.sort(np.array(self.dates, "datetime64[D]").astype(np.int64))

    @property
    def features(self) -> list[Feature]:
        counts = _OF_DAYS if self.span == 1 else _OF_LONGER_ROWS
        return [Feature(name, "calendar", tuple(range(count))) for name, count in counts.items()]

    def value(self, name: str, times: Any) -> Integers:
        """Return one of those known values at these times on the local clock."""
        years = times.astype("datetime64[Y]").astype(np.int64) + 1970
        if (outside := (years < self.first_year) | (years > self.last_year)).any():
            raise DataError(
                f"the model lists the holidays of {self.region} from {self.first_year} to "
                f"{self.last_year}, and this needs those of {years[outside][0]}. Train it again"
            )
        day = times.astype("datetime64[D]").astype(np.int64)

        def count(first: int, end: int) -> Integers:
            """Count the holidays from `first` days after each time to the day before `end`."""
            within = np.searchsorted(self.days, day + end) - np.searchsorted(self.days, day + first)
            return np.asarray(np.minimum(within, MOST_COUNTED))

        if name == "public holiday":
            return np.select([count(0, 1) > 0, count(1, 2) > 0, count(-1, 0) > 0], [1, 2, 3])
        if name == "day off":
            return np.maximum(count(0, 1), np.isin((day + 3) % 7, self.weekend))
        return count(0, self.span) if name == "holidays ahead" else count(-self.span, 0)


def look_up(region: str, times: Any) -> Holidays:
    """List the holidays of a region such as US or DE-BY, for a table with these local times."""
    with require_extras():
        import holidays

    country, _, subdivision = str(region).strip().upper().partition("-")
    supported = holidays.list_supported_countries()
    if country not in supported:
        raise ConfigError(
            f"--holidays takes an ISO 3166 code such as US or DE-BY; no country is {country!r}"
        )
    spelled = {name.upper(): name for name in supported[country]}
    if subdivision and subdivision not in spelled:
        raise ConfigError(
            f"--holidays: {country} has no region {subdivision!r}; it has "
            f"{', '.join(spelled.values()) or 'none'}"
        )
    distinct = np.unique(times)
    span = max(round(np.median(np.diff(distinct)) / np.timedelta64(1, "D")), 1)
    if span > 100:
        raise DataError("--holidays needs rows that are a quarter apart at most")
    start, end = (day.year for day in distinct[[0, -1]].astype("datetime64[D]").tolist())
    # Padded histories reach back before the table, by up to its own length.
    first, last = start - (end - start) - 2, max(end, date.today().year) + YEARS_AHEAD
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the years that it lists in part, which are cut below
        years = range(first - 1, last + 2)
        found = holidays.country_holidays(country, spelled.get(subdivision), years)
    counts = Counter(day.year for day in found)
    if not counts[end]:
        raise DataError(f"no holidays of {region} are on record for {end}; use a --known column")
    # Lunar holidays are listed only some years ahead.
    last = next((year for year in range(end, last) if counts[year + 1] < 0.6 * counts[year]), last)
    week = (distinct[-1].astype("datetime64[D]") - np.arange(7)).tolist()
    return Holidays(
        region="-".join(filter(None, (country, spelled.get(subdivision)))),
        first_year=first,
        last_year=last,
        weekend=tuple(sorted(day.weekday() for day in week if found.is_weekend(day))),
        span=span,
        dates=tuple(sorted(found)),
    )


def named_zone(name: str) -> tzinfo:
    """Return the time zone with a name such as Europe/Berlin, or an offset such as UTC+01:00."""
    try:
        if name.startswith(("UTC+", "UTC-")):
            return datetime.strptime(name, "UTC%z").tzinfo or UTC
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        has_zones = bool(zoneinfo.available_timezones())  # Windows brings none of its own
        advice = "use a name like Europe/Berlin" if has_zones else "run: pip install tzdata"
        raise ConfigError(f"unknown time zone {name!r}; {advice}") from error


def calendar_value(name: str, times: Wall, holidays: Holidays | None = None) -> Integers:
    """Return the minute, hour, weekday, day or month of each time, or what holidays make of it."""
    if holidays is not None and name not in _RANGES:
        return holidays.value(name, times)

    def count(unit: str) -> Integers:
        return times.astype(f"datetime64[{unit}]").astype(np.int64)

    if name == "minute":
        return count("m") % 60
    if name == "hour":
        return count("h") % 24
    if name == "weekday":
        return (count("D") + 3) % 7  # 1970 began on a Thursday
    if name == "day":
        first = times.astype("datetime64[M]").astype("datetime64[D]")
        return np.asarray(count("D") - first.astype(np.int64) + 1)
    return count("M") % 12 + 1


def calendar_values(features: Sequence[Feature], times: Wall, holidays: Holidays | None) -> Floats:
    """Return the calendar's known values at these times, `[*times.shape, calendar features]`."""
    names = [feature.name for feature in features if feature.kind == "calendar"]
    values = [calendar_value(name, times, holidays) for name in names]
    return np.stack(values, -1).astype(np.float32)


def supported(times: Wall) -> list[Feature]:
    """Return each cycle that these training times step through and repeat often enough to learn."""
    distinct = np.unique(times)
    if len(distinct) < 2:
        return []
    step, days = np.median(np.diff(distinct)), (distinct[-1] - distinct[0]) / _DAY
    holds = {
        "minute": step < np.timedelta64(1, "h") and days >= 1,
        "hour": step < _DAY and days >= 3,
        "weekday": step < 7 * _DAY and days >= 21,
        "day": _DAY <= step < 7 * _DAY and days >= 730,  # paydays; finer data would overfit it
        "month": step < 365 * _DAY and days >= 730,
    }
    return [
        Feature(name, "calendar", tuple(values), mean=float(values[0]))
        for name, values in _RANGES.items()
        if holds[name] and np.ptp(calendar_value(name, distinct)) > 0
    ]
