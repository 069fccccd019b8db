/* The effects of known values, by a robust ridge regression within each window.
 *
 * The model stores coefficients from the table's whole history. A window corrects them as far as
 * its own steps give reason to. All but the last function work in widths of the series' bulk.
 */

enum {
    REGRESSION_STEPS = INPUT_STEPS + HORIZON,
    REGRESSION_PHASES = HAS_SEASON ? CYCLE : 1,
    TARGET = COLUMNS, /* In `changes` and `system`, the target comes after the columns. */
};

/* Fills `columns` from one window's `known_scaled`. */
static void make_columns(Scratch *s) {
    for (int column = 0; column < COLUMNS; column++) {
        const float low = WEIGHTS.column_low[column];
        const float high = WEIGHTS.column_high[column];
        float *values = s->columns[column];
        for (int step = 0; step < LEAD; step++)
            values[step] = 0;
        for (int step = 0; step < STEPS; step++) {
            const float known = s->known_scaled[step][KNOWN_OF_COLUMN[column]];
            /* Equal bounds name a category, which the column marks. */
            const float mark = known == low ? 1 : 0;
            values[LEAD + step] = low == high ? mark : clamped(known, low, high);
        }
    }
}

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

/* Fills `shape`, the factor on each step's effects, from the readings' sizes in `spare`.
 *
 * Rain takes a share of a park's visitors, and so nothing at night. For such a channel the factor
 * is the phase's usual size over the level. For one whose effects add, it is 1.
 */
static void find_shape(Scratch *s, int series, float level, float count) {
    for (int step = 0; step < INPUT_STEPS; step++)
        s->spare[step] = s->fit_weights[step] * (s->spare[step] - level);
    sum_by_phase(s->phase_means, s->spare);
    sum_by_phase(s->phase_weights, s->fit_weights);
    for (int phase = 0; phase < REGRESSION_PHASES; phase++) {
        const float share = s->phase_weights[phase] / count + NO_INFORMATION;
        const float excess = s->phase_means[phase] / count / (share * (level + NO_INFORMATION));
        s->phase_means[phase] = 1 + WEIGHTS.proportional[series % CHANNELS] * excess;
    }
    for (int step = 0; step < REGRESSION_STEPS; step++)
        s->shape[step] = s->phase_means[step % REGRESSION_PHASES];
}

/* Fills `fit_weights`, `target` and `shape`, and leaves the stored coefficients' effect in
 * `effect`. */
static void apply_stored_coefficients(Scratch *restrict s, int series, Bulk bulk) {
    const float *values = s->values[series];
    const float inverse_width = 1 / (bulk.width + TINY);
    for (int step = 0; step < INPUT_STEPS; step++) {
        /* A far reading counts little, yet a column that marks only such ones is fitted to them. */
        const float distance = smaller(beyond(values[step], bulk) * inverse_width, FURTHEST_FITTED);
        s->fit_weights[step] = s->kept[step] / (1 + distance);
        const float in_widths = (values[step] - bulk.low) * inverse_width;
        s->target[step] = clamped(in_widths, -FURTHEST_FITTED, FURTHEST_FITTED);
        s->spare[step] = fabsf(s->target[step] + bulk.low * inverse_width);
    }

    /* The stored coefficients are shares of the level, which is the mean size of a reading. */
    const float count = sum(s->fit_weights, INPUT_STEPS) + TINY;
    const float level = dot(s->fit_weights, s->spare, INPUT_STEPS) / count;
    find_shape(s, series, level, count);
    const float *stored = WEIGHTS.stored_coefficients + series % CHANNELS * COLUMNS;
    memset(s->effect, 0, sizeof s->effect);
    for (int column = 0; column < COLUMNS; column++)
        add_scaled(s->effect, s->columns[column], level * stored[column], REGRESSION_STEPS);
}

/* Fills `in_range`: each column, scaled so that it runs from 0 to 1 over the kept readings. */
static void scale_to_window(Scratch *restrict s) {
    for (int column = 0; column < COLUMNS; column++) {
        const float *values = s->columns[column];
        float ends[SIDES];
        for (int side = 0; side < SIDES; side++) {
            signed_where(s->spare, values, sign_of_side(side), s->kept);
            ends[side] = sign_of_side(side) * largest(s->spare, INPUT_STEPS);
        }
        const float inverse_range = 1 / (ends[UPPER_SIDE] - ends[LOWER_SIDE] + LEAST_RANGE);
        for (int step = 0; step < REGRESSION_STEPS; step++) {
            const float scaled = (values[step] - ends[LOWER_SIDE]) * inverse_range;
            s->in_range[column][step] = clamped(scaled, -RANGE_MARGIN, 1 + RANGE_MARGIN);
        }
    }
}

