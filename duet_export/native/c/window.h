/* A raw series in its own units, with a weight for each step.
 *
 * An absent step weighs nothing, and an outlier weighs the less the further out it lies. Only the
 * bands of a series of zeros take their scale from the table, so scaling any other series scales
 * its forecast.
 */

/* This is where each number lies in `window_statistics`, after the share seen in each age band. */
enum {
    OUTLIER_SHARE_AT = AGE_BANDS,
    OUTLIER_SIDE_AT = OUTLIER_SHARE_AT + MEMORIES,
    FURTHEST_OUTLIER_AT = OUTLIER_SIDE_AT + MEMORIES,
    READING_COUNT_AT,
    RESTS_ON_ZERO_AT,
};
_Static_assert(RESTS_ON_ZERO_AT + 1 == WINDOW_STATISTICS, "a statistic is missing");

/* Returns a step's distance from the bulk, if it is within the series and its reading is kept. */
INLINE float kept_distance(const Scratch *s, int step) {
    return step >= 0 && step < INPUT_STEPS ? s->distances[step] * s->kept[step] : 0;
}

/* Returns a step's distance, less twice the largest one at the same phase a season away. */
static float unexcused_distance(const Scratch *s, int step) {
    float excuse = 0;
    for (int at = 0; at < EXCUSING_LAG_COUNT; at++) {
        excuse = larger(excuse, kept_distance(s, step - EXCUSING_LAGS[at]));
        excuse = larger(excuse, kept_distance(s, step + EXCUSING_LAGS[at]));
    }
    return kept_distance(s, step) - 2 * excuse;
}

/* Fills a series' `step_weights`, and returns how far its furthest reading is from the bulk. */
static float weigh_readings(Scratch *restrict s, int series, Bulk bulk) {
    float *weights = s->step_weights[series];
    for (int step = 0; step < INPUT_STEPS; step++)
        s->distances[step] = beyond(s->values[series][step], bulk) * s->seen[step];
    const float furthest = largest(s->distances, INPUT_STEPS);

    /* Most series have no outlier at all, and the others have few. */
    memcpy(weights, s->kept, INPUT_STEPS * sizeof *weights);
    const float width = bulk.width + TINY;
    const float trusted = TRUSTED_DISTANCE * width;
    for (int step = 0; furthest > trusted && step < INPUT_STEPS; step++) {
        if (s->distances[step] > trusted) {
            const float to_ignored = IGNORED_DISTANCE - unexcused_distance(s, step) / width;
            weights[step] *= clamped(to_ignored / (IGNORED_DISTANCE - TRUSTED_DISTANCE), 0, 1);
        }
    }

    int any_falls_short = 0;
    for (int step = 0; step < INPUT_STEPS; step++)
        any_falls_short |= weights[step] < 1;
    s->is_whole[series] = !any_falls_short;
    return furthest;
}

/* Writes what the network is told of a series' gaps and outliers. */
static void describe_gaps(Scratch *restrict s, int series, Bulk bulk) {
    float *statistics = s->window_statistics[series];
    if (s->is_whole[series]) {
        for (int at = 0; at < FURTHEST_OUTLIER_AT; at++)
            statistics[at] = at < AGE_BANDS ? 1 : 0;
        return;
    }
    /* This fills whole strips, so it comes before the other statistics. */
    sum_runs(s->age_bands_sums[0], s->step_weights[series], AGE_BANDS_STARTS, AGE_BANDS_RUNS);
    dense(statistics, s->age_bands_sums, &WEIGHTS.age_bands, 1);

    /* How much of each recent step was left out, and on which side of the bulk. The distances are
     * no longer needed, so their buffer is used again. */
    const int first = INPUT_STEPS - SCORED;
    float *left_out = s->distances;
    float *left_out_by_side = s->spare;
    for (int step = 0; step < SCORED; step++) {
        const float value = s->values[series][first + step];
        const float side = value > bulk.low ? 1 : value < bulk.low ? -1 : 0;
        left_out[step] = s->seen[first + step] - s->step_weights[series][first + step];
        left_out_by_side[step] = side * left_out[step];
    }
    for (int memory = 0; memory < MEMORIES; memory++) {
        const float *fading = WEIGHTS.fading + memory * PADDED(SCORED);
        const float share = dot(left_out, fading, SCORED);
        const float side = dot(left_out_by_side, fading, SCORED);
        statistics[OUTLIER_SHARE_AT + memory] = softsign(OUTLIER_GAIN * share);
        statistics[OUTLIER_SIDE_AT + memory] = softsign(OUTLIER_GAIN * side);
    }
}

/* Standardises a series' `values` by the readings that count, and records the way back. A step that
 * weighs nothing stands at the mean. */
static void standardise(Scratch *restrict s, int series, Bulk bulk, float count) {
    const float *weights = s->step_weights[series];
    const float inverse_width = 1 / (bulk.width + TINY);
    float *values = s->values[series];

    /* A value that weighs nothing may be huge, so it goes before anything is squared. */
    for (int step = 0; step < INPUT_STEPS; step++) {
        const float in_widths = (values[step] - bulk.low) * inverse_width;
        values[step] = weights[step] > 0 ? in_widths : 0;
    }
    const float mean = dot(weights, values, INPUT_STEPS) / count;
    for (int step = 0; step < INPUT_STEPS; step++) {
        const float centred = values[step] - mean;
        values[step] = weights[step] > 0 ? centred : 0;
        s->spare[step] = weights[step] * values[step];
    }
    const float variance = dot(s->spare, values, INPUT_STEPS) / count;

    /* A few readings say little of the spread, so they get a share of their level. */
    const float readings = larger(count, 1);
    const float of_level = LONE_SPREAD * bulk.size * inverse_width;
    const float floor = LEAST_SPREAD + of_level / (readings * readings * readings);
    const float std = sqrtf(variance + floor * floor);
    const float inverse_std = 1 / std;
    for (int step = 0; step < INPUT_STEPS; step++)
        values[step] *= inverse_std;

    /* The offset takes up whatever the pivot loses to rounding. */
    const float pivot = bulk.origin + bulk.low;
    s->pivot[series] = pivot;
    s->offset[series] = (bulk.origin - pivot) + bulk.low + mean * bulk.width;
    s->spread[series] = std * bulk.width;
    s->zero[series] = -(pivot * inverse_width + mean) * inverse_std;

    /* Zeros have no spread, so their bands get the one that one usual reading would give them. */
    const float if_all_zero = WEIGHTS.raw_usual_size[series % CHANNELS] / sqrtf(readings);
    s->band_unit[series] = s->spread[series] > 0 ? s->spread[series] : if_all_zero;
}

/* Weighs a series' readings, describes them, and leaves them standardised in `values`. */
static void scale_window(Scratch *restrict s, int series, Bulk bulk) {
    const float furthest = weigh_readings(s, series, bulk);
    const float count = sum(s->step_weights[series], INPUT_STEPS) + TINY;
    const float width = bulk.width + TINY;

    float *statistics = s->window_statistics[series];
    describe_gaps(s, series, bulk);
    statistics[FURTHEST_OUTLIER_AT] = (logf(furthest + width) - logf(width)) / LOG_SCALE;
    statistics[READING_COUNT_AT] = logf(larger(count, 1)) / LOG_SCALE;
    statistics[RESTS_ON_ZERO_AT] = s->rests_on_zero[series] ? 1 : 0;

    standardise(s, series, bulk, count);
}
