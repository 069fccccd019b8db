"""The names of the known values and their categories, and the holidays."""

from duet_core.data.calendar import CALENDAR_NAMES, MOST_COUNTED, Holidays
from duet_export.native.declarations import Declarations
from duet_export.native.spelling import string


def declare(c: Declarations) -> None:
    """Declare what calendar.h needs."""
    features = c.metadata.table.known
    first_codes = [int(feature.mean) if feature.categories else 0 for feature in features]
    c.table("int", "CATEGORIES", c.config.cardinalities, "[column]: how many; 0 for a number")
    c.table("int", "FIRST_CODE", first_codes, "[column]: the code of its first category")

    names = [string(feature.name) for feature in features]
    categories = [string(str(name)) for feature in features for name in feature.categories]
    c.outer_table("char *const KNOWN_NAMES[]", names, "[column]")
    c.outer_table("char *const CATEGORY_NAMES[]", categories, "[category of any column]")

    places = [
        CALENDAR_NAMES.index(feature.name) if feature.kind == "calendar" else -1
        for feature in features
    ]
    c.macro("CALENDAR_VALUES", len(CALENDAR_NAMES))
    c.outer_table("int PLACE_IN_CALENDAR[]", places, "[column]: -1 if it is not of the calendar")
    _declare_holidays(c, c.metadata.table.holidays)


def _declare_holidays(c: Declarations, holidays: Holidays | None) -> None:
    days = holidays.days.tolist() if holidays else []
    weekend = holidays.weekend if holidays else ()
    c.outer_table("int HOLIDAYS[]", days, "These rise, and count the days since 1970 began.")
    c.macro("HOLIDAY_COUNT", len(days))
    c.macro("FIRST_HOLIDAY_YEAR", holidays.first_year if holidays else 0)
    c.macro("LAST_HOLIDAY_YEAR", holidays.last_year if holidays else 0)
    c.macro("HOLIDAY_SPAN", holidays.span if holidays else 0, "A step covers this many days.")
    c.macro("MOST_HOLIDAYS_COUNTED", MOST_COUNTED)
    c.macro("WEEKEND_BITS", sum(1 << weekday for weekday in weekend), "Bit 0 is Monday.")
