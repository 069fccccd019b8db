"""Time zones: offsets and letters after a time, and local times that repeat or are skipped."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Booleans, Integers
from duet_core.data.calendar import named_zone

# The first group is a time that ends in a clock. The second is its offset or its zone's letters.
_TIME_AND_ZONE = (
    r"^(.*\d:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?) ?"
    r"\(?((?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?|Z|[A-Z]{3,5})\)?$"
)

# These letters have one usual meaning, unlike CST, IST and BST. A named zone's own letters win.
_LETTERS_BY_HOURS = {
    -8: ("PST",),
    -7: ("MST", "PDT"),
    -6: ("MDT",),
    -5: ("EST",),
    -4: ("EDT",),
    0: ("Z", "UTC", "GMT", "WET"),
    1: ("WEST", "CET", "MEZ"),
    2: ("CEST", "MESZ", "EET"),
    3: ("EEST", "MSK"),
    8: ("AWST",),
    9: ("JST", "KST"),
    10: ("AEST",),
    11: ("AEDT",),
    12: ("NZST",),
    13: ("NZDT",),
}

# One of these days lies in summer time and the other in winter time, in either hemisphere.
_DAYS_IN_BOTH_SEASONS = (datetime(2024, 1, 15), datetime(2024, 7, 15))


def split_offsets(text: pd.Series, zone: str | None) -> tuple[pd.Series, pd.Series]:
    """Return each cell without its zone, and the zone's offset in minutes, or NaN if it has none.

    `zone` is the zone that the user named, whose letters are then not in doubt.
    """
    minutes_of_letters = _minutes_of_letters(zone)
    with_zone = text.where(text.str.fullmatch(_TIME_AND_ZONE), "")
    spellings = with_zone.str.replace(_TIME_AND_ZONE, r"\2", regex=True)
    minutes_of_spelling = {
        spelling: _offset_minutes(spelling, minutes_of_letters) for spelling in spellings.unique()
    }
    minutes = spellings.map(minutes_of_spelling).astype(float)
    without_zone = text.str.replace(_TIME_AND_ZONE, r"\1", regex=True)
    return text.mask(minutes.notna(), without_zone), minutes


def _minutes_of_letters(zone: str | None) -> dict[str, float]:
    minutes = {
        letters: 60.0 * hours
        for hours, spellings in _LETTERS_BY_HOURS.items()
        for letters in spellings
    }
    if zone is not None:
        for day in _DAYS_IN_BOTH_SEASONS:
            local = day.replace(tzinfo=named_zone(zone))
            offset = local.utcoffset() or timedelta()
            minutes[str(local.tzname())] = offset / timedelta(minutes=1)
    return minutes


def _offset_minutes(spelling: str, minutes_of_letters: dict[str, float]) -> float | None:
    """Read an offset such as CET, +01:00, +0100 or UTC-5. Unknown letters give None."""
    if spelling in minutes_of_letters or not spelling[-1:].isdigit():
        return minutes_of_letters.get(spelling)
    signed = spelling.removeprefix("UTC").removeprefix("GMT")
    digits = signed[1:].replace(":", "")
    has_minutes = len(digits) > 2
    minutes = 60 * int(digits[:-2]) + int(digits[-2:]) if has_minutes else 60 * int(digits)
    return -minutes if signed.startswith("-") else minutes


def with_offsets(wall: pd.DatetimeIndex, minutes: pd.Series, zone_named: bool) -> pd.DatetimeIndex:
    """Apply UTC offsets to local times. Offsets name no zone, so the latest one stands for it.

    If the user has named a zone, the result is in UTC, for `in_zone` to convert.
    """
    instants = (wall - pd.to_timedelta(minutes.to_numpy(), "min")).tz_localize("UTC")
    if zone_named or wall.hasnans:
        return instants
    latest_offset = timezone(timedelta(minutes=minutes.iloc[int(instants.argmax())]))
    # Daily rows keep their hour on the wall when the offset changes. Faster rows keep their pace.
    is_daily = (wall - wall.normalize()).nunique() == 1
    return wall.tz_localize(latest_offset) if is_daily else instants.tz_convert(latest_offset)


def in_zone(times: pd.DatetimeIndex, name: str, series: Integers) -> pd.DatetimeIndex:
    """Place times in a zone. A time that its clocks skip gives NaT.

    An hour repeats when clocks go back. `series` labels each row's series, within which the
    order of the rows tells the two passes apart.
    """
    zone = named_zone(name)
    if times.tz is not None:
        return times.tz_convert(zone)
    placed = times.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
    if not placed.hasnans:
        return placed
    in_doubt = np.flatnonzero(placed.isna())
    is_newest_first = np.sign(np.diff(micros(times))).sum() < 0
    if is_newest_first:
        in_doubt = in_doubt[::-1]
    is_first_pass = np.ones(len(times), bool)
    is_first_pass[in_doubt] = _in_first_pass(times[in_doubt], series[in_doubt])
    return times.tz_localize(zone, ambiguous=is_first_pass, nonexistent="NaT")


def _in_first_pass(times: pd.DatetimeIndex, series: Integers) -> Booleans:
    """Mark the rows of repeated hours, oldest first, that came before the clocks went back.

    The second pass starts where a series' times step back. If they do not do so exactly once,
    as with hourly rows, it holds each time that has come before.
    """
    rows = pd.DataFrame({"series": series, "time": micros(times), "day": times.normalize()})
    night = rows.groupby(["series", "day"]).ngroup()
    steps_back = (rows["time"].groupby(night).diff() < 0).groupby(night)
    steps_back_once = steps_back.transform("sum") == 1
    return np.asarray(np.where(steps_back_once, steps_back.cumsum() == 0, ~rows.duplicated()))


def local_times(times: pd.DatetimeIndex) -> NDArray[np.datetime64]:
    """Return the times as their zone's clock shows them, in microseconds."""
    wall = times.tz_localize(None) if times.tz else times
    return wall.values.astype("datetime64[us]", copy=False)


def micros(times: pd.DatetimeIndex) -> Integers:
    """Return the microseconds since 1970 began in UTC."""
    in_utc = times.tz_convert(None) if times.tz else times
    return in_utc.values.astype("datetime64[us]", copy=False).view(np.int64)
