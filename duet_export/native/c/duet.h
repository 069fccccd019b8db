/* A DUET forecaster, compiled by duet-export.
 *
 * It allocates nothing, starts no thread and needs only libm. Any number of threads may call it at
 * once, each with its own scratch. Arrays are row-major, and values are in the table's own units.
 */
#ifndef DUET_H
#define DUET_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "generated_public_sizes.h"

/* Where each kind of array starts among a window's DUET_ARRAYS outputs. */
#define DUET_FORECAST_AT 0
#define DUET_QUANTILES_AT 1
#define DUET_SUM_QUANTILES_AT (DUET_QUANTILES_AT + DUET_QUANTILES)
#define DUET_LOWER_AT (DUET_SUM_QUANTILES_AT + DUET_SUM_QUANTILES)
#define DUET_UPPER_AT (DUET_LOWER_AT + DUET_LEVELS)
#define DUET_ARRAYS (DUET_UPPER_AT + DUET_LEVELS)

enum duet_status {
    DUET_OK = 0,
    DUET_BAD_WINDOW = 1,   /* A window could not be forecast, and all of its outputs are NaN. */
    DUET_BAD_ARGUMENT = 2, /* A pointer is NULL, or a time does not exist. */
    DUET_NO_HOLIDAYS = 3,  /* A time lies outside the years whose holidays the model lists. */
    DUET_FAILED_TEST = 4,
    DUET_NO_READING = 5 /* No window is bad, but a channel had no reading, and it alone is NaN. */
};

/* Forecasts a batch of windows. No window's outputs depend on another window.
 *
 * If DUET_READS_RAW_WINDOWS is 1, give the history as you have it, with NaN for each absent cell.
 * A shorter history starts with NaN. An infinity, or a size of 1e30 or more, is absent too. A past
 * step is ignored if its known values have a NaN, or if none of its channels has a reading.
 * If DUET_READS_RAW_WINDOWS is 0, a window is bad if any of its values is not finite, or is huge.
 *
 * For every model, a window is bad if a known value is NaN or names no category, in a step ahead or
 * in a past step that is not ignored.
 *
 *   history  [batch][DUET_LOOKBACK][DUET_CHANNELS], oldest first
 *   known    [batch][DUET_LOOKBACK + DUET_HORIZON][DUET_KNOWN], or NULL if DUET_KNOWN is 0
 *   outputs  [batch][DUET_ARRAYS][DUET_HORIZON][DUET_CHANNELS]
 *   scratch  DUET_SCRATCH_BYTES bytes, with any alignment and content
 */
int duet_forecast(size_t batch, const float *history, const float *known, float *outputs,
                  void *scratch);

/* Checks the forecasts and the helpers below against answers that were stored at export. */
int duet_self_test(void *scratch);

/* Returns the position of a known column in a row of `known`, or -1. The name is UTF-8. */
int duet_known_column(const char *name);

/* Returns the code of a known column's category, or -1 if the model has no such category. */
int duet_category(int column, const char *name);

/* Writes the calendar's columns of one step's row of `known`, for a time on the table's local
 * clock. January is month 1. */
int duet_calendar(int year, int month, int day, int hour, int minute, float *row);

/* Returns the model's metadata, as JSON. */
const char *duet_metadata(void);

/* Returns DUET_SCRATCH_BYTES, for hosts that cannot read this header. */
size_t duet_scratch_bytes(void);

#ifdef __cplusplus
}
#endif
#endif
