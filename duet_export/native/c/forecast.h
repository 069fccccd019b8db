/* The model from top to bottom, for up to MOST_WINDOWS windows. */

#include "vector.h"
#include "low_precision.h"
#include "dense.h"
#include "revin.h"
#if BODY
#include "router.h"
#include "experts.h"
#endif
#if MASK
#include "mask.h"
#endif
#if LAYERS > 0
#include "transformer.h"
#endif
#if SEASONAL
#include "reader.h"
#include "seasonal.h"
#endif
#if KNOWN_NETWORK
#include "known.h"
#endif
#include "outputs.h"

bool KERNEL(int windows, const float *history, const float *known, float *outputs, Scratch *s) {
    /* This promise lets the compiler unroll the loops over the series. */
    if (windows < 1 || windows > MOST_WINDOWS)
        __builtin_unreachable();
    const int count = windows * CHANNELS;

    /* Scale and centre the history: values [series][LOOKBACK]. */
    read_history(s, history, count);

    /* Decide while the effects of known values are still in the history, so that no rounding of
     * those can flip a decision: gates [group][EXPERTS] and attends [series][CHANNELS]. */
#if BODY
    route(s, count);
#endif
#if MASK
    mask_channels(s, history, count);
#endif

    /* Take the effects of known values out of the history. */
    bool known_is_valid[MOST_WINDOWS];
#if KNOWN_NETWORK
    for (int window = 0; window < windows; window++)
        known_is_valid[window] = find_effects(s, known + window * STEPS * KNOWN, window);
    for (int series = 0; series < count; series++)
        remove_effects(s, series);
#else
    (void)known;
    for (int window = 0; window < windows; window++)
        known_is_valid[window] = true;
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

    /* Put the effects of known values on the forecast. */
#if KNOWN_NETWORK
    for (int series = 0; series < count; series++)
        restore_effects(s, series);
#endif

    /* Return to raw units. */
    bool all_are_good = true;
    for (int window = 0; window < windows; window++) {
        if (!write_window(s, window, known_is_valid[window],
                          outputs + window * DUET_ARRAYS * CELLS))
            all_are_good = false;
    }
    return all_are_good;
}
