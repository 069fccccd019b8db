"""Text to timestamps, in the spellings that have one sensible reading."""

import re
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.tseries.api import guess_datetime_format

from duet_core.errors import ConfigError, DataError
from duet_core.logs import log
from duet_core.tables.context import ReadContext
from duet_core.tables.values.cells import Column
from duet_core.tables.values.zones import split_offsets, with_offsets

TIME_NAMES: tuple[str, ...] = ("date", "datetime", "timestamp", "time", "ds", "ts", "epoch")
YEAR_NAMES = ("year", "yr", "yyyy", "fiscal year", "financial year")
TIME_NAMES += ("time period", "period", "step", *YEAR_NAMES)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_LIKE = re.compile(
    rf"\d{{1,4}}[-/.] ?\d{{1,2}}[-/.] ?\d{{1,4}}(?!\d|,)|\d{{4}}[-/]\d\d?$|\d\d?[-/]\d{{4}}$"
    rf"|\d{{4}} \d\d? \d\d?\b|\d\d? \d\d? \d{{4}}\b"
    rf"|\d{{8}}[t ]\d|\d{{4}}[- ]?[qwmsh]\d|q[1-4][- ]\d{{4}}|(?=.*\d\d).*\b{_MONTH}\b"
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
    (r"^(\d{4})-?[mM](\d\d?)$", r"\1-\2"),
    (r"^[qQ]([1-4])[- ](\d{4})$", r"\2Q\1"),
    (r"^(\d{4})[- ][qQ]([1-4])$", r"\1Q\2"),
    (r"^(\d{4})[- ]?[SH]1$", r"\1-01"),  # half-years
    (r"^(\d{4})[- ]?[SH]2$", r"\1-07"),
    (r" \[\w+\]$", ""),  # a footnote
    (r"^(\d{4})-?W(\d\d)$", r"\1-W\2-1"),
    (r"(:\d\d),(\d+)", r"\1.\2"),
)
_DAY_AND_MONTH = r"^(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4}|\d\d)(?:[ ,T]+(.*))?$"
_MONTH_AND_NUMBER = r"[A-Za-z]{3}[- ]\d\d"
_NO_YEAR = r"(?:[A-Za-z]{3,9}\.?[- ]\d\d?|\d\d?\.?[- ][A-Za-z]{3,9})(?:,? \d\d?:.*)?"


def looks_like_date(cell: str) -> bool:
    return bool(_DATE_LIKE.match(cell)) and not _THOUSANDS.fullmatch(cell)


def is_typed_time(column: Column) -> bool:
    return column.kind == "M" or isinstance(column.values.dtype, pd.PeriodDtype)


def holds_dates(column: Column) -> bool:
    """Tell whether most of a column's first cells are dates."""
    if column.is_numeric or column.kind == "m":
        return False
    if is_typed_time(column):
        return True
    # Offices publish a series' years first, and its finer periods below them.
    years = sum(len(cell) == 4 and cell.isdigit() for cell in column.sample)
    years *= bool(years) and looks_like_date(str(column.values[-1]))
    return 2 * (years + sum(map(looks_like_date, column.sample))) > len(column.sample)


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
        guess, tried = guess_datetime_format(text.iloc[0]), []
        for form in filter(None, ("ISO8601", "%G-W%V-%u", guess, "mixed")):
            try:
                tried.append(pd.DatetimeIndex(pd.to_datetime(dated, format=form, errors="coerce")))
            except ValueError as error:
                raise DataError(
                    f"cannot read the times in {text.name!r} ({error}). Give their --time-format"
                ) from error
            if "%V" in form:  # pandas 2 rolls a week that its year lacks into the next year
                years = np.array([tried[-1].strftime("%G").tolist(), text.tolist()], "U4")
                tried[-1] = pd.DatetimeIndex(tried[-1].where(years[0] == years[1]))
            if not tried[-1].hasnans:
                break
    return min(tried, key=lambda times: np.sum(times.isna()))  # so the wrong cell is blamed


