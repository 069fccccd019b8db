/* Forecast visitors from C, with known columns and a calendar.
 *
 *   duet-export sample --known -o park.csv --future ahead.csv
 *   duet-export train park.csv --horizon 24 --known temperature,weather,holiday --calendar
 *   duet-export native ckpt.pt --source .
 *   cc -O3 -march=native -I. forecast.c duet.c -lm -o forecast
 *   (tail -n +2 park.csv; tail -n +2 ahead.csv | sed 's/,/,,/') | ./forecast
 *
 * Each line is time,visitors,temperature,weather,holiday. Those with no visitors lie ahead.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "duet.h"

static float history[DUET_LOOKBACK], known[DUET_LOOKBACK + DUET_HORIZON][DUET_KNOWN];
static float outputs[DUET_ARRAYS][DUET_HORIZON];
static char scratch[DUET_SCRATCH_BYTES];

static void require(int condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "%s\n", message);
        exit(1);
    }
}

static void fill_known(const char *time, const char *columns, float *row) {
    int year, month, day, hour, minute;
    float temperature, holiday;
    char weather[32];
    require(sscanf(time, "%d-%d-%d%*c%d:%d", &year, &month, &day, &hour, &minute) == 5, "bad time");
    require(sscanf(columns, ",%f,%31[^,],%f", &temperature, weather, &holiday) == 3, "bad line");
    require(duet_calendar(year, month, day, hour, minute, row) == DUET_OK, "no such time");
    row[duet_known_column("temperature")] = temperature;
    row[duet_known_column("holiday")] = holiday;
    int column = duet_known_column("weather");
    row[column] = (float)duet_category(column, weather);
}

int main(void) {
    require(duet_self_test(scratch) == DUET_OK, "the self-test failed");
    int past = 0, ahead = 0;
    char line[256], *comma, *rest;
    while (ahead < DUET_HORIZON && fgets(line, sizeof line, stdin) && (comma = strchr(line, ','))) {
        float visitors = strtof(comma + 1, &rest);
        if (rest == comma + 1) {
            fill_known(line, rest, known[DUET_LOOKBACK + ahead++]);
            continue;
        }
        memmove(history, history + 1, (DUET_LOOKBACK - 1) * sizeof history[0]);
        memmove(known, known + 1, (DUET_LOOKBACK - 1) * sizeof known[0]);
        history[DUET_LOOKBACK - 1] = visitors;
        fill_known(line, rest, known[DUET_LOOKBACK - 1]);
        past++;
    }
    require(past >= DUET_LOOKBACK && ahead == DUET_HORIZON, "too few rows");
    int status = duet_forecast(1, history, (float *)known, (float *)outputs, scratch);
    require(status == DUET_OK, "a value is not finite, or names no category");
    for (int step = 0; step < DUET_HORIZON; step++)
        printf("%.9g\n", outputs[DUET_FORECAST_AT][step]);
    return 0;
}
