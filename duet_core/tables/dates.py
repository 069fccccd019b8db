"""Cells to timestamps, in the spellings that people use."""

import logging
import re
import warnings
import zoneinfo
from datetime import timedelta, timezone

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from duet_core.data.arrays import Floats, Integers
from duet_core.errors import ConfigError, DataError
from duet_core.tables.numbers import as_text
from duet_core.tables.options import TableOptions

log = logging.getLogger(__name__)

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_LIKE = re.compile(
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}(?!\d|,)|\d{{4}}[-/]\d\d?$|\d\d?[-/]\d{{4}}$"
    rf"|\d{{8}}[t ]\d|\d{{4}}[- ]?[qwm]\d|q[1-4][- ]\d{{4}}|(?=.*\d\d).*\b{_MONTH}\b",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?", re.IGNORECASE)
_DAY_AND_MONTH = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?:[ ,T]+(.*))?$"
_OFFSET = r"^(.*\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$"
# Spellings that pandas does not read, or reads as something else.
_REWRITES = (
    (r"^(\d\d?)[-/](\d{4})$", r"\2-\1"),
    (r"^(\d{4})[mM](\d\d?)$", r"\1-\2"),
    (r"^[qQ]([1-4])[- ](\d{4})$", r"\2Q\1"),
    (r"^(\d{4})[- ][qQ]([1-4])$", r"\1Q\2"),
    (r"^([A-Za-z]{3})[- ](\d\d)$", r"1-\1-\2"),
    (r"^(\d{4})-?W(\d\d)$", r"\1-W\2-1"),
    (r"(:\d\d),(\d+)", r"\1.\2"),
    ("[\xa0\u202f]", " "),
)


def _sample(column: pd.Series) -> list[str]:
    return [cell for cell in as_text(column.head(30)) if cell]


def holds_dates(column: pd.Series) -> bool:
    if pd.api.types.is_datetime64_any_dtype(column) or isinstance(column.dtype, pd.PeriodDtype):
        return True
    if pd.api.types.is_numeric_dtype(column):
        return False
    cells = _sample(column)
    dates = sum(bool(_DATE_LIKE.match(c)) and not _THOUSANDS.fullmatch(c) for c in cells)
    return 2 * dates > len(cells)


def holds_clock(column: pd.Series) -> bool:
    cells = [] if pd.api.types.is_numeric_dtype(column) else _sample(column)
    return bool(cells) and all(_CLOCK.fullmatch(cell) for cell in cells)


def compact_format(column: pd.Series) -> str | None:
    """The format of dates written as bare digits, such as 20240131."""
    year = r"(?:19|20)\d\d"
    month = year + r"(?:0[1-9]|1[0-2])"
    day = month + r"(?:0[1-9]|[12]\d|3[01])"
    forms = {
        "%Y%m": month,
        "%G%V": year + r"(?:0[1-9]|[1-4]\d|5[0-3])",
        "%Y%m%d": day,
        "%Y%m%d%H": day + r"(?:[01]\d|2[0-3])",
        "%Y%m%d%H%M": day + r"\d{4}",
        "%Y%m%d%H%M%S": day + r"\d{6}",
    }
    cells = as_text(column)
    cells = cells[cells != ""]
    matching = (form for form, rule in forms.items() if cells.str.fullmatch(rule).all())
    return next(matching, None) if len(cells) else None


def dates_from_numbers(numbers: Floats, meant_as_dates: bool) -> pd.DatetimeIndex | None:
    """Unix times, or dates that lost their spreadsheet format, if that is what these are."""
    for unit, per_second in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if 5e8 < numbers.min() / per_second <= numbers.max() / per_second < 4e9:
            micros = (numbers / per_second * 1e6).round()
            log.info("read the times as Unix time in %s", unit)
            return pd.to_datetime(micros.astype(np.int64), unit="us", utc=True)
    repeating = not np.allclose(numbers, numbers.round(4), rtol=0, atol=1e-9)  # an hour is 0.041667
    if (meant_as_dates or repeating) and 20_000 < numbers.min() <= numbers.max() < 80_000:
        log.info("read the times as a spreadsheet's day numbers")
        return pd.to_datetime((numbers * 86_400).round(), unit="s", origin="1899-12-30")
    return None


