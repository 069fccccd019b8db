"""Time zones: offsets and letters after a time, and local times that repeat or are skipped."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from duet_core.data.arrays import Integers
from duet_core.data.calendar import named_zone

_ZONED = (
    r"^(.*\d:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?) ?"
    r"\(?((?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?|Z|[A-Z]{3,5})\)?$"
)
# Letters that mean one offset wherever they are used, in hours. CST, IST and BST do not.
_LETTERS = (
    {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2}
    | {"EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AWST": 8, "AEST": 10, "AEDT": 11}
    | {"NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
)


def split_offsets(text: pd.Series, zone: str | None) -> tuple[pd.Series, pd.Series]:
    """Each cell without its zone, and that zone's offset in minutes: NaN where it has none."""
    letters = {name: 60.0 * hours for name, hours in _LETTERS.items()}
    if zone is not None:  # whose own letters are then no longer in doubt
        for month in (1, 7):
            moment = datetime(2024, month, 15, tzinfo=named_zone(zone))
            offset = moment.utcoffset() or timedelta()
            letters[str(moment.tzname())] = offset / timedelta(minutes=1)
    spelled = text.where(text.str.fullmatch(_ZONED), "").str.replace(_ZONED, r"\2", regex=True)
    minutes = spelled.map({one: _minutes(one, letters) for one in spelled.unique()}).astype(float)
    return text.mask(minutes.notna(), text.str.replace(_ZONED, r"\1", regex=True)), minutes


def _minutes(spelled: str, letters: dict[str, float]) -> float | None:
    if spelled in letters or not spelled[-1:].isdigit():
        return letters.get(spelled)
    signed = spelled.removeprefix("UTC").removeprefix("GMT")
    digits = signed[1:].replace(":", "")
    hours, minutes = (digits, "0") if len(digits) <= 2 else (digits[:-2], digits[-2:])
    return int(signed[0] + "1") * (60 * int(hours) + int(minutes))


def with_offsets(wall: pd.DatetimeIndex, minutes: pd.Series, zone_named: bool) -> pd.DatetimeIndex:
    """Apply UTC offsets to local times. Offsets name no zone, so the latest one is kept."""
    instants = (wall - pd.to_timedelta(minutes.to_numpy(), "min")).tz_localize("UTC")
    if zone_named or wall.hasnans:
        return instants
    latest = timezone(timedelta(minutes=minutes.iloc[int(instants.argmax())]))
    # Daily data keeps its hour on the wall when the offset changes; faster data keeps its pace.
    daily = (wall - wall.normalize()).nunique() == 1
    return wall.tz_localize(latest) if daily else instants.tz_convert(latest)


def in_zone(times: pd.DatetimeIndex, name: str, series: Integers) -> pd.DatetimeIndex:
    """Place times in a zone. One that its clocks skip gives NaT; `series` settles a repeat."""
    zone = named_zone(name)
    if times.tz is not None:
        return times.tz_convert(zone)
    # When clocks go back an hour repeats: its first pass is the one that comes first in time.
    keys = pd.DataFrame({"series": series, "time": times})
    newest_first = np.sign(np.diff(times.to_numpy()).astype(np.int64)).sum() < 0
    summer = ~keys.duplicated(keep="last" if newest_first else "first").to_numpy()
    return times.tz_localize(zone, ambiguous=summer, nonexistent="NaT")


def local_times(times: pd.DatetimeIndex) -> NDArray[np.datetime64]:
    """Return the times as their own zone's clock shows them."""
    return (times.tz_localize(None) if times.tz else times).values.astype(
        "datetime64[us]", copy=False
    )


def micros(times: pd.DatetimeIndex) -> Integers:
    """Return the microseconds since 1970 began in UTC."""
    naive = times.tz_convert(None) if times.tz else times
    return naive.values.astype("datetime64[us]", copy=False).view(np.int64)
