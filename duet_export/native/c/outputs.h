/* The outputs in raw units: the forecast, and any quantiles and bounds.
 *
 * A window's outputs are [array][step][channel]. Functions on one series take `out`, which points
 * at that series' channel in the first step of the first array.
 */

/* Returns whether zero is a series' floor: in its channel always, or in this window. */
INLINE bool has_floor(const Scratch *s, int series) {
#if WINDOW_DECIDES_FLOOR
    if (s->rests_on_zero[series])
        return true;
#else
    (void)s;
#endif
    return CLIPPED[series % CHANNELS];
}

/* Clips a value at any floor. Unlike a maximum, this keeps a NaN, and makes one of -infinity. */
INLINE float clipped(float raw, bool is_floored) {
    return is_floored ? (raw + fabsf(raw)) * 0.5f : raw;
}

#if QUANTILES > 0
/* A model has quantiles of single steps, and may also have them of running totals. */
enum Kind { OF_STEPS, OF_TOTALS };

/* Mends one quantile of the running totals. `steps` is the same quantile of the single steps, in
 * the outputs. A total of one step is that step. A total of values that are never negative is at
 * least its last step, and at least every earlier total. */
INLINE void make_consistent(float *restrict totals, const float *restrict steps, bool is_floored) {
    totals[0] = steps[0];
    if (!is_floored)
        return;
    for (int step = 1; step < HORIZON; step++) {
        const float last_step = steps[step * CHANNELS];
        const float least = last_step > totals[step - 1] ? last_step : totals[step - 1];
        totals[step] = totals[step] < least ? least : totals[step];
    }
}

/* Returns a weighted sum of one kind's increments, for a vector of steps. Lanes past the horizon
 * read other numbers, and their results are not used. */
INLINE Vector mixed_increments(const float *increments, const float *mix, int step) {
    Vector result = {0};
    for (int increment = 0; increment < INCREMENTS_PER_KIND; increment++)
        result += mix[increment] * load(increments + increment * HORIZON + step);
    return result;
}

/* Writes a series' quantiles of one kind. `forecast` holds their centres, counted from the pivot,
 * and `unit` is the raw size of an increment of 1. */
INLINE void write_quantiles(Scratch *s, int series, enum Kind kind, float unit, float *out) {
    const int channel = series % CHANNELS;
    const bool is_floored = has_floor(s, series);
    const float *increments = s->increments[series] + kind * INCREMENTS_PER_KIND * HORIZON;
    for (int quantile = 0; quantile < QUANTILES; quantile++) {
        const int mix_row = (kind * CHANNELS + channel) * QUANTILES + quantile;
        const float *mix = WEIGHTS.quantile_mix + mix_row * INCREMENTS_PER_KIND;
        float raw[PADDED(HORIZON)];
        for (int step = 0; step < HORIZON; step += LANES) {
            const Vector offset = mixed_increments(increments, mix, step);
            /* The increments of totals are those of running means, so they are counted back up. */
            const Vector summed = kind == OF_TOTALS ? lane_numbers() + (float)(step + 1) : splat(1);
            const Vector change = load(s->forecast[series] + step) / summed + offset * unit;
            store(raw + step, (change + s->pivot[series]) * summed);
        }

        float *of_steps = out + (DUET_QUANTILES_AT + quantile) * CELLS;
        float *of_totals = out + (DUET_SUM_QUANTILES_AT + quantile) * CELLS;
        if (kind == OF_TOTALS && CONSISTENT_SUMS)
            make_consistent(raw, of_steps, is_floored);
        float *written = kind == OF_TOTALS ? of_totals : of_steps;
        for (int step = 0; step < HORIZON; step++)
            written[step * CHANNELS] = clipped(raw[step], is_floored);
    }
}
#endif

