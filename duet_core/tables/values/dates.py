"""Converting text to timestamps, in the spellings that have one sensible reading."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from duet_core.errors import ConfigError, DataError
from duet_core.logs import log
from duet_core.messages import option
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import SAMPLE_SIZE, Column
from duet_core.tables.values.date_order import in_unmistakable_order
from duet_core.tables.values.date_text import CLOCK, holds_dates, is_typed_time, with_english_months
from duet_core.tables.values.weeks import read_weeks
from duet_core.tables.values.zones import split_offsets, with_offsets

# These two formats spell a numbered week. Only the first is also a format of strftime.
ISO_WEEKS = "%G%V"
EPIDEMIOLOGICAL_WEEKS = "epiweeks"

# These two formats say that a column holds numbers, and what they count.
FORMATS_OF_NUMBERS = ("steps", "spreadsheet")

# pandas does not read these spellings, or reads them as something else.
_RESPELLINGS = (
    # A no-break space is a space.
    ("[\xa0\u202f]", " "),
    # A span counts as its start, in "1/2/2024 - 7/2/2024", "2024-02-01/2024-02-07" and
    # "2024-02-01 13:00 - 14:00".
    ("^(.*\\d[-/.]\\d.*?)(?: [-\u2013] | to ).*\\d[-/.]\\d.*$", r"\1"),
    (r"^(\d{4}-\d\d-\d\d[^/]*)/\d{4}-.*$", r"\1"),
    (f"^(.*[ T]{CLOCK})(?: [-\u2013] |\u2013| to ){CLOCK}$", r"\1"),
    # Spaces separate the parts of "2024 01 31" and "31 01 2024", and points those of "18.00.00".
    (r"^(\d{4}) (\d\d?) (\d\d?)\b", r"\1-\2-\3"),
    (r"^(\d\d?) (\d\d?) (\d{4})\b", r"\1-\2-\3"),
    (r"(\d[ T]\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3"),
    # "01/2024" and "2024M01" are months.
    (r"^(\d\d?)[-/](\d{4})$", r"\2-\1"),
    (r"^(\d{4})-?[mM](\d\d?)$", r"\1-\2"),
    # "Q1 2024" and "2024-Q1" are quarters.
    (r"^[qQ]([1-4])[- ](\d{4})$", r"\2Q\1"),
    (r"^(\d{4})[- ][qQ]([1-4])$", r"\1Q\2"),
    # "2024-S1" and "2024H2" are half-years.
    (r"^(\d{4})[- ]?[SH]1$", r"\1-01"),
    (r"^(\d{4})[- ]?[SH]2$", r"\1-07"),
    # "[p]" is a footnote.
    (r" \[\w+\]$", ""),
    # A comma is the decimal mark of the seconds in "12:00:00,5".
    (r"(:\d\d),(\d+)", r"\1.\2"),
)

# The groups are a numbered week and any day within it, as in 2024-W05 or 2024-W05-3.
NUMBERED_WEEK = r"^(\d{4}[- ]?[Ww]\d\d?)(?:-([1-7]))?$"

_HAS_YEAR = r"\d{4}|\d\D+\d\d\b"
_DAY_AND_MONTH_FIRST = r"\d\d?[-/.] ?\d\d?[-/.]"
_ENDS_IN_ZONE_LETTERS = r":\d\d(?: ?[AP]M)? ?\(?[A-Z]{3,5}\)?$"

# The groups are a time, and the hour after its hyphen, as in "2024-01-31 13:00-14:00".
_HYPHENATED_CLOCKS = r"^(.* \d\d?:\d\d)-(\d\d?):\d\d$"
_LARGEST_NEGATIVE_OFFSET_HOURS = 12

# Every day of the year exists in this one.
_LEAP_YEAR = 2000


def format_for(column: Column, context: ReadContext) -> str | None:
    """Return the format that was given, or else the remembered one if it suits this column."""
    if is_typed_time(column):
        return None
    remembered = context.remembered.time_format
    if context.given.time_format or remembered is None:
        return context.given.time_format
    if remembered in FORMATS_OF_NUMBERS:
        return None if holds_dates(column) else remembered
    fits = to_timestamps(column.head(SAMPLE_SIZE), context, remembered).notna()
    return remembered if np.mean(fits) > 0.5 else None


def to_timestamps(column: Column, context: ReadContext, form: str | None) -> pd.DatetimeIndex:
    """Parse a column by a format, or by its looks if `form` is None. A bad cell gives NaT.

    Raises `DataError` where the cells could be read in two ways.
    """
    if column.kind == "M":
        return pd.DatetimeIndex(column.values, copy=False)
    if isinstance(column.values.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(column.values).to_timestamp()
    if form is None and (times := _as_plain_iso(column)) is not None:
        return times

    # A panel repeats its times, so each spelling is parsed once.
    codes, spellings = pd.factorize(column.text)
    text = pd.Series(spellings, name=column.name)
    if form is None or not form.endswith("DST"):
        text = _without_dst_mark(text, context)
    if form is None:
        times = _by_looks(text, context)
    elif form == EPIDEMIOLOGICAL_WEEKS:
        times = read_weeks(text, "epidemiological")
    elif form == ISO_WEEKS:
        times = read_weeks(text, "iso")
    else:
        times = _allowing_hour_24(text, lambda cells: _by_format(cells, form))
        if "%z" in form and times.tz is not None:
            times = _on_the_written_clock(times, text, context.options.timezone)
    return times[codes]


def _on_the_written_clock(
    in_utc: pd.DatetimeIndex, text: pd.Series, zone: str | None
) -> pd.DatetimeIndex:
    """Give times back the offsets in their `text`, so that a day starts at its own midnight."""
    _, minutes = split_offsets(text, zone)
    if minutes.hasnans:
        return in_utc
    wall = in_utc.tz_localize(None) + pd.to_timedelta(minutes.to_numpy(), "min")
    return with_offsets(wall, minutes, zone_named=zone is not None)


def _as_plain_iso(column: Column) -> pd.DatetimeIndex | None:
    """Return the times if every cell is ISO 8601 without a zone, which Arrow reads fastest."""
    try:
        # A cast that fails is slow, so the first cells are tried alone.
        column.arrow_text[:SAMPLE_SIZE].cast(pa.timestamp("us"))
        times = np.asarray(column.arrow_text.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:
        return None
    return pd.DatetimeIndex(times, copy=False)


def _without_dst_mark(text: pd.Series, context: ReadContext) -> pd.Series:
    """Remove the "DST" that some power grids write after the hour that repeats in autumn."""
    is_marked = text.str.endswith("DST")
    if not is_marked.any() or is_marked.mean() > 0.5:
        # After most of the times, the letters stand for a zone.
        return text
    if context.options.timezone is None:
        raise DataError(
            f"{text[is_marked].iloc[0]!r} in column {text.name!r} seems to be the hour that "
            f"repeats when clocks go back. Name the zone with {option('timezone')}; if hour 1 "
            f"runs from 00:00 to 01:00, also pass {option('hour_ending', True)}"
        )
    return text.str.replace(r" ?DST$", "", regex=True)


def _allowing_hour_24(
    text: pd.Series, parse: Callable[[pd.Series], pd.DatetimeIndex]
) -> pd.DatetimeIndex:
    """Parse times among which 24:00 is the next day's midnight."""
    if not text.str.contains("[ T]24:00").any():
        return parse(text)
    as_hour_0 = text.str.replace(r"([ T])24(:00(?::00)?)(\D|$)", r"\g<1>00\2\3", regex=True)
    is_hour_24 = (as_hour_0 != text).to_numpy(bool)
    return parse(as_hour_0) + pd.to_timedelta(np.where(is_hour_24, 1, 0), "D")


