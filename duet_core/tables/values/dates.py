"""Text to timestamps, in the spellings that have one sensible reading."""

import logging
import re
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from duet_core.errors import ConfigError, DataError
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column
from duet_core.tables.values.short_dates import full_dates
from duet_core.tables.values.zones import split_offsets, with_offsets

log = logging.getLogger(__name__)

TIME_NAMES = (
    "date",
    "datetime",
    "timestamp",
    "time",
    "ds",
    "ts",
    "epoch",
    "period",
    "step",
    "year",
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_LIKE = re.compile(
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}(?!\d|,)|\d{{4}}[-/]\d\d?$|\d\d?[-/]\d{{4}}$"
    rf"|\d{{4}} \d\d? \d\d?\b|\d\d? \d\d? \d{{4}}\b"
    rf"|\d{{8}}[t ]\d|\d{{4}}[- ]?[qwm]\d|q[1-4][- ]\d{{4}}|(?=.*\d\d).*\b{_MONTH}\b"
    rf"|{_MONTH}\.? \d$|\d[- ]{_MONTH}$",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+")
_CLOCK = r"\d\d?(?::\d\d(?::\d\d(?:\.\d+)?)?|\.\d\d\.\d\d)(?: ?[AaPp][Mm])?"
_UNTIL = "(?: ?[-\u2013] ?| to )"
_MIDNIGHT = r"([ T])24(:00(?::00)?)(\D|$)"
# Spellings that pandas does not read, or reads as something else.
_REWRITES = (
    ("[\xa0\u202f]", " "),
    # Of a period from a start to an end, the start.
    ("^(.*\\d[-/.]\\d.*?)(?: [-\u2013] | to ).*\\d[-/.]\\d.*$", r"\1"),
    (r"^(\d{4}-\d\d-\d\d[^/]*)/\d{4}-.*$", r"\1"),
    (f"^(.*[ T]{_CLOCK})(?: [-\u2013] |\u2013| to ){_CLOCK}$", r"\1"),
    (r"^(\d{4}) (\d\d?) (\d\d?)\b", r"\1-\2-\3"),
    (r"^(\d\d?) (\d\d?) (\d{4})\b", r"\1-\2-\3"),
    (r"(\d[ T]\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3"),
    (r"^(\d\d?)[-/](\d{4})$", r"\2-\1"),
    (r"^(\d{4})[mM](\d\d?)$", r"\1-\2"),
    (r"^[qQ]([1-4])[- ](\d{4})$", r"\2Q\1"),
    (r"^(\d{4})[- ][qQ]([1-4])$", r"\1Q\2"),
    (r"^(\d{4})-?W(\d\d)$", r"\1-W\2-1"),
    (r"(:\d\d),(\d+)", r"\1.\2"),
)


def looks_like_date(cell: str) -> bool:
    """Tell whether a cell is spelled like a date."""
    return bool(_DATE_LIKE.match(cell)) and not _THOUSANDS.fullmatch(cell)


def is_typed_time(column: Column) -> bool:
    """Tell whether a column came with a type for times."""
    return column.kind == "M" or isinstance(column.values.dtype, pd.PeriodDtype)


def holds_dates(column: Column) -> bool:
    """Tell whether most of a column's first cells are dates."""
    if column.is_numeric or column.kind == "m":
        return False
    if is_typed_time(column):
        return True
    return 2 * sum(map(looks_like_date, column.sample)) > len(column.sample)


def holds_clock(column: Column) -> bool:
    """Whether it is a time of day, or a span between two."""
    cells = [] if column.is_numeric or column.kind in "Mm" else column.sample
    return bool(cells) and all(re.fullmatch(rf"{_CLOCK}(?:{_UNTIL}{_CLOCK})?", c) for c in cells)


def start_of_clock(column: Column) -> pd.Series:
    """Return each time of day, or the start of each span such as 13:00-14:00."""
    return column.text.str.replace(rf"^({_CLOCK}){_UNTIL}.*$", r"\1", regex=True)


def to_timestamps(column: Column, context: ReadContext, form: str | None) -> pd.DatetimeIndex:
    """Parse a column by a strftime format, or by its looks. A cell that fails gives NaT."""
    if isinstance(column.values.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(column.values).to_timestamp()
    if column.kind == "M":
        return pd.DatetimeIndex(column.values, copy=False)
    if form is None:
        try:
            return pd.DatetimeIndex(np.asarray(column.arrow_text.cast(pa.timestamp("us"))))
        except pa.ArrowInvalid:  # not plain ISO 8601 throughout
            pass
    codes, spellings = pd.factorize(column.text)
    text = pd.Series(spellings, name=column.name)
    if form is None or not form.endswith("DST"):
        text = _without_dst_mark(text, context)
    times = (
        _by_looks(text, context) if form is None else _past_24(text, partial(_by_format, form=form))
    )
    return times[codes]


def _without_dst_mark(text: pd.Series, context: ReadContext) -> pd.Series:
    """Some grids write DST after the autumn's repeated hour, whose passes a zone tells apart."""
    marked = text.str.endswith("DST")
    if not marked.any() or 2 * marked.sum() > len(text):
        return text
    if context.options.timezone is None:
        raise DataError(
            f"{text[marked].iloc[0]!r} in column {text.name!r} seems to be the hour that repeats "
            "when clocks go back. Name the zone with --timezone; if hour 1 runs from 00:00 to "
            "01:00, also pass --hour-ending"
        )
    return text.str.replace(r" ?DST$", "", regex=True)


def _past_24(text: pd.Series, parse: Callable[[pd.Series], pd.DatetimeIndex]) -> pd.DatetimeIndex:
    """Parse times among which 24:00 is the next day's midnight."""
    day_after = text.str.contains(re.sub(r"\((?!\?)", "(?:", _MIDNIGHT)).to_numpy(bool)
    if not day_after.any():
        return parse(text)
    times = parse(text.str.replace(_MIDNIGHT, r"\g<1>00\2\3", regex=True))
    return times + pd.to_timedelta(day_after.astype(int), "D")


def _by_format(text: pd.Series, form: str) -> pd.DatetimeIndex:
    if re.search("%[VUW]", form) and not re.search("%[uwaA]", form):  # a week needs a weekday
        text, form = text + " 1", form + " %u"
    has_year = re.search("%[YyG]", form)
    if not has_year:
        text, form = "2000 " + text, "%Y " + form  # a leap year, so that any day exists
    try:
        times = pd.to_datetime(text, format=form, errors="coerce", utc="%z" in form.lower())
    except (ValueError, re.error) as error:  # the second, where a code repeats
        raise ConfigError(f"--time-format {form!r} cannot be used: {error}") from error
    return pd.DatetimeIndex(times if has_year or times.hasnans else _with_years(times))


def _with_years(times: pd.Series) -> pd.Series:
    """Times that name no year, in the file's order: a fall in the month starts the next one."""
    passed = (times.dt.month.diff() < -6).cumsum()
    leap_days = passed[(times.dt.month == 2) & (times.dt.day == 29)]
    first = 2000 - int(leap_days.iloc[0]) if len(leap_days) else 2001
    log.warning("the times name no year, so they are taken to start in %d", first)
    spelled = (first + passed).astype(str) + times.dt.strftime("-%m-%d %H:%M:%S.%f")
    return pd.Series(pd.to_datetime(spelled, errors="coerce"))


def _by_looks(text: pd.Series, context: ReadContext) -> pd.DatetimeIndex:
    for pattern, replacement in _REWRITES:
        text = text.str.replace(pattern, replacement, regex=True)
    plain, minutes = split_offsets(_without_hyphened_ends(text), context.options.timezone)
    zoned = minutes.notna()
    if zoned.any() and not zoned.all():
        raise DataError(
            f"column {text.name!r} mixes times with a known UTC offset ({text[zoned].iloc[0]!r}) "
            f"and cells without ({text[~zoned].iloc[0]!r}). Write them all one way, or name their "
            "zone with --timezone"
        )
    wall = _past_24(plain, partial(_wall_clock, context=context))
    if not zoned.any():
        return wall
    return with_offsets(wall, minutes, context.options.timezone is not None)


def _without_hyphened_ends(text: pd.Series) -> pd.Series:
    """13:00-14:00 is a span, and 13:00-05:00 an offset, which moves by an hour at most."""
    hyphened = r"^(.* \d\d?:\d\d)-(\d\d?):\d\d$"
    hours = text[text.str.fullmatch(hyphened)].str.replace(hyphened, r"\2", regex=True).astype(int)
    if hours.empty or (hours.max() <= 12 and hours.max() - hours.min() <= 1):
        return text
    return text.str.replace(hyphened, r"\1", regex=True)


def _wall_clock(text: pd.Series, context: ReadContext) -> pd.DatetimeIndex:
    text = full_dates(text, context)
    # A lenient parser would make up a year, or drop letters that it takes for a zone.
    dated = text.where(text.str.contains(r"\d{4}|\d\D+\d\d\b") & ~text.str.fullmatch(_CLOCK))
    dated = dated.mask(text.str.contains(r":\d\d(?: ?[AP]M)? ?\(?[A-Z]{3,5}\)?$"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas advises on formats; failures show as NaT
        guess = guess_datetime_format(text.iloc[0])
        for form in filter(None, ("ISO8601", "%G-W%V-%u", guess, "mixed")):
            try:
                times = pd.DatetimeIndex(pd.to_datetime(dated, format=form, errors="coerce"))
            except ValueError as error:
                raise DataError(
                    f"cannot read the times in {text.name!r} ({error}). Give their format with "
                    "--time-format"
                ) from error
            if not times.hasnans:
                break
    return times
