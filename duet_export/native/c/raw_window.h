/* From a raw history, as the user has it, to series in their own units. */

#include "readings.h"
#if REGRESSION
#include "regression.h"
#endif
#include "window.h"

/* Leaves one series of a window in `values` and `step_weights`, and records its moments. With a
 * regression, `columns` must hold those of its window. */
static void read_raw_series(Scratch *s, const float *history, int series) {
    /* Find the readings, and the range that holds most of them. */
    const Readings readings = find_readings(s, history, series);
    Bulk bulk = find_bulk(s, series, &readings, 0);

#if REGRESSION
    /* Take out what the known values explain, and find the range of what is left. */
    remove_regression(s, series, bulk);
    find_peaks(s, series);
    bulk = find_bulk(s, series, &readings, bulk.low);
#endif

    /* Weigh the readings, and standardise them. */
    scale_window(s, series, bulk);

#if KNOWN_NETWORK
    /* That network's correction may read the series' moments in the table's units. */
    const int channel = series % CHANNELS;
    const double mean = (double)s->pivot[series] + s->offset[series];
    s->mean[series] = (float)((mean - WEIGHTS.scaler_mean[channel]) / WEIGHTS.scaler_std[channel]);
    s->std[series] = (float)(s->spread[series] / WEIGHTS.scaler_std[channel]) + TINY;
#endif
}