def _by_format(text: pd.Series, form: str) -> pd.DatetimeIndex:
    names_week = re.search("%[VUW]", form)
    names_weekday = re.search("%[uwaA]", form)
    if names_week and not names_weekday:
        # A week alone is no date to pandas, so it gets its Monday.
        text = text + " 1"
        form += " %u"
    names_year = re.search("%[YyG]", form)
    if not names_year:
        text = f"{_LEAP_YEAR} " + text
        form = "%Y " + form
    try:
        times = pd.to_datetime(text, format=form, errors="coerce", utc="%z" in form.lower())
    except (ValueError, re.error) as error:
        # pandas lets `re.error` through where a code repeats.
        raise ConfigError(f"{option('time_format', form)} cannot be used: {error}") from error
    if names_year or times.hasnans:
        return pd.DatetimeIndex(times)
    return _with_made_up_years(times)


def _with_made_up_years(times: pd.Series) -> pd.DatetimeIndex:
    """Give years to times that name none, in the order of the file."""
    is_newest_first = np.sign(times.diff().dt.total_seconds()).sum() < 0
    direction = -1 if is_newest_first else 1
    # A fall of over half a year starts the next year. A smaller one is a row out of order.
    years_passed = (times.iloc[::direction].dt.month.diff() < -6).cumsum().iloc[::direction]
    years_with_leap_day = years_passed[(times.dt.month == 2) & (times.dt.day == 29)]
    if len(years_with_leap_day):
        first_year = _LEAP_YEAR - int(years_with_leap_day.iloc[0])
    else:
        first_year = _LEAP_YEAR + 1
    log.warning("the times name no year, so they are taken to start in %d", first_year)
    text = (first_year + years_passed).astype(str) + times.dt.strftime("-%m-%d %H:%M:%S.%f")
    return pd.DatetimeIndex(pd.to_datetime(text, errors="coerce"))


