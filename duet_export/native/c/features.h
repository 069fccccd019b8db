/* What the seasonal head reads of a standardised series. Nothing here is learned.
 *
 * A history is cut into cycles of its season, and naive rules are scored on it. Their mean error
 * becomes the series' unit, and its newest cycle's mean becomes its level. The head's experts are
 * linear functions of the history, counted from that level and in that unit.
 * duet_core/model/lags.py builds the tables, and says what each expert is.
 */

enum {
    WHOLE_CYCLES_STEPS = CYCLES * CYCLE,
    PHASES = CYCLE < HORIZON ? CYCLE : HORIZON, /* The horizon covers this many of them. */
    CYCLES_AHEAD = (HORIZON + CYCLE - 1) / CYCLE,
    ERRORS = ACROSS_RULES * WITHIN_RULES * MEMORIES,
};

/* This is where each of a series' features lies in `window_features`, after its rules' errors. */
enum {
    UNIT_AT = ERRORS,
    DISTANCE_TO_ZERO_AT,
    SKEW_AT,
    OFF_ZERO_AT = SKEW_AT + MEMORIES,
#if RAW
    COVERAGE_AT = OFF_ZERO_AT + MEMORIES,
    WINDOW_STATISTICS_AT = COVERAGE_AT + ACROSS_RULES * MEMORIES,
    WINDOW_EXPERTS_AT = WINDOW_STATISTICS_AT + WINDOW_STATISTICS,
#else
    WINDOW_EXPERTS_AT = OFF_ZERO_AT + MEMORIES,
#endif
};
_Static_assert(WINDOW_EXPERTS_AT + WINDOW_EXPERTS == WINDOW_FEATURES, "a feature is missing");

/* Squashes a float or a vector into (-REACH, REACH), and leaves small ones nearly as they are. */
#define SQUASHED(x, size) ((x) / ((size) * (1 / REACH) + 1))

/* Leaves a series in `whole_cycles`. A raw one is whole cycles, and any other repeats its first. */
static void extend_to_whole_cycles(Scratch *restrict s, int series) {
    const int repeated = WHOLE_CYCLES_STEPS - INPUT_STEPS;
    for (int step = 0; step < repeated; step++)
        s->whole_cycles[step] = s->values[series][REPEATED_STEPS[step]];
    memcpy(s->whole_cycles + repeated, s->values[series], INPUT_STEPS * sizeof(float));
    /* Vectors read past the end. Their extra lanes get no weight, but must hold no NaN. */
    memset(s->whole_cycles + WHOLE_CYCLES_STEPS, 0, 2 * STRIP * sizeof(float));
}

/* Returns a weighted sum of earlier steps, for a vector of steps. The lags and the weights are
 * constants wherever this is inlined, so a weight of zero costs nothing. */
INLINE Vector filtered(const float *steps, const int *lags, const float *weights, int count) {
    /* With the step itself last, a series that repeats exactly has an error of exactly zero. Adding
     * to -0 changes no number, so the compiler drops the first addition. */
    Vector result = splat(-0.0f);
#pragma GCC unroll 16
    for (int at = count - 1; at >= 0; at--) {
        if (weights[at] != 0)
            result += weights[at] * load(steps - lags[at]);
    }
    return result;
}

#if RAW
/* Returns how much a vector of a series' scored steps count, as they were `lag` steps earlier. A
 * filled step counts a little, so that the errors exist even where nothing was seen. */
INLINE Vector presence(const Scratch *s, int series, int step, int lag) {
    const Vector weights = load(s->step_weights[series] + INPUT_STEPS - SCORED + step - lag);
    return FILLED_WEIGHT + (1 - FILLED_WEIGHT) * weights;
}

/* Fills `series_fading`: the weights of the fading means for a series that is not whole. An error
 * counts if both its step and the step that predicts it were seen. Writes on how much each rests.
 */
