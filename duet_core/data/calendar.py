"""The calendar and public holidays as known values, on the local clock and in NumPy alone."""

import warnings
import zoneinfo
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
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
from duet_core.messages import option

# These are times on the local clock, with no zone.
Wall = NDArray[np.datetime64]

# The holidays in one row's span are a category, so their count stops here.
MOST_COUNTED = 6

# A model lists holidays so many years ahead, which should outlast its use.
YEARS_AHEAD = 10

# Rows that are further apart than a quarter all hold about the same holidays.
_MOST_DAYS_IN_A_ROW = 100

# A year with a smaller share of the year before's holidays is listed only in part.
_LEAST_SHARE_LISTED = 0.6

# These are the known values that holidays give, each with its number of categories.
# "public holiday" is 1 on a holiday, 2 on the day before, 3 on the day after, and otherwise 0.
_FEATURES_OF_DAYS = {"public holiday": 4, "day off": 2}
_FEATURES_OF_LONGER_ROWS = {"holidays ahead": MOST_COUNTED + 1, "holidays behind": MOST_COUNTED + 1}
HOLIDAY_NAMES = (*_FEATURES_OF_DAYS, *_FEATURES_OF_LONGER_ROWS)

# These are the calendar's cycles, each with the values that it takes. Monday is weekday 0.
_CYCLES = {
    "minute": range(60),
    "hour": range(24),
    "weekday": range(7),
    "day": range(1, 32),
    "month": range(1, 13),
}

# The C library numbers the calendar's known values in this order.
CALENDAR_NAMES = (*_CYCLES, *HOLIDAY_NAMES)

_HOUR = np.timedelta64(1, "h")
_DAY = np.timedelta64(1, "D")
_WEEK = 7 * _DAY
_YEAR = 365 * _DAY

# NumPy counts time from the start of 1970, which was a Thursday.
_FIRST_YEAR = 1970
_FIRST_WEEKDAY = 3


def _elapsed(times: Wall, unit: str) -> Integers:
    """Count the whole minutes (m), hours (h), days (D), months (M) or years (Y) since 1970."""
    return times.astype(f"datetime64[{unit}]").astype(np.int64)


def _weekday(times: Wall) -> Integers:
    return (_elapsed(times, "D") + _FIRST_WEEKDAY) % 7


class Holidays(Struct, frozen=True, kw_only=True, dict=True):
    """A region's holidays, from a year before `first_year` to a year after `last_year`."""

    region: str
    first_year: int
    last_year: int
    weekend: tuple[int, ...]  # The weekdays that are off; Monday is 0.
    span: int  # The days that one row covers, and 1 for any shorter step.
    dates: tuple[date, ...]

    @cached_property
    def days(self) -> Integers:
        """The dates in order, as days since 1970 began."""
        return np.sort(np.array(self.dates, "datetime64[D]").astype(np.int64))

    @property
    def features(self) -> list[Feature]:
        """The known values that these holidays give to rows of this span."""
        counts = _FEATURES_OF_DAYS if self.span == 1 else _FEATURES_OF_LONGER_ROWS
        return [Feature(name, "calendar", tuple(range(count))) for name, count in counts.items()]

    def value(self, name: str, times: Wall) -> Integers:
        """Return one of those known values at these times on the local clock."""
        self._check_listed(times)
        day = _elapsed(times, "D")

        def count(start: int, stop: int) -> Integers:
            """Count the holidays from `start` days after each time to the day before `stop`."""
            before_start = np.searchsorted(self.days, day + start)
            before_stop = np.searchsorted(self.days, day + stop)
            return np.asarray(np.minimum(before_stop - before_start, MOST_COUNTED))

        if name == "public holiday":
            is_today = count(0, 1) > 0
            is_tomorrow = count(1, 2) > 0
            was_yesterday = count(-1, 0) > 0
            return np.select([is_today, is_tomorrow, was_yesterday], [1, 2, 3])
        if name == "day off":
            is_off = (count(0, 1) > 0) | np.isin(_weekday(times), self.weekend)
            return np.asarray(is_off, np.int64)
        if name == "holidays ahead":
            return count(0, self.span)
        return count(-self.span, 0)

    def _check_listed(self, times: Wall) -> None:
        years = _elapsed(times, "Y") + _FIRST_YEAR
        is_outside = (years < self.first_year) | (years > self.last_year)
        if is_outside.any():
            raise DataError(
                f"the model lists the holidays of {self.region} from {self.first_year} to "
                f"{self.last_year}, and this needs those of {years[is_outside][0]}. Train it again"
            )