/* Fills `pair_weights` and `is_pair`. A step is paired with the one before it. */
static void weigh_pairs(Scratch *restrict s) {
    s->pair_weights[0] = 0;
    s->is_pair[0] = 0;
    for (int step = 1; step < INPUT_STEPS; step++) {
        const float weaker = smaller(s->fit_weights[step], s->fit_weights[step - 1]);
        s->pair_weights[step] = weaker * WEIGHTS.pair_ageing[step - 1];
        s->is_pair[step] = s->kept[step] * s->kept[step - 1];
    }
}

/* Writes what is fitted of a column or of the target. That is each step less a share of the one
 * before, and less its phase's mean, since the head forecasts what lasts and what recurs anyway. */
static void find_changes(Scratch *s, float *restrict changes, const float *values) {
    changes[0] = 0;
    for (int step = 1; step < INPUT_STEPS; step++)
        changes[step] = values[step] - PERSISTENCE * values[step - 1];

    multiply(s->spare, s->pair_weights, changes, INPUT_STEPS);
    sum_by_phase(s->phase_means, s->spare);
    for (int phase = 0; phase < REGRESSION_PHASES; phase++)
        s->phase_means[phase] /= s->phase_weights[phase] + TINY;
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        for (int phase = 0; phase < CYCLE; phase++)
            changes[cycle * CYCLE + phase] -= s->phase_means[HAS_SEASON ? phase : 0];
    }
}

/* Fills `system` with the normal equations, from the diagonal on. They are symmetric. */
static void make_system(Scratch *s) {
    for (int column = 0; column < COLUMNS; column++) {
        const float *changes = s->changes[column];
        multiply(s->spare, s->pair_weights, changes, INPUT_STEPS);
        for (int other = column; other <= TARGET; other++)
            s->system[column][other] = dot(s->spare, s->changes[other], INPUT_STEPS);

        /* The less a column moves in this window, the more its stored coefficient counts. */
        multiply(s->spare, s->is_pair, changes, INPUT_STEPS);
        const float swings = dot(s->spare, changes, INPUT_STEPS);
        const float ridge = RIDGE + PRIOR_SWINGS / (swings + NO_INFORMATION);
        s->system[column][column] = s->system[column][column] * (1 + ridge) + NO_INFORMATION;
    }
}

/* Solves `system` by Gaussian elimination. It is positive definite, so it needs no pivoting. */
static void solve(Scratch *s, float coefficients[COLUMNS]) {
    for (int column = 0; column < COLUMNS; column++) {
        const float *equation = s->system[column];
        for (int later = column + 1; later < COLUMNS; later++) {
            /* By symmetry, the later equation has this term where this one has the later's. */
            const float factor = equation[later] / equation[column];
            for (int term = later; term <= TARGET; term++)
                s->system[later][term] -= factor * equation[term];
        }
    }
    for (int column = COLUMNS - 1; column >= 0; column--) {
        const float *equation = s->system[column];
        float rest = equation[TARGET];
        for (int later = column + 1; later < COLUMNS; later++)
            rest -= equation[later] * coefficients[later];
        coefficients[column] = rest / equation[column];
    }
}

/* Takes the effects out of a series' `values`, which are then counted from the bulk's low end, and
 * leaves the effects ahead in `regression_effects`. */
static void remove_regression(Scratch *s, int series, Bulk bulk) {
    /* Start from the stored coefficients, and fit what they leave unexplained. */
    apply_stored_coefficients(s, series, bulk);
    for (int step = 0; step < INPUT_STEPS; step++)
        s->target[step] -= s->shape[step] * s->effect[step];
    scale_to_window(s);
    weigh_pairs(s);
    sum_by_phase(s->phase_weights, s->pair_weights);
    for (int column = 0; column < COLUMNS; column++) {
        multiply(s->shaped_column, s->shape, s->in_range[column], INPUT_STEPS);
        find_changes(s, s->changes[column], s->shaped_column);
    }
    find_changes(s, s->changes[TARGET], s->target);
    make_system(s);
    float corrections[COLUMNS];
    solve(s, corrections);
    for (int column = 0; column < COLUMNS; column++)
        add_scaled(s->effect, s->in_range[column], corrections[column], REGRESSION_STEPS);

    /* The effects average to zero over the past, so that they leave the series' level alone. */
    const float count = sum(s->fit_weights, INPUT_STEPS) + TINY;
    const float usual = dot(s->fit_weights, s->effect, INPUT_STEPS) / count;
    for (int step = 0; step < REGRESSION_STEPS; step++)
        s->effect[step] = s->shape[step] * (s->effect[step] - usual) * bulk.width;

    /* The level goes first, or a small effect on a high level would be rounded. */
    float *values = s->values[series];
    for (int step = 0; step < INPUT_STEPS; step++)
        values[step] = (values[step] - bulk.low) - s->effect[step];
    for (int step = 0; step < HORIZON; step++)
        s->regression_effects[series][step] = s->effect[INPUT_STEPS + step];
}
