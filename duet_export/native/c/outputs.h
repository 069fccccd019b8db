/* The outputs in raw units: the forecast, and any quantiles and bounds. */

static const float COUNTING[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16};

INLINE float clipped(int channel, float raw) {
    return CLIPPED[channel] ? (raw + fabsf(raw)) * 0.5f : raw; /* which hides no infinity */
}

/* A total of one step is that step, and a total of values that are never negative never falls. */
INLINE void make_consistent(int row, float *restrict totals, const float *restrict steps) {
    totals[0] = steps[0];
    for (int step = 1; CLIPPED[row % CHANNELS] && step < HORIZON; step++) {
        float least =
            steps[step * CHANNELS] > totals[step - 1] ? steps[step * CHANNELS] : totals[step - 1];
        totals[step] = totals[step] < least ? least : totals[step];
    }
}

/* Writes a row's quantiles of single steps (kind 0) or of running totals (kind 1). */
INLINE void write_quantiles(Scratch *s, int row, int kind, float unit, float *out) {
    enum { OF_A_KIND = INCREMENTS / (1 + SUMS) };
    const float *increments = s->increments[row] + kind * OF_A_KIND * HORIZON;
    for (int quantile = 0; quantile < QUANTILES; quantile++) {
        int index = (kind * CHANNELS + row % CHANNELS) * QUANTILES + quantile;
        const float *mix = WEIGHTS.quantile_mix + index * OF_A_KIND;
        float steps[PADDED(HORIZON)], *own = out + (DUET_QUANTILES_AT + quantile) * CELLS;
        for (int step = 0; step < HORIZON; step += LANES) {
            Vector offset = {0}; /* past the horizon it reads numbers that are not used */
            for (int increment = 0; increment < OF_A_KIND; increment++)
                offset += mix[increment] * load(increments + increment * HORIZON + step);
            /* The second kind's increments are those of running means. */
            Vector count = kind ? load(COUNTING) + (float)step : splat(1);
            Vector change = load(s->steps[row] + step) / count + offset * unit;
            store(steps + step, (change + s->moments[row].first) * count);
        }
        if (kind && CONSISTENT_SUMS)
            make_consistent(row, steps, own);
        for (int step = 0; step < HORIZON; step++)
            own[kind * QUANTILES * CELLS + step * CHANNELS] = clipped(row % CHANNELS, steps[step]);
    }
}

/* Writes a row's forecast and quantiles. `out` points at its channel in its window's outputs. */
static void write_row(Scratch *s, int row, float *out) {
    const Moments *own = &s->moments[row];
    const float std = (float)WEIGHTS.std[row % CHANNELS];
    const float slope = own->std * std, offset = own->change * std;
    /* The first value is added last, so that a high level is rounded once. */
    float *steps = s->steps[row];
    for (int step = 0; step < HORIZON; step++) {
        steps[step] = steps[step] * slope + offset;
        out[step * CHANNELS] = clipped(row % CHANNELS, steps[step] + own->first);
    }
    if (QUANTILES > 0) {
        apply(exponential, s->increments[row], PADDED(INCREMENTS * HORIZON));
        write_quantiles(s, row, 0, own->inner_std * slope, out);
    }
    if (DUET_SUM_QUANTILES > 0) {
        for (int step = 1; step < HORIZON; step++)
            steps[step] += steps[step - 1];
        write_quantiles(s, row, 1, own->inner_std * slope, out);
    }
}

/* A quantile model's bounds lie between its quantiles. */
static void interpolate_bounds(float *out) {
    memset(out + DUET_LOWER_AT * CELLS, 0, 2 * LEVELS * CELLS * sizeof *out);
    for (int bound = 0; bound < 2 * LEVELS; bound++) {
        for (int quantile = 0; quantile < QUANTILES; quantile++)
            add_scaled(out + (DUET_LOWER_AT + bound) * CELLS,
                       out + (DUET_QUANTILES_AT + quantile) * CELLS,
                       WEIGHTS.bounds[bound * QUANTILES + quantile], CELLS);
    }
}

/* A point model's bounds are its calibrated residuals, times the spread of each history. */
static void conformal_bounds(const Moments *moments, float *out) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        float spread = sqrtf(moments[channel].variance) + INTERVAL_FLOOR;
        for (int level = 0; level < LEVELS; level++) {
            for (int cell = channel; cell < CELLS; cell += CHANNELS) {
                float half = spread * WEIGHTS.bounds[level * CELLS + cell];
                out[(DUET_LOWER_AT + level) * CELLS + cell] = clipped(channel, out[cell] - half);
                out[(DUET_UPPER_AT + level) * CELLS + cell] = out[cell] + half;
            }
        }
    }
}

/* Writes all of one window's outputs, or NaN if it is bad. Returns whether it was good. */
static bool write_window(Scratch *s, int window, bool valid, float *out) {
    for (int channel = 0; channel < CHANNELS; channel++)
        write_row(s, window * CHANNELS + channel, out + channel);
    if (QUANTILES > 0)
        interpolate_bounds(out);
    else
        conformal_bounds(s->moments + window * CHANNELS, out);
    /* A NaN or an infinity in the history reaches the forecast through its mean. */
    int invalid = !valid;
    for (int cell = 0; cell < DUET_LOWER_AT * CELLS; cell++)
        invalid |= out[cell] - out[cell] != 0;
    for (int cell = 0; invalid && cell < DUET_ARRAYS * CELLS; cell++)
        out[cell] = NAN;
    return !invalid;
}