static void weigh_errors(Scratch *restrict s, int series, float *restrict coverage) {
    for (int rule = 0; rule < ACROSS_RULES; rule++) {
        float (*weights)[PADDED(SCORED)] = s->series_fading[rule];
        Vector sums[MEMORIES] = {0};
        for (int step = 0; step < SCORED; step += LANES) {
            Vector counted = presence(s, series, step, 0);
            if (PREDICTING_LAGS[rule] > 0)
                counted *= presence(s, series, step, PREDICTING_LAGS[rule]);
            /* Lanes past the newest step have read arbitrary numbers. */
            counted = choose(lane_numbers() < (float)(SCORED - step), counted, splat(0));
            for (int memory = 0; memory < MEMORIES; memory++) {
                const Vector weight =
                    counted * load(WEIGHTS.fading + memory * PADDED(SCORED) + step);
                store(weights[memory] + step, weight);
                sums[memory] += weight;
            }
        }
        /* Each mean's weights must add up to 1 again. */
        for (int memory = 0; memory < MEMORIES; memory++) {
            coverage[rule * MEMORIES + memory] = total(sums[memory]);
            const float inverse = 1 / coverage[rule * MEMORIES + memory];
            for (int step = 0; step < SCORED; step += LANES)
                store(weights[memory] + step, load(weights[memory] + step) * inverse);
        }
    }
}
#endif

/* Returns the weights of the fading means of one rule across the cycles, [memory][scored step]. */
INLINE const float *fading_of(const Scratch *s, int series, int rule) {
#if RAW
    if (!s->is_whole[series])
        return (const float *)s->series_fading[rule];
#else
    (void)s;
    (void)series;
    (void)rule;
#endif
    return WEIGHTS.fading;
}

/* Adds a vector of steps to the mean of each memory. `fading` points at those steps' weights. */
INLINE void add_to_means(Vector means[MEMORIES], Vector values, const float *fading) {
    for (int memory = 0; memory < MEMORIES; memory++)
        means[memory] += values * load(fading + memory * PADDED(SCORED));
}

/* Writes the recent errors of the naive rules, [across rule][within rule][memory]. Each rule is
 * one filter across the cycles, followed by one within a cycle. */
static void score_rules(Scratch *restrict s, int series, float *restrict errors) {
    /* One more strip is computed, since the second filter's last vector reads past the end. */
    const float *newest = s->whole_cycles + WHOLE_CYCLES_STEPS - RESIDUALS;
    for (int step = 0; step < RESIDUALS + STRIP; step += LANES) {
#pragma GCC unroll 16
        for (int rule = 0; rule < ACROSS_RULES; rule++) {
            const float *weights = ACROSS_WEIGHTS + rule * ACROSS_TERMS;
            const Vector residuals = filtered(newest + step, ACROSS_LAGS, weights, ACROSS_TERMS);
            store(s->residuals[rule] + step, residuals);
        }
    }

    for (int across = 0; across < ACROSS_RULES; across++) {
        const float *scored = s->residuals[across] + RESIDUALS - SCORED;
        const float *fading = fading_of(s, series, across);
        Vector means[WITHIN_RULES * MEMORIES] = {0};
        for (int step = 0; step < SCORED; step += LANES) {
#pragma GCC unroll 16
            for (int rule = 0; rule < WITHIN_RULES; rule++) {
                const float *weights = WITHIN_WEIGHTS + rule * WITHIN_TERMS;
                const Vector error = filtered(scored + step, WITHIN_LAGS, weights, WITHIN_TERMS);
                add_to_means(means + rule * MEMORIES, magnitude(error), fading + step);
            }
        }
        for (int at = 0; at < WITHIN_RULES * MEMORIES; at++)
            errors[across * WITHIN_RULES * MEMORIES + at] = total(means[at]) + ERROR_FLOOR;
    }
}

/* Writes how skewed the recent steps are, and how seldom they are near a raw zero. */
static void describe_shape(Scratch *restrict s, int series, float *restrict features, float zero) {
    const float *scored = s->whole_cycles + WHOLE_CYCLES_STEPS - SCORED;
    /* The first rule across the cycles is the step itself. */
    const float *fading = fading_of(s, series, 0);
    Vector signed_squares[MEMORIES] = {0};
    Vector off_zero[MEMORIES] = {0};
    for (int step = 0; step < SCORED; step += LANES) {
        const Vector values = load(scored + step);
        const Vector distance = magnitude(values - zero) * (1 / NEAR_ZERO);
        add_to_means(signed_squares, values * magnitude(values), fading + step);
        add_to_means(off_zero, at_most(distance, 1), fading + step);
    }
    for (int memory = 0; memory < MEMORIES; memory++) {
        features[SKEW_AT + memory] = softsign(total(signed_squares[memory]));
        features[OFF_ZERO_AT + memory] = total(off_zero[memory]);
    }
}

/* Finds a series' unit and level, and fills its `window_experts` and `window_features`. In its
 * `values`, a raw zero lies at `zero`. */
