/* Forecast visitors from C, with known columns and a calendar.
 *
 *   duet-export sample --known -o park.csv --future ahead.csv
 *   duet-export train park.csv --horizon 24 --known temperature,weather,holiday --calendar
 *   duet-export native ckpt.pt --source .
 *   cc -O3 -march=native -I. forecast.c duet.c -lm -o forecast
 *   ./forecast park.csv ahead.csv
 *
 * The first file has the lines time,visitors,temperature,weather,holiday, an hour apart. The second
 * has the hours ahead, without the visitors. The default model takes any number of past hours, and
 * an empty cell for visitors that were not counted. Any other model needs its whole lookback.
 */
#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "duet.h"

_Static_assert(DUET_CHANNELS == 1, "this example forecasts one channel");

enum { LONGEST_LINE = 256 };

static float history[DUET_LOOKBACK];                          /* [past hour], oldest first */
static float known[DUET_LOOKBACK + DUET_HORIZON][DUET_KNOWN]; /* [past hour, then hour ahead] */
static float outputs[DUET_ARRAYS][DUET_HORIZON];              /* [forecast, then quantiles] */
static char scratch[DUET_SCRATCH_BYTES];                      /* the model's working memory */

static void require(bool condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

/* Opens a file, and skips its header. */
static FILE *open_table(const char *path) {
    char header[LONGEST_LINE];
    FILE *file = fopen(path, "r");
    require(file && fgets(header, sizeof header, file), "cannot read a file");
    return file;
}

/* Returns the rest of a line, after its next comma. */
static const char *next_cell(const char *line) {
    const char *comma = strchr(line, ',');
    require(comma, "a line has too few cells");
    return comma + 1;
}

/* Fills one hour's row of `known`, from its time and from the text temperature,weather,holiday. */
static void fill_known(float *row, const char *time, const char *cells) {
    int year, month, day, hour, minute;
    require(sscanf(time, "%d-%d-%d%*c%d:%d", &year, &month, &day, &hour, &minute) == 5, "bad time");
    require(duet_calendar(year, month, day, hour, minute, row) == DUET_OK, "no such time");

    float temperature;
    char weather[32];
    float holiday;
    require(sscanf(cells, "%f,%31[^,],%f", &temperature, weather, &holiday) == 3, "bad line");
    const int weather_column = duet_known_column("weather");
    row[duet_known_column("temperature")] = temperature;
    row[weather_column] = (float)duet_category(weather_column, weather);
    row[duet_known_column("holiday")] = holiday;
}

/* Keeps the newest hours of a file. Any hours before its first stay NaN, which means absent. */
static void read_past(FILE *file) {
    const int newest = DUET_LOOKBACK - 1;
    for (int hour = 0; hour < DUET_LOOKBACK; hour++)
        history[hour] = NAN;
    char line[LONGEST_LINE];
    while (fgets(line, sizeof line, file)) {
        memmove(history, history + 1, newest * sizeof history[0]);
        memmove(known, known + 1, newest * sizeof known[0]);
        const char *visitors = next_cell(line);
        history[newest] = *visitors == ',' ? NAN : strtof(visitors, NULL);
        fill_known(known[newest], line, next_cell(visitors));
    }
}

static void read_ahead(FILE *file) {
    char line[LONGEST_LINE];
    for (int hour = 0; hour < DUET_HORIZON; hour++) {
        require(fgets(line, sizeof line, file), "too few hours ahead");
        fill_known(known[DUET_LOOKBACK + hour], line, next_cell(line));
    }
}

int main(int count, char **arguments) {
    require(count == 3, "usage: forecast PAST.csv AHEAD.csv");
    require(duet_self_test(scratch) == DUET_OK, "the self-test failed");
    read_past(open_table(arguments[1]));
    read_ahead(open_table(arguments[2]));

    const int status = duet_forecast(1, history, (float *)known, (float *)outputs, scratch);
    require(status != DUET_NO_READING, "no hour has a count of visitors");
    require(status == DUET_OK, "a value that the model needs is absent, or names no category");
    for (int hour = 0; hour < DUET_HORIZON; hour++)
        printf("%.9g\n", outputs[DUET_FORECAST_AT][hour]);
    return 0;
}
