/* What is usual at each phase of the season, and on each type of day.
 *
 * `weigh_phases` comes first. The functions after it must be given the same weights.
 */

/* Adds up a series' steps by their phase. Without a season, all of them have one phase. */
INLINE void sum_by_phase(float *restrict sums, const float *restrict values) {
    if (!HAS_SEASON) {
        sums[0] = sum(values, INPUT_STEPS);
        return;
    }
    memcpy(sums, values, CYCLE * sizeof *sums);
    for (int cycle = 1; cycle < CYCLES; cycle++)
        add(sums, values + cycle * CYCLE, CYCLE);
}

/* Adds the value of each step's phase, times a factor, to so many steps. */
INLINE void add_by_phase(float *restrict to, const float *restrict by_phase, float factor,
                         int steps) {
    if (!HAS_SEASON) {
        for (int step = 0; step < steps; step++)
            to[step] += factor * by_phase[0];
        return;
    }
    const int in_whole_cycles = steps / CYCLE * CYCLE;
    for (int first = 0; first < in_whole_cycles; first += CYCLE)
        add_scaled(to + first, by_phase, factor, CYCLE);
    add_scaled(to + in_whole_cycles, by_phase, factor, steps - in_whole_cycles);
}

/* Fills `phase_means` from a series' past steps. */
static void find_phase_means(Scratch *s, const float *values, const float *weights) {
    multiply(s->spare, weights, values, INPUT_STEPS);
    sum_by_phase(s->phase_means, s->spare);
    for (int phase = 0; phase < REGRESSION_PHASES; phase++)
        s->phase_means[phase] /= s->phase_weights[phase] + TINY;
}

/* Fills `phase_weights`, and with day types also `day_type`, `switches` and
 * `day_type_information`. */
static void weigh_phases(Scratch *s, const float *weights) {
    sum_by_phase(s->phase_weights, weights);
#if HAS_DAY_TYPES
    memcpy(s->day_type, s->in_range[0], REGRESSION_STEPS * sizeof *s->day_type);
    find_phase_means(s, s->day_type, weights);
    add_by_phase(s->day_type, s->phase_means, -1, REGRESSION_STEPS);

    /* A slope rests on the changes from one cycle to the next, which a trend cannot mislead. */
    const float *flag = s->in_range[0];
    memset(s->spare, 0, REGRESSION_PHASES * sizeof *s->spare);
    for (int step = REGRESSION_PHASES; step < INPUT_STEPS; step++) {
        const int before = step - REGRESSION_PHASES;
        const float change = flag[step] - flag[before];
        s->switches[step] = smaller(weights[step], weights[before]) * change;
        s->spare[step] = s->switches[step] * change;
    }
    sum_by_phase(s->day_type_information, s->spare);
#endif
}

#if HAS_DAY_TYPES
/* Fills `of_day_type` with what each step's type of day adds to its phase in a series. */
static void find_of_day_type(Scratch *s, const float *values) {
    memset(s->spare, 0, REGRESSION_PHASES * sizeof *s->spare);
    for (int step = REGRESSION_PHASES; step < INPUT_STEPS; step++)
        s->spare[step] = s->switches[step] * (values[step] - values[step - REGRESSION_PHASES]);
    float *slopes = s->day_type_slopes;
    sum_by_phase(slopes, s->spare);
    for (int phase = 0; phase < REGRESSION_PHASES; phase++)
        slopes[phase] /= s->day_type_information[phase] + DAY_TYPE_PRIOR;
    memset(s->of_day_type, 0, sizeof s->of_day_type);
    add_by_phase(s->of_day_type, slopes, 1, REGRESSION_STEPS);
    for (int step = 0; step < REGRESSION_STEPS; step++)
        s->of_day_type[step] *= s->day_type[step];
}
#endif

/* Takes what is usual out of a series' past steps. That is left in `phase_means`, and with day
 * types also in `of_day_type`. */
static void remove_usual(Scratch *s, float *values, const float *weights) {
    find_phase_means(s, values, weights);
    add_by_phase(values, s->phase_means, -1, INPUT_STEPS);
#if HAS_DAY_TYPES
    find_of_day_type(s, values);
    add_scaled(values, s->of_day_type, -1, INPUT_STEPS);
#endif
}
