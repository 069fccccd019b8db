/* The model from top to bottom, for up to WINDOWS windows. */

#include "vector.h"
#include "narrow.h"
#include "dense.h"
#include "revin.h"
#include "router.h"
#include "mask.h"
#include "experts.h"
#include "transformer.h"
#include "seasonal.h"
#include "known.h"
#include "outputs.h"

bool KERNEL(int windows, const float *history, const float *known, float *outputs, Scratch *s) {
    if (windows < 1 || windows > WINDOWS)
        __builtin_unreachable(); /* which lets the compiler unroll the loops over rows */
    const int rows = windows * CHANNELS;
    bool valid[WINDOWS], all_good = true;

    read_history(s, history, rows); /* series [rows][LOOKBACK] */
    if (BODY)
        route(s, rows); /* gates [rows][EXPERTS] */
    if (MASK)
        mask_channels(s, history, rows); /* attends [rows][CHANNELS] */

    for (int window = 0; window < windows; window++)
        valid[window] = KNOWN == 0 || find_effects(s, known + window * STEPS * KNOWN, window);
    for (int row = 0; KNOWN > 0 && row < rows; row++)
        remove_effects(s, row);

    if (BODY) {
        normalise(s, rows);
        run_experts(s, rows); /* tokens [rows][WIDTH] */
        if (LAYERS > 0)
            transform(s, rows);
        narrow_dense(s, s->steps, s->tokens, &WEIGHTS.head, rows); /* [rows][HORIZON] */
    }
    if (SEASONAL) {
        seasonal_head(s, rows); /* adds to steps, and gives increments */
    } else {
        if (QUANTILES > 0)
            narrow_dense(s, s->increments, s->tokens, &WEIGHTS.quantile_head, rows);
        denormalise(s, rows);
    }

    for (int row = 0; KNOWN > 0 && row < rows; row++)
        restore_effects(s, row);
    for (int window = 0; window < windows; window++)
        all_good &= write_window(s, window, valid[window], outputs + window * DUET_ARRAYS * CELLS);
    return all_good;
}