def full_dates(text: pd.Series, context: ReadContext) -> pd.Series:
    """Respell dates such as 31/01/24 and Jan-24 in a way that cannot be misread."""
    text = _first_of_the_month(text)
    named = text.str.fullmatch(r"\d\d?[- ][A-Za-z]{3}[- ]\d\d")
    if named.any():
        years = _full_years(text[named].str[-2:]).astype("string[pyarrow]")
        text = text.mask(named, text[named].str[:-2] + years)
    numeric = text.str.fullmatch(_DAY_AND_MONTH)
    if not numeric.any():
        return text
    parts = text[numeric].str.extract(_DAY_AND_MONTH).fillna("")
    order: str | None = context.options.date_order
    if order is None:
        learned = context.remembered.date_order
        _check_year_is_last(text[numeric], parts)
        order = _proven_order(text[numeric], parts[0].astype(int), parts[1].astype(int), learned)
    context.found["date_order"] = order
    day, month = (parts[0], parts[1]) if order == "day" else (parts[1], parts[0])
    year = _full_years(parts[2]).astype("string[pyarrow]")
    iso = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + " " + parts[3]
    # Blanked, or a lenient parser would swap an impossible month with its day.
    return text.mask(numeric, iso.str.strip().where(month.astype(int) <= 12, ""))


def _first_of_the_month(text: pd.Series) -> pd.Series:
    """Jan-24 is a month of 2024 if the month turns before the number does."""
    short = text.str.fullmatch(_MONTH_AND_NUMBER)
    if short.any():
        months, numbers = text[short].str[:3], text[short].str[-2:].astype(int)
        month_stays = (months == months.shift()).fillna(False)
        if not numbers.between(1, 31).all() or 2 * month_stays.sum() < len(months):
            text = text.mask(short, "1-" + months + "-" + text.str[-2:])
    if (yearless := text.str.fullmatch(_NO_YEAR)).any():
        raise DataError(
            f"dates such as {text[yearless].iloc[0]!r} in column {text.name!r} seem to name no "
            "year. Add it, or give their format with --time-format, such as '%b %d' for a day or "
            "'%b %y' for a year"
        )
    return text


def _proven_order(text: pd.Series, first: pd.Series, second: pd.Series, learned: str | None) -> str:
    day_first, month_first = text[first > 12], text[second > 12]
    if len(day_first) and len(month_first):
        raise DataError(
            f"column {text.name!r} has both day-first ({day_first.iloc[0]!r}) and month-first "
            f"({month_first.iloc[0]!r}) dates. Write them all one way"
        )
    if len(day_first) or len(month_first):
        return "day" if len(day_first) else "month"
    if learned is None and (first != second).any():
        raise DataError(
            f"dates such as {text[first != second].iloc[0]!r} in column {text.name!r} could have "
            "the day or the month first. Say which with --date-order day or --date-order month"
        )
    return learned or "month"


def _check_year_is_last(text: pd.Series, parts: pd.DataFrame) -> None:
    """24-01-31 is in doubt if the rows follow each other better with the year first."""
    if (parts[2].str.len() != 2).any() or (parts[0].str.len() != 2).any():
        return
    days = parts[0] + "-" + parts[1] + "-" + parts[2]
    year_first, *year_last = (_orderliness(days, f) for f in ("%y-%m-%d", "%d-%m-%y", "%m-%d-%y"))
    if year_first > max(year_last):
        separator = re.sub(r"\d", "", text.iloc[0])[0]
        clock = " and their time of day" if parts[3].iloc[0] else ""
        raise DataError(
            f"dates such as {text.iloc[0]!r} in column {text.name!r} seem to start with their "
            f"year. Say so with --time-format {separator.join(['%y', '%m', '%d'])}{clock}; if the "
            "year is last, pass --date-order day or month"
        )


def _orderliness(days: pd.Series, form: str) -> tuple[float, float]:
    """How many steps are of the usual size, and then how small that is."""
    dates = pd.to_datetime(days.drop_duplicates(), format=form, errors="coerce")
    if dates.hasnans or len(dates) < 2:
        return -1.0, 0.0
    steps = np.diff(np.sort(dates.to_numpy())) / np.timedelta64(1, "D")
    usual = float(np.median(steps))
    return float(np.isclose(steps, usual, rtol=0.11).mean()), -round(float(np.log(usual)))


def _full_years(digits: pd.Series) -> pd.Series:
    years = digits.astype(int)
    if (years >= 100).all():
        return years
    latest = pd.Timestamp.now().year + 10
    log.info("two-digit years are read as %d to %d", latest - 99, latest)
    return years.where(years >= 100, latest - (latest - years) % 100)
