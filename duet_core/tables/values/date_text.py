"""Telling whether cells hold dates or times of day, by their looks alone."""

import re

import pandas as pd

from duet_core.tables.values.cells import Column

# This is a time of day, such as 9:30, 09:30:15.5, 18.00.00 or 9:30 PM.
CLOCK = r"\d\d?(?::\d\d(?::\d\d(?:\.\d+)?)?|\.\d\d\.\d\d)(?: ?[AaPp][Mm])?"
_UNTIL = "(?: ?[-\u2013] ?| to )"

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_START_OF_A_DATE = re.compile(
    rf"""
    \d{{1,4}} [-/.] [ ]? \d{{1,2}} [-/.] [ ]? \d{{1,4}} (?!\d|,)  # 2024-01-31, 31.01.24
    | \d{{4}} [-/] \d\d? $                                        # 2024-01
    | \d\d? [-/] \d{{4}} $                                        # 01/2024
    | \d{{4}} [ ] \d\d? [ ] \d\d? \b                              # 2024 01 31
    | \d\d? [ ] \d\d? [ ] \d{{4}} \b                              # 31 01 2024
    | \d{{8}} [t ] \d                                             # 20240131T1200
    | \d{{4}} [- ]? [qwmsh] \d                                    # 2024Q1, 2024-W05, 2024M01
    | q [1-4] [- ] \d{{4}}                                        # Q1 2024
    | (?=.*\d\d) .* \b {_MONTH} \b                                # Jan 31, 2024
    | {_MONTH} \.? [ ] \d $                                       # Jan 5
    | \d [- ] {_MONTH} $                                          # 5 Jan
    """,
    re.IGNORECASE | re.VERBOSE,
)

# A number such as 1.234.567 would otherwise pass for a date.
_DOTTED_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+")

_WORD_AND_YEAR = re.compile(r"(?:(?P<day>\d\d?)\.? )?(?P<word>[^\W\d]{3,}\.?) (?P<year>\d{4})")
_ENGLISH_MONTHS = (
    "Jan",
    "Feb",
    "Mar",
    "Apr",
    "May",
    "Jun",
    "Jul",
    "Aug",
    "Sep",
    "Oct",
    "Nov",
    "Dec",
)

# Each month's name is spelled so in English, German, French, Spanish, Italian, Dutch or Portuguese.
_MONTH_NAMES = (
    r"jan(uary?|vier|v|eiro|uari)?|jän(ner)?|ene(ro)?|gen(naio)?",
    r"feb(ruary?|rero|braio|ruari|r)?|f[eé]v(rier|r|ereiro)?",
    r"mar(ch|s|zo|ço)?|m(ä|ae)rz?|mrz|maart|mrt",
    r"apr(ile?)?|a[bv]r(il)?",
    r"ma[yi]o?|mag(gio)?|mei",
    r"jun(e|io?|ho)?|juin|giu(gno)?",
    r"jul(y|io?|ho)?|juil(let)?|lug(lio)?",
    r"aug(ust(us)?)?|ao[uû]t?|ago(sto)?",
    r"sep(t|tember|tembre|tiembre)?|set(tembre|embro)?",
    r"o[ck]t(ober|obre|ubre)?|ott(obre)?|out(ubro)?",
    r"nov(ember|embre|iembre|embro)?",
    r"d[eé][cz](ember|embre|embro)?|dic(iembre|embre)?",
)


def looks_like_date(cell: str) -> bool:
    """Tell whether a cell starts as a date does, in any spelling that can be read."""
    if _START_OF_A_DATE.match(cell):
        return not _DOTTED_THOUSANDS.fullmatch(cell)
    match = _WORD_AND_YEAR.fullmatch(cell)
    return match is not None and month_number(match["word"]) is not None


def with_english_months(text: pd.Series) -> pd.Series:
    """Respell dates such as "3. März 2024" with the month's English name, which pandas reads."""
    candidates = text[text.str.contains(r"\D{3} \d{4}$")]
    respelled = {}
    for cell in candidates:
        match = _WORD_AND_YEAR.fullmatch(cell)
        if match and (number := month_number(match["word"])):
            day = f"{match['day']} " if match["day"] else ""
            respelled[cell] = f"{day}{_ENGLISH_MONTHS[number - 1]} {match['year']}"
    if not respelled:
        return text
    return text.map(lambda cell: respelled.get(cell, cell)).astype(text.dtype)


def month_number(cell: str) -> int | None:
    """Return the number of the month that a cell names, or None if it names none."""
    word = cell.casefold().removesuffix(".")
    for number, names in enumerate(_MONTH_NAMES, start=1):
        if re.fullmatch(names, word):
            return number
    return None


def is_typed_time(column: Column) -> bool:
    """Tell whether a column came as timestamps or as pandas' periods."""
    return column.kind == "M" or isinstance(column.values.dtype, pd.PeriodDtype)


def holds_dates(column: Column) -> bool:
    """Tell whether most of a column's first cells are dates."""
    if is_typed_time(column):
        return True
    if column.is_numeric or column.is_duration:
        return False
    dates = sum(map(looks_like_date, column.sample))
    bare_years = sum(len(cell) == 4 and cell.isdigit() for cell in column.sample)
    if bare_years and looks_like_date(str(column.values[-1])):
        # Statistics offices publish a series' years first, and its finer periods below them.
        dates += bare_years
    return dates > len(column.sample) / 2


def holds_clock(column: Column) -> bool:
    """Tell whether a column holds times of day, or spans between two."""
    if column.is_numeric or column.is_duration or column.kind == "M" or not column.sample:
        return False
    return all(re.fullmatch(rf"{CLOCK}(?:{_UNTIL}{CLOCK})?", cell) for cell in column.sample)


def start_of_clock(column: Column) -> pd.Series:
    """Return each time of day, or the start of each span such as 13:00-14:00."""
    return column.text.str.replace(rf"^({CLOCK}){_UNTIL}.*$", r"\1", regex=True)
