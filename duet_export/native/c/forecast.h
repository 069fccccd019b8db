/* The model from top to bottom, for up to MOST_WINDOWS windows. */

#include "vector.h"
#include "low_precision.h"
#include "dense.h"
#if KNOWN > 0
#include "known_values.h"
#endif
#if RAW
#include "raw_window.h"
#include "filling.h"
#else
#include "full_window.h"
#endif
#if KNOWN_NETWORK
#include "known.h"
#endif
#if BODY
#include "router.h"
#include "revin.h"
#include "experts.h"
#endif
#if MASK
#include "mask.h"
#endif
#if LAYERS > 0
#include "transformer.h"
#endif
#if SEASONAL
#include "features.h"
#include "seasonal.h"
#endif
#include "outputs.h"

/* Reads one window into its series' `values`, and returns whether its known values are valid. */
INLINE bool read_window(Scratch *s, const float *history, const float *known, int window) {
    bool known_is_valid = true;
#if KNOWN > 0
    known_is_valid = screen_known(s, history, known + window * STEPS * KNOWN, window);
#else
    (void)known;
#endif
#if REGRESSION
    make_columns(s, window);
#endif
    for (int series = window * CHANNELS; series < (window + 1) * CHANNELS; series++) {
#if RAW
        read_raw_series(s, history, series);
#else
        read_full_series(s, history, series);
#endif
        /* `remove_effects` measures these again if it changes a series of a full window. */
        s->adjusted_mean[series] = 0;
        s->adjusted_std[series] = 1;
    }
#if KNOWN_NETWORK
    find_effects(s, window);
#endif
    return known_is_valid;
}

int KERNEL(int windows, const float *history, const float *known, float *outputs, Scratch *s) {
    /* This promise lets the compiler unroll the loops over the series. */
    if (windows < 1 || windows > MOST_WINDOWS)
        __builtin_unreachable();
    const int count = windows * CHANNELS;

    /* Read the windows: values [series][INPUT_STEPS]. */
    bool known_is_valid[MOST_WINDOWS];
    for (int window = 0; window < windows; window++)
        known_is_valid[window] = read_window(s, history + window * HISTORY_CELLS, known, window);

    /* Decide before the network for known values acts, so that none of its rounding can flip a
     * decision: gates [group][EXPERTS] and attends [series][CHANNELS]. A group is the series that
     * are routed together. */
#if BODY
    route(s, count);
#endif
#if MASK
    mask_channels(s, history, count);
#endif

    /* Take that network's effects out of the history. */
#if KNOWN_NETWORK
    for (int series = 0; series < count; series++)
        remove_effects(s, series);
#endif

    /* Estimate what is absent or far out. A series with neither needs none of this work. */
#if RAW
    for (int series = 0; series < count; series++) {
        if (!s->is_whole[series])
            fill(s, series);
    }
#endif

    /* Run DUET's body: tokens [series][WIDTH], and from them forecast [series][HORIZON]. */
#if BODY
    normalise(s, count);
    run_experts(s, count);
#if LAYERS > 0
    transform(s, count);
#endif
    dense_in_any_precision(s, s->forecast, s->tokens, &WEIGHTS.head, count);
#endif

    /* Finish the forecast, and find the logarithms of increments [series][INCREMENTS][HORIZON]. */
#if SEASONAL
    seasonal_head(s, count);
#else
#if QUANTILES > 0
    dense_in_any_precision(s, s->increments, s->tokens, &WEIGHTS.quantile_head, count);
#endif
    denormalise(s, count);
#endif

    /* Put the network's effects on the forecast. */
#if KNOWN_NETWORK
    for (int series = 0; series < count; series++)
        restore_effects(s, series);
#endif

    /* Return to raw units. */
    int status = DUET_OK;
    for (int window = 0; window < windows; window++) {
        float *results = outputs + window * DUET_ARRAYS * CELLS;
        status = worse_status(status, write_window(s, window, known_is_valid[window], results));
    }
    return status;
}
