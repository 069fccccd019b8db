"""The names that people give to a time column and to the parts of a date, as `match_key`s."""

import re

YEAR_NAMES = (
    "year",
    "yr",
    "yyyy",
    "yy",
    "fiscal year",
    "financial year",
    "mmwr year",
    "epi year",
    "iso year",
    "jahr",
    "année",
    "año",
    "anno",
    "jaar",
)

# A column with such a name is the time, whatever it holds. An earlier name wins over a later one.
TIME_NAMES = (
    "date",
    "datetime",
    "timestamp",
    "time",
    "ds",
    "ts",
    "epoch",
    "time period",
    "period",
    "step",
    *YEAR_NAMES,
)

# These name the hour beside a column of dates.
HOUR_NAMES = (
    "hour",
    "hr",
    "he",
    "hour ending",
    "hourending",
    "hour of day",
    "heure",
    "hora",
    "stunde",
)

_NAMES_OF_PART = {
    "quarter": ("qtr", "quartal", "trimestre", "kwartaal"),
    "month": ("monat", "mois", "mes", "mese", "maand"),
    "week": (
        "wk",
        "week number",
        "week no",
        "week of year",
        "iso week",
        "mmwr week",
        "epi week",
        "epiweek",
        "woche",
        "semaine",
        "semana",
    ),
    "day of year": ("doy", "dayofyear"),
    "day": ("jour", "día"),
}

# This maps other names of a date's parts to the ones that the reader uses.
PART_OF_NAME = {name: part for part, names in _NAMES_OF_PART.items() for name in names}

# These name a part only over small whole numbers, since "mm" is also rain.
PART_OF_ABBREVIATION = {
    "mo": "month",
    "mon": "month",
    "mm": "month",
    "dy": "day",
    "dd": "day",
    "hr": "hour",
    "hh": "hour",
    "mn": "minute",
    "mi": "minute",
}

# A number under such a word only ever rises. One under "week" or "day" may start again.
_WORDS_OF_ELAPSED_TIME = frozenset({"t", "time", "timestep", "step", "period", "epoch", "zeit"})

# A spreadsheet holds each of these periods as the number of one of its days.
_PERIODS_OF_DAYS = frozenset({"day", "week", "month", "quarter", "period"})

_WORDS_OF_THE_CALENDAR = _PERIODS_OF_DAYS | {"hour", "datum", "fecha", "yearmonth", "fy"}
_WORDS_OF_TIME = _WORDS_OF_THE_CALENDAR.union(_WORDS_OF_ELAPSED_TIME, TIME_NAMES, PART_OF_NAME)


def hints_at_time(key: str) -> bool:
    """Tell whether any word of a name is about time, as in "Week ending" or "Year (fiscal)"."""
    return not _WORDS_OF_TIME.isdisjoint(_words(key))


def hints_at_elapsed_time(key: str) -> bool:
    """Tell whether a name suits a count of steps or seconds, as "Time (s)" does."""
    return not _WORDS_OF_ELAPSED_TIME.isdisjoint(_words(key))


def names_a_date(key: str) -> bool:
    """Tell whether a name says that its numbers are dates, as "Order date" and "Datum" do."""
    return any(word in key for word in ("date", "datum", "fecha"))


def names_a_period_of_days(key: str) -> bool:
    """Tell whether a name speaks of days or of longer periods, as "Week ending" and "Monat" do."""
    return any(PART_OF_NAME.get(word, word) in _PERIODS_OF_DAYS for word in _words(key))


def _words(key: str) -> list[str]:
    return re.findall(r"[^\W\d]+", key)
