/* The helpers that fill `known`: categories by name, and the calendar from a local time. */

int duet_known_column(const char *name) {
    if (!name)
        return -1;
    for (int column = 0; column < KNOWN; column++) {
        if (strcmp(name, KNOWN_NAMES[column]) == 0)
            return column;
    }
    return -1;
}

int duet_category(int column, const char *name) {
    if (!name || column < 0 || column >= KNOWN)
        return -1;
    /* The names of all columns' categories are in one list. */
    const char *const *names = CATEGORY_NAMES;
    for (int earlier = 0; earlier < column; earlier++)
        names += CATEGORIES[earlier];
    for (int index = 0; index < CATEGORIES[column]; index++) {
        if (strcmp(name, names[index]) == 0)
            return FIRST_CODE[column] + index;
    }
    return -1;
}

/* Counts the days since 1970 began. Month 13 is the next January. */
static int day_number(int year, int month, int day) {
    /* Years are taken to begin in March, so that a leap day comes last. */
    const int years = month < 3 ? year - 1 : year;
    const int months_since_march = (month + 9) % 12;
    const int leap_days = years / 4 - years / 100 + years / 400;
    /* From March on, the months' lengths repeat as 31, 30, 31, 30, 31: 153 days in five. */
    const int days_before_month = (153 * months_since_march + 2) / 5;
    const int first_day_of_1970 = 719469;
    return 365 * years + leap_days + days_before_month + day - first_day_of_1970;
}

/* Monday is 0. */
static int weekday_of(int date) {
    const int thursday = 3; /* 1970 began on one. */
    /* The remainder of an earlier date is negative. */
    return (date % 7 + 7 + thursday) % 7;
}

/* Counts the holidays on the days from `first` up to, but not including, `end`. */
static int holidays_in(int first, int end) {
    int count = 0;
    for (int index = 0; index < HOLIDAY_COUNT && HOLIDAYS[index] < end; index++) {
        if (HOLIDAYS[index] >= first)
            count++;
    }
    return count < MOST_HOLIDAYS_COUNTED ? count : MOST_HOLIDAYS_COUNTED;
}

static bool is_holiday(int date) {
    return holidays_in(date, date + 1) > 0;
}

enum { ORDINARY_DAY, HOLIDAY, EVE_OF_HOLIDAY, DAY_AFTER_HOLIDAY };

static int kind_of_day(int date) {
    if (is_holiday(date))
        return HOLIDAY;
    if (is_holiday(date + 1))
        return EVE_OF_HOLIDAY;
    return is_holiday(date - 1) ? DAY_AFTER_HOLIDAY : ORDINARY_DAY;
}

static bool is_day_off(int date) {
    return is_holiday(date) || (WEEKEND_BITS & 1 << weekday_of(date));
}

static bool time_exists(int year, int month, int day, int hour, int minute) {
    if (year < 1 || year > 9999 || month < 1 || month > 12)
        return false;
    const int days_in_month = day_number(year, month + 1, 1) - day_number(year, month, 1);
    if (day < 1 || day > days_in_month)
        return false;
    return hour >= 0 && hour < 24 && minute >= 0 && minute < 60;
}

int duet_calendar(int year, int month, int day, int hour, int minute, float *row) {
    if (!row || !time_exists(year, month, day, hour, minute))
        return DUET_BAD_ARGUMENT;
    if (HOLIDAY_COUNT > 0 && (year < FIRST_HOLIDAY_YEAR || year > LAST_HOLIDAY_YEAR))
        return DUET_NO_HOLIDAYS;

    const int date = day_number(year, month, day);
    /* These are in the order of CALENDAR_NAMES in duet_core/data/calendar.py. */
    const int calendar[] = {
        minute,
        hour,
        weekday_of(date),
        day,
        month,
        kind_of_day(date),
        is_day_off(date),
        holidays_in(date, date + HOLIDAY_SPAN),
        holidays_in(date - HOLIDAY_SPAN, date),
    };
    _Static_assert(sizeof calendar / sizeof calendar[0] == CALENDAR_VALUES, "a value is missing");
    for (int column = 0; column < KNOWN; column++) {
        if (PLACE_IN_CALENDAR[column] >= 0)
            row[column] = (float)calendar[PLACE_IN_CALENDAR[column]];
    }
    return DUET_OK;
}