static void find_window_features(Scratch *restrict s, int series, float zero) {
    float *features = s->window_features[series];
    extend_to_whole_cycles(s, series);
    for (int cycle = 0; cycle < CYCLES; cycle++)
        s->cycle_means[series][cycle] = sum(s->whole_cycles + cycle * CYCLE, CYCLE) / CYCLE;

#if RAW
    float coverage[ACROSS_RULES * MEMORIES];
    for (int at = 0; at < ACROSS_RULES * MEMORIES; at++)
        coverage[at] = 1;
    if (!s->is_whole[series])
        weigh_errors(s, series, coverage);
#endif
    score_rules(s, series, features);
    const float unit = sum(features, UNIT_ERRORS) / UNIT_ERRORS;
    const float level = s->level_and_changes[series][0];
    const float to_zero = (zero - level) / unit;
    s->unit[series] = unit;
    s->level[series] = level;

    /* The experts are the changes, the way back to the history's mean, and the way to zero. */
    float *experts = s->window_experts[series];
    const int changes = WINDOW_EXPERTS - 2;
    for (int expert = 0; expert < changes; expert++)
        experts[expert] = s->level_and_changes[series][1 + expert] / unit;
    experts[changes] = -level / unit;
    experts[changes + 1] = SQUASHED(to_zero, fabsf(to_zero));

    /* The network reads sizes by their logarithms. Whole strips are taken, so this comes first. */
    for (int error = 0; error < ERRORS; error++)
        features[error] /= unit;
    features[UNIT_AT] = unit;
    features[DISTANCE_TO_ZERO_AT] = 1 + at_most(splat(fabsf(to_zero)), FARTHEST_ZERO)[0];
    apply(logarithm, features, PADDED(SKEW_AT));

    describe_shape(s, series, features, zero);
#if RAW
    memcpy(features + COVERAGE_AT, coverage, sizeof coverage);
    memcpy(features + WINDOW_STATISTICS_AT, s->window_statistics[series],
           WINDOW_STATISTICS * sizeof(float));
#endif
    for (int expert = 0; expert < WINDOW_EXPERTS; expert++)
        features[WINDOW_EXPERTS_AT + expert] = SQUASHED(experts[expert], fabsf(experts[expert]));
}

/* Fills `step_experts`, [expert][step], for one series.
 *
 * At each phase of a cycle ahead, an expert is a sum of a few earlier steps and of cycles' means.
 * Neighbouring phases read neighbouring steps, so a vector of them takes one load for each term.
 */
static void find_step_experts(Scratch *restrict s, int series) {
    enum { VECTORS = PHASES > LANES ? 2 : 1 };
    const float inverse_unit = 1 / s->unit[series];

    /* With each cycle written twice, a whole cycle can be read from any phase on. */
    extend_to_whole_cycles(s, series);
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        const float *steps = s->whole_cycles + cycle * CYCLE;
        memcpy(s->doubled_cycles + 2 * cycle * CYCLE, steps, CYCLE * sizeof(float));
        memcpy(s->doubled_cycles + (2 * cycle + 1) * CYCLE, steps, CYCLE * sizeof(float));
    }

    /* A vector may reach past its cycle. The next cycle comes later, and overwrites that. */
    for (int column = 0; column < CYCLES_AHEAD * STEP_FEATURES; column++) {
        const int expert = column % STEP_FEATURES;
        const int start = column / STEP_FEATURES * CYCLE;
        const int first_term = WEIGHTS.term_starts[column];
        const int end_term = WEIGHTS.term_starts[column + 1];
        for (int phase = 0; phase < PHASES && start + phase < HORIZON; phase += VECTORS * LANES) {
            Vector sums[VECTORS];
            for (int vector = 0; vector < VECTORS; vector++)
                sums[vector] = splat(s->of_cycle_means[series][column]);
            for (int term = first_term; term < end_term; term++) {
                const float *source = s->doubled_cycles + WEIGHTS.term_places[term] + phase;
                for (int vector = 0; vector < VECTORS; vector++)
                    sums[vector] += WEIGHTS.term_weights[term] * load(source + vector * LANES);
            }
            /* The last few are surprises, of which only the size is read. */
            for (int vector = 0; vector < VECTORS; vector++) {
                const Vector value = expert < STEP_EXPERTS ? sums[vector] : magnitude(sums[vector]);
                store(s->step_experts[expert] + start + phase + vector * LANES,
                      value * inverse_unit);
            }
        }
    }

    /* The network's last block reaches past the horizon, where stale numbers could slow it. */
    for (int expert = 0; expert < STEP_FEATURES; expert++)
        memset(s->step_experts[expert] + HORIZON, 0, MOST_BLOCK_VECTORS * sizeof(Vector));
}