def to_timestamps(column: pd.Series, options: TableOptions, rows_of: Integers) -> pd.DatetimeIndex:
    """Parse a time column. `rows_of` labels each row's series, to settle a repeated hour."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if pd.api.types.is_datetime64_any_dtype(column):
        times = pd.DatetimeIndex(column)
    else:
        codes, spellings = pd.factorize(as_text(column))
        times = _parse(pd.Series(spellings, name=column.name), options)[codes]
    if times.hasnans:
        at = int(times.isna().argmax())
        raise DataError(
            f"column {column.name!r} has {str(column.iloc[at])[:60]!r} on {column.index.name} "
            f"{column.index[at]}, which is not a date. Correct it, or remove that row"
        )
    return _in_zone(times, options.timezone, rows_of) if options.timezone else times


def _parse(text: pd.Series, options: TableOptions) -> pd.DatetimeIndex:
    if form := compact_format(text):
        if form == "%G%V":  # a week needs a weekday
            text, form = text + "1", "%G%V%u"
        return pd.DatetimeIndex(pd.to_datetime(text, format=form, errors="coerce"))
    for pattern, replacement in _REWRITES:
        text = text.str.replace(pattern, replacement, regex=True)
    zoned = text.str.fullmatch(_OFFSET)
    if not zoned.any():
        return _wall_clock(text, options)
    if not zoned.all():
        raise DataError(
            f"column {text.name!r} mixes times with a UTC offset ({text[zoned].iloc[0]!r}) and "
            f"cells without ({text[~zoned].iloc[0]!r}). Write them all one way"
        )
    wall = _wall_clock(text.str.replace(_OFFSET, r"\1", regex=True), options)
    spelled = text.str.replace(_OFFSET, r"\2", regex=True)
    offsets = pd.to_timedelta(spelled.map({one: _minutes(one) for one in spelled.unique()}), "min")
    instants = (wall - offsets.to_numpy()).tz_localize("UTC")
    if options.timezone or wall.hasnans:
        return instants
    latest = timezone(timedelta(seconds=offsets.iloc[int(instants.argmax())].total_seconds()))
    # Daily data keeps its hour on the wall when the offset changes; faster data keeps its pace.
    daily = (wall - wall.normalize()).nunique() == 1
    return wall.tz_localize(latest) if daily else instants.tz_convert(latest)


def _minutes(offset: str) -> int:
    if offset[0] not in "+-":
        return 0
    digits = offset[1:].replace(":", "")
    return int(offset[0] + "1") * (60 * int(digits[:2]) + int(digits[2:] or 0))


def _wall_clock(text: pd.Series, options: TableOptions) -> pd.DatetimeIndex:
    text = _year_first(text, options.date_order)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas advises on formats; failures show as NaT
        guess = guess_datetime_format(text.iloc[0])
        best = pd.DatetimeIndex([pd.NaT] * len(text))
        for form in filter(None, ("ISO8601", "%G-W%V-%u", guess, "mixed")):
            dated = text.where(text.str.contains(r"\d\d") & ~text.str.fullmatch(_CLOCK.pattern))
            try:
                best = pd.DatetimeIndex(pd.to_datetime(dated, format=form, errors="coerce"))
            except ValueError as error:
                raise DataError(f"cannot read the times in {text.name!r}: {error}") from error
            if not best.hasnans:
                break
    return best


def _year_first(text: pd.Series, order: str | None) -> pd.Series:
    """Respell dates such as 31/01/24 in the one order that cannot be misread."""
    named = text.str.fullmatch(r"\d\d?[- ][A-Za-z]{3}[- ]\d\d")
    if named.any():
        years = _full_years(text[named].str[-2:]).astype("string[pyarrow]")
        text = text.mask(named, text[named].str[:-2] + years)
    numeric = text.str.fullmatch(_DAY_AND_MONTH)
    if not numeric.any():
        return text
    parts = text[numeric].str.extract(_DAY_AND_MONTH).fillna("")
    first, second = parts[0].astype(int), parts[1].astype(int)
    if order is None:
        proofs = text[numeric][first > 12], text[numeric][second > 12]
        if len(proofs[0]) and len(proofs[1]):
            raise DataError(
                f"column {text.name!r} has both day-first ({proofs[0].iloc[0]!r}) and "
                f"month-first ({proofs[1].iloc[0]!r}) dates. Write them all one way"
            )
        if not any(map(len, proofs)) and (first != second).any():
            raise DataError(
                f"dates such as {text[numeric][first != second].iloc[0]!r} in column "
                f"{text.name!r} could have the day or the month first. Say which with "
                "--date-order day or --date-order month"
            )
        order = "day" if len(proofs[0]) else "month"
    day, month = (parts[0], parts[1]) if order == "day" else (parts[1], parts[0])
    year = _full_years(parts[2]).astype("string[pyarrow]")
    iso = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + " " + parts[3]
    # Blanked, or a lenient parser would swap an impossible month with its day.
    return text.mask(numeric, iso.str.strip().where(month.astype(int) <= 12, ""))


def _full_years(digits: pd.Series) -> pd.Series:
    years = digits.astype(int)
    if (years >= 100).all():
        return years
    latest = pd.Timestamp.now().year + 10
    log.info("two-digit years are read as %d to %d", latest - 99, latest)
    return years.where(years >= 100, latest - (latest - years) % 100)


def _in_zone(times: pd.DatetimeIndex, name: str, rows_of: Integers) -> pd.DatetimeIndex:
    try:
        zone = zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise ConfigError(f"unknown time zone {name!r}; use a name like Europe/Berlin") from error
    if times.tz is not None:
        return times.tz_convert(zone)
    # When clocks go back an hour repeats: its first pass is the one that comes first in time.
    keys = pd.DataFrame({"series": rows_of, "time": times})
    newest_first = np.sign(np.diff(times.to_numpy()).astype(np.int64)).sum() < 0
    summer = ~keys.duplicated(keep="last" if newest_first else "first").to_numpy()
    local = times.tz_localize(zone, ambiguous=summer, nonexistent="NaT")
    if local.hasnans:
        raise DataError(
            f"{times[local.isna()][0]} does not exist in {name}, whose clocks skip it. If these "
            "times ignore daylight saving, leave out --timezone"
        )
    return local
