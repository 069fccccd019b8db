/* The columns of the regression, which are made from one window's known values. */

#if LINGERING_COLUMNS > 0
/* Returns the mean of a known value at a step, and at those of its lags that are used. */
INLINE float lingering(const Scratch *s, int window, int step, int which) {
    float so_far = s->known_scaled[step][which];
    int count = 1;
    for (int at = 0; at < LINGERING_LAG_COUNT; at++) {
        const int earlier = step - LINGERING_LAGS[at];
        if (earlier >= LOOKBACK || (earlier >= 0 && s->is_used_step[window][earlier])) {
            so_far += s->known_scaled[earlier][which];
            count++;
        }
    }
    return so_far / (float)count;
}
#endif

/* Returns the known value that a column reads at a step. */
INLINE float known_for_column(const Scratch *s, int window, int step, int column) {
#if LINGERING_COLUMNS > 0
    if (column >= COLUMNS - LINGERING_COLUMNS)
        return lingering(s, window, step, KNOWN_OF_COLUMN[column]);
#else
    (void)window;
#endif
    return s->known_scaled[step][KNOWN_OF_COLUMN[column]];
}

/* Fills `columns` from one window's `known_scaled`. */
static void make_columns(Scratch *s, int window) {
    for (int column = 0; column < COLUMNS; column++) {
        const float low = WEIGHTS.column_low[column];
        const float high = WEIGHTS.column_high[column];
        float *values = s->columns[column];
        for (int step = 0; step < LEAD; step++)
            values[step] = 0;
        for (int step = 0; step < STEPS; step++) {
            const float known = known_for_column(s, window, step, column);
            /* Equal bounds name a category, which the column marks. */
            const float mark = known == low ? 1 : 0;
            values[LEAD + step] = low == high ? mark : clamped(known, low, high);
        }
    }
}

/* Scales a column so that it runs from 0 to 1 over a series' kept readings. */
static void scale_to_window(Scratch *s, float *restrict scaled, const float *restrict values) {
    float ends[SIDES];
    for (int side = 0; side < SIDES; side++) {
        signed_where(s->spare, values, sign_of_side(side), s->kept);
        ends[side] = sign_of_side(side) * largest(s->spare, INPUT_STEPS);
    }
    const float inverse_range = 1 / (ends[UPPER_SIDE] - ends[LOWER_SIDE] + LEAST_RANGE);
    for (int step = 0; step < REGRESSION_STEPS; step++) {
        const float place = (values[step] - ends[LOWER_SIDE]) * inverse_range;
        scaled[step] = clamped(place, -RANGE_MARGIN, 1 + RANGE_MARGIN);
    }
}

/* Leaves the stored coefficients' effect in `effect`, as shares of the level, and fills `in_range`
 * with the columns that a series fits for itself. */
static void prepare_columns(Scratch *s, int series) {
    const float *stored = WEIGHTS.stored_coefficients + series % CHANNELS * COLUMNS;
    memset(s->effect, 0, sizeof s->effect);
    for (int column = 0; column < COLUMNS; column++) {
        add_scaled(s->effect, s->columns[column], stored[column], REGRESSION_STEPS);
        scale_to_window(s, s->in_range[column], s->columns[column]);
    }
#if HAS_TAILS
    /* The two tails rise from 0 to 1 towards each end of the stored effect. */
    float *lower = s->in_range[COLUMNS];
    float *upper = s->in_range[COLUMNS + 1];
    scale_to_window(s, upper, s->effect);
    for (int step = 0; step < REGRESSION_STEPS; step++) {
        const float place = upper[step];
        lower[step] = larger(1 - place / TAIL, 0);
        upper[step] = larger(1 - (1 - place) / TAIL, 0);
    }
#endif
}