def _by_looks(text: pd.Series, context: ReadContext) -> pd.DatetimeIndex:
    for pattern, replacement in _RESPELLINGS:
        text = text.str.replace(pattern, replacement, regex=True)
    if text.str.fullmatch(NUMBERED_WEEK).mean() > 0.5:
        return _numbered_weeks(text)
    local_text, minutes = split_offsets(_without_span_ends(text), context.options.timezone)
    has_offset = minutes.notna()
    if has_offset.any() and not has_offset.all():
        raise DataError(
            f"column {text.name!r} mixes times with a known UTC offset "
            f"({text[has_offset].iloc[0]!r}) and cells without ({text[~has_offset].iloc[0]!r}). "
            f"Write them all one way, or name their zone with {option('timezone')}"
        )
    wall = _allowing_hour_24(local_text, lambda cells: _wall_clock(cells, context))
    if not has_offset.any():
        return wall
    return with_offsets(wall, minutes, zone_named=context.options.timezone is not None)


def _numbered_weeks(text: pd.Series) -> pd.DatetimeIndex:
    parts = text.str.extract(NUMBERED_WEEK)
    mondays = read_weeks(parts[0].fillna(""), "iso")
    days_after_monday = parts[1].fillna("").replace("", "1").astype(int).to_numpy() - 1
    return mondays + days_after_monday.astype("timedelta64[D]")


def _without_span_ends(text: pd.Series) -> pd.Series:
    """Cut a span such as 13:00-14:00 to its start, but keep an offset such as 13:00-05:00."""
    hyphenated = text[text.str.fullmatch(_HYPHENATED_CLOCKS)]
    if hyphenated.empty:
        return text
    hours = hyphenated.str.replace(_HYPHENATED_CLOCKS, r"\2", regex=True).astype(int)
    # Daylight saving moves an offset by an hour at most.
    if hours.max() <= _LARGEST_NEGATIVE_OFFSET_HOURS and hours.max() - hours.min() <= 1:
        return text
    return text.str.replace(_HYPHENATED_CLOCKS, r"\1", regex=True)


def _wall_clock(text: pd.Series, context: ReadContext) -> pd.DatetimeIndex:
    """Parse times without a zone, by the strictest format that fits them all."""
    text = in_unmistakable_order(with_english_months(text), context)
    # A lenient parser would make up a year, guess which number is the month, or drop letters that
    # it takes for a zone.
    has_year = text.str.contains(_HAS_YEAR) & ~text.str.fullmatch(CLOCK)
    is_in_doubt = text.str.match(_DAY_AND_MONTH_FIRST) | text.str.contains(_ENDS_IN_ZONE_LETTERS)
    readable = text.where(has_year & ~is_in_doubt)
    attempts = []
    with warnings.catch_warnings():
        # pandas warns with advice on formats. Its failures show as NaT.
        warnings.simplefilter("ignore")
        for form in filter(None, ("ISO8601", guess_datetime_format(text.iloc[0]), "mixed")):
            try:
                times = pd.DatetimeIndex(pd.to_datetime(readable, format=form, errors="coerce"))
            except ValueError as error:
                raise DataError(
                    f"cannot read the times in {text.name!r} ({error}). Give their format with "
                    f"{option('time_format')}"
                ) from error
            if not times.hasnans:
                return times
            attempts.append(times)
    # The attempt with the fewest failures blames the cell that is really wrong.
    return min(attempts, key=lambda attempt: np.count_nonzero(attempt.isna()))
