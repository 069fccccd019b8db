"""Calendar values of times on the local clock, in NumPy alone."""

import zoneinfo
from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo

import numpy as np
from numpy.typing import NDArray

from duet_core.data.arrays import Floats, Integers
from duet_core.data.features import Feature
from duet_core.data.holidays import NAMES as HOLIDAY_NAMES
from duet_core.data.holidays import Holidays
from duet_core.errors import ConfigError

Wall = NDArray[np.datetime64]

_DAY = np.timedelta64(1, "D")
_RANGES = {
    "minute": range(60),
    "hour": range(24),
    "weekday": range(7),  # Monday is 0
    "day": range(1, 32),
    "month": range(1, 13),
}
NAMES = (*_RANGES, *HOLIDAY_NAMES)  # of every calendar value, in the order that C has them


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
    """Return the calendar's covariates at these times, `[*times.shape, calendar features]`."""
    names = [feature.name for feature in features if feature.kind == "calendar"]
    return np.stack([calendar_value(name, times, holidays) for name in names], -1).astype(
        np.float32
    )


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