def look_up(region: str, times: Wall) -> Holidays:
    """List the holidays of a region such as US or DE-BY, for a table with these local times."""
    with require_extras():
        import holidays

    country, subdivision = _parse_region(region, holidays.list_supported_countries())
    distinct_times = np.unique(times)
    span = max(round(np.median(np.diff(distinct_times)) / _DAY), 1)
    if span > _MOST_DAYS_IN_A_ROW:
        raise DataError(f"{option('holidays')} needs rows that are a quarter apart at most")

    start_year, end_year = (_elapsed(distinct_times[[0, -1]], "Y") + _FIRST_YEAR).tolist()
    # A short history's window reaches back before the table, by up to the table's own length.
    # Two more years cover the partial ones at its ends.
    first_year = start_year - (end_year - start_year) - 2
    wanted_last_year = max(end_year, date.today().year) + YEARS_AHEAD
    with warnings.catch_warnings():
        # The package warns of years that it lists in part, and those are cut off below.
        warnings.simplefilter("ignore")
        years = range(first_year - 1, wanted_last_year + 2)
        listed = holidays.country_holidays(country, subdivision, years)
    if not any(day.year == end_year for day in listed):
        raise DataError(
            f"no holidays of {region} are on record for {end_year}; mark them in a column, and "
            f"name it with {option('known')}"
        )

    last_week = (distinct_times[-1].astype("datetime64[D]") - np.arange(7)).tolist()
    return Holidays(
        region=f"{country}-{subdivision}" if subdivision else country,
        first_year=first_year,
        last_year=_last_whole_year(listed, end_year, wanted_last_year),
        weekend=tuple(sorted(day.weekday() for day in last_week if listed.is_weekend(day))),
        span=span,
        dates=tuple(sorted(listed)),
    )


def _parse_region(region: str, countries: Mapping[str, Any]) -> tuple[str, str | None]:
    """Return a region's country and any subdivision, spelled as the holidays package does."""
    country, _, subdivision = str(region).strip().upper().partition("-")
    if country not in countries:
        raise ConfigError(
            f"{option('holidays')} takes an ISO 3166 code such as US or DE-BY; no country is "
            f"{country!r}"
        )
    spellings = {name.upper(): name for name in countries[country]}
    if subdivision and subdivision not in spellings:
        raise ConfigError(
            f"{option('holidays')}: {country} has no region {subdivision!r}; it has "
            f"{', '.join(spellings.values()) or 'none'}"
        )
    return country, spellings.get(subdivision)


def _last_whole_year(dates: Iterable[date], start_year: int, wanted_year: int) -> int:
    """Return the last year that is listed in full. Lunar holidays are listed only so far ahead."""
    counts = Counter(day.year for day in dates)
    for year in range(start_year, wanted_year):
        if counts[year + 1] < _LEAST_SHARE_LISTED * counts[year]:
            return year
    return wanted_year


def named_zone(name: str) -> tzinfo:
    """Return the time zone with a name such as Europe/Berlin, or an offset such as UTC+01:00."""
    try:
        if name.startswith(("UTC+", "UTC-")):
            return datetime.strptime(name, "UTC%z").tzinfo or UTC
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        # Windows has no list of zones of its own.
        has_zones = bool(zoneinfo.available_timezones())
        advice = "use a name like Europe/Berlin" if has_zones else "run: pip install tzdata"
        raise ConfigError(f"unknown time zone {name!r}; {advice}") from error


def calendar_value(name: str, times: Wall, holidays: Holidays | None = None) -> Integers:
    """Return the minute, hour, weekday, day or month of each time, or what holidays make of it."""
    if holidays is not None and name not in _CYCLES:
        return holidays.value(name, times)
    if name == "minute":
        return _elapsed(times, "m") % 60
    if name == "hour":
        return _elapsed(times, "h") % 24
    if name == "weekday":
        return _weekday(times)
    if name == "day":
        month_starts = times.astype("datetime64[M]")
        return np.asarray(_elapsed(times, "D") - _elapsed(month_starts, "D") + 1)
    return _elapsed(times, "M") % 12 + 1


def calendar_values(features: Sequence[Feature], times: Wall, holidays: Holidays | None) -> Floats:
    """Return the calendar's known values at these times, `[*times.shape, calendar features]`."""
    names = [feature.name for feature in features if feature.kind == "calendar"]
    values = [calendar_value(name, times, holidays) for name in names]
    return np.stack(values, axis=-1, dtype=np.float32)


def supported(times: Wall, with_day: bool = False) -> list[Feature]:
    """Return each cycle that these training times step through and repeat often enough to learn.

    `with_day` adds the day of the month whatever the table's length, once a backtest has found it.
    """
    distinct_times = np.unique(times)
    if len(distinct_times) < 2:
        return []
    step = np.median(np.diff(distinct_times))
    length = distinct_times[-1] - distinct_times[0]
    is_learnable = {
        "minute": step < _HOUR and length >= _DAY,
        "hour": step < _DAY and length >= 3 * _DAY,
        "weekday": step < _WEEK and length >= 3 * _WEEK,
        # The day of the month is for paydays. Rows finer than days would overfit it.
        "day": with_day or (_DAY <= step < _WEEK and length >= 2 * _YEAR),
        "month": step < _YEAR and length >= 2 * _YEAR,
    }
    features = []
    for name, values in _CYCLES.items():
        if is_learnable[name] and np.ptp(calendar_value(name, distinct_times)) > 0:
            features.append(Feature(name, "calendar", tuple(values), mean=float(values[0])))
    return features
