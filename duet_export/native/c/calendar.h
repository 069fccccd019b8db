/* The helpers that fill `known`: categories by name, and the calendar from a local time. */

int duet_known_column(const char *name) {
    for (int column = 0; name && column < KNOWN; column++) {
        if (strcmp(name, KNOWN_NAMES[column]) == 0)
            return column;
    }
    return -1;
}

int duet_category(int column, const char *name) {
    if (!name || column < 0 || column >= KNOWN)
        return -1;
    const char *const *names = CATEGORY_NAMES;
    for (int earlier = 0; earlier < column; earlier++)
        names += CATEGORIES[earlier];
    for (int index = 0; index < CATEGORIES[column]; index++) {
        if (strcmp(name, names[index]) == 0)
            return (int)WEIGHTS.known_mean[column] + index;
    }
    return -1;
}

/* Counts the days since 1970 began. Month 13 is the next January. */
static int day_number(int year, int month, int day) {
    /* Years are taken to begin in March, so that a leap day comes last. */
    int years = year - (month < 3), months = (month + 9) % 12;
    int leap_days = years / 4 - years / 100 + years / 400;
    return 365 * years + leap_days + (153 * months + 2) / 5 + day - 719469;
}

/* Counts the holidays on the days from `first` up to, but not including, `end`. */
static int holidays_in(int first, int end) {
    int count = 0;
    for (int index = 0; index < HOLIDAY_COUNT && HOLIDAYS[index] < end; index++)
        count += HOLIDAYS[index] >= first;
    return count < MOST_HOLIDAYS ? count : MOST_HOLIDAYS;
}

int duet_calendar(int year, int month, int day, int hour, int minute, float *row) {
    if (!row || year < 1 || year > 9999 || month < 1 || month > 12 || day < 1 || day > 31 ||
        hour < 0 || hour > 23 || minute < 0 || minute > 59)
        return DUET_BAD_ARGUMENT;
    const int date = day_number(year, month, day);
    if (date >= day_number(year, month + 1, 1))
        return DUET_BAD_ARGUMENT;
    if (HOLIDAY_COUNT > 0 && (year < FIRST_HOLIDAY_YEAR || year > LAST_HOLIDAY_YEAR))
        return DUET_NO_HOLIDAYS;

    const int weekday = (date % 7 + 10) % 7; /* Monday is 0, and 1970 began on a Thursday */
    const bool is_holiday = holidays_in(date, date + 1), is_eve = holidays_in(date + 1, date + 2);
    const int values[] = {
        minute,
        hour,
        weekday,
        day,
        month,
        is_holiday                    ? 1
        : is_eve                      ? 2
        : holidays_in(date - 1, date) ? 3
                                      : 0,
        is_holiday || (WEEKEND >> weekday & 1),
        holidays_in(date, date + HOLIDAY_SPAN),
        holidays_in(date - HOLIDAY_SPAN, date),
    };
    for (int column = 0; column < KNOWN; column++) {
        if (CALENDAR_VALUE[column] >= 0)
            row[column] = (float)values[CALENDAR_VALUE[column]];
    }
    return DUET_OK;
}