/* Writes a series' forecast and quantiles. */
static void write_series(Scratch *s, int series, float *out) {
    /* Return to raw units, counted from the pivot. */
    float *forecast = s->forecast[series];
    for (int step = 0; step < HORIZON; step++)
        forecast[step] = forecast[step] * s->spread[series] + s->offset[series];
#if REGRESSION
    add(forecast, s->regression_effects[series], HORIZON);
#endif
#if QUANTILES > 0
    const float unit = s->adjusted_std[series] * s->band_unit[series];
    apply(exponential, s->increments[series], PADDED(INCREMENTS * HORIZON));
#endif

    /* The point is the head's mean or its median. */
    const float *point = forecast;
#if POINT_IS_MEDIAN
    float median[PADDED(HORIZON)];
    for (int step = 0; step < HORIZON; step += LANES) {
        const Vector offset = mixed_increments(s->increments[series], WEIGHTS.median_mix, step);
        store(median + step, load(forecast + step) + offset * unit);
    }
    point = median;
#endif
    /* The pivot is added last, so that a high level is rounded only once. */
    const float pivot = s->pivot[series];
    const bool is_floored = has_floor(s, series);
    for (int step = 0; step < HORIZON; step++)
        out[step * CHANNELS] = clipped(point[step] + pivot, is_floored);

#if QUANTILES > 0
    write_quantiles(s, series, OF_STEPS, unit, out);
    if (SUM_QUANTILES > 0) {
        for (int step = 1; step < HORIZON; step++)
            forecast[step] += forecast[step - 1];
        write_quantiles(s, series, OF_TOTALS, unit, out);
    }
#endif
}

#if LEVELS > 0 && QUANTILES > 0
/* A quantile model's bounds lie between its quantiles. The upper ones follow the lower ones. */
static void interpolate_bounds(float *outputs) {
    for (int bound = 0; bound < 2 * LEVELS; bound++) {
        float *written = outputs + (DUET_LOWER_AT + bound) * CELLS;
        memset(written, 0, CELLS * sizeof *written);
        for (int quantile = 0; quantile < QUANTILES; quantile++) {
            const float weight = WEIGHTS.bound_mix[bound * QUANTILES + quantile];
            add_scaled(written, outputs + (DUET_QUANTILES_AT + quantile) * CELLS, weight, CELLS);
        }
    }
}
#elif LEVELS > 0
/* A point model's bounds are its calibrated residuals, times the spread of each history. */
static void write_conformal_bounds(Scratch *s, int window, float *outputs) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        const int series = window * CHANNELS + channel;
        const float spread = sqrtf(s->variance[series]) + INTERVAL_FLOOR;
        for (int level = 0; level < LEVELS; level++) {
            float *lower = outputs + (DUET_LOWER_AT + level) * CELLS;
            float *upper = outputs + (DUET_UPPER_AT + level) * CELLS;
            for (int cell = channel; cell < CELLS; cell += CHANNELS) {
                const float half_width = spread * WEIGHTS.half_widths[level * CELLS + cell];
                lower[cell] = clipped(outputs[cell] - half_width, has_floor(s, series));
                upper[cell] = outputs[cell] + half_width;
            }
        }
    }
}
#endif

/* Writes all of one window's outputs, with NaN where there is no forecast. Returns its status. */
static int write_window(Scratch *s, int window, bool known_is_valid, float *outputs) {
    for (int channel = 0; channel < CHANNELS; channel++)
        write_series(s, window * CHANNELS + channel, outputs + channel);
#if LEVELS > 0 && QUANTILES > 0
    interpolate_bounds(outputs);
#elif LEVELS > 0
    write_conformal_bounds(s, window, outputs);
#endif

    /* A NaN or an infinity in a full history reaches the forecast through its mean. The bounds are
     * not checked, since a channel that could not be calibrated has NaN for those. */
    int is_bad = !known_is_valid;
    for (int cell = 0; cell < DUET_LOWER_AT * CELLS; cell++)
        is_bad |= !is_finite(outputs[cell]);
    if (is_bad) {
        for (int cell = 0; cell < DUET_ARRAYS * CELLS; cell++)
            outputs[cell] = NAN;
        return DUET_BAD_WINDOW;
    }

    int status = DUET_OK;
#if RAW
    for (int channel = 0; channel < CHANNELS; channel++) {
        if (s->is_dead[window * CHANNELS + channel]) {
            for (int cell = channel; cell < DUET_ARRAYS * CELLS; cell += CHANNELS)
                outputs[cell] = NAN;
            status = DUET_NO_READING;
        }
    }
#endif
    return status;
}
