/* The effects of known values, by a robust ridge regression within each window.
 *
 * The model stores coefficients from the table's whole history. A window corrects them as far as
 * its own steps give reason to. All but the last function work in widths of the series' bulk.
 */

enum {
    REGRESSION_STEPS = INPUT_STEPS + HORIZON,
    REGRESSION_PHASES = HAS_SEASON ? CYCLE : 1,
    TARGET = UNKNOWNS, /* In `changes` and `system`, the target comes after the columns. */
};

#include "regression_columns.h"
#include "regression_phases.h"

/* Fills `fit_weights`, `target` and `sizes`. */
static void weigh_for_the_fit(Scratch *restrict s, int series, Bulk bulk) {
    const float *values = s->values[series];
    const float inverse_width = 1 / (bulk.width + TINY);
    for (int step = 0; step < INPUT_STEPS; step++) {
        /* A far reading counts little, yet a column that marks only such ones is fitted to them. */
        const float distance = smaller(beyond(values[step], bulk) * inverse_width, FURTHEST_FITTED);
        s->fit_weights[step] = s->kept[step] / (1 + distance);
        const float in_widths = (values[step] - bulk.low) * inverse_width;
        s->target[step] = clamped(in_widths, -FURTHEST_FITTED, FURTHEST_FITTED);
        s->sizes[step] = fabsf(s->target[step] + bulk.low * inverse_width);
    }
}

/* Fills `shape`, the factor on each step's effects.
 *
 * Rain takes a share of a park's visitors, and so nothing at night. For such a channel the factor
 * is the step's usual size over the level. For one whose effects add, it is 1.
 */
static void find_shape(Scratch *s, int series, float level) {
    for (int step = 0; step < REGRESSION_STEPS; step++)
        s->shape[step] = 1;
    if (WEIGHTS.proportional[series % CHANNELS] == 0)
        return;
    for (int step = 0; step < INPUT_STEPS; step++)
        s->sizes[step] -= level;
    weigh_phases(s, s->fit_weights);
    remove_usual(s, s->sizes, s->fit_weights);
    const float inverse_level = 1 / (level + NO_INFORMATION);
    add_by_phase(s->shape, s->phase_means, inverse_level, REGRESSION_STEPS);
#if HAS_DAY_TYPES
    add_scaled(s->shape, s->of_day_type, inverse_level, REGRESSION_STEPS);
#endif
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
 * before, and less what is usual, since the head forecasts what lasts and what recurs anyway. */
static void find_changes(Scratch *s, float *restrict changes, const float *values) {
    changes[0] = 0;
    for (int step = 1; step < INPUT_STEPS; step++)
        changes[step] = values[step] - PERSISTENCE * values[step - 1];
    remove_usual(s, changes, s->pair_weights);
}

/* Fills `system` with the normal equations, from the diagonal on. They are symmetric. */
static void make_system(Scratch *s) {
    for (int column = 0; column < UNKNOWNS; column++) {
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
static void solve(Scratch *s, float coefficients[UNKNOWNS]) {
    for (int column = 0; column < UNKNOWNS; column++) {
        const float *equation = s->system[column];
        for (int later = column + 1; later < UNKNOWNS; later++) {
            /* By symmetry, the later equation has this term where this one has the later's. */
            const float factor = equation[later] / equation[column];
            for (int term = later; term <= TARGET; term++)
                s->system[later][term] -= factor * equation[term];
        }
    }
    for (int column = UNKNOWNS - 1; column >= 0; column--) {
        const float *equation = s->system[column];
        float rest = equation[TARGET];
        for (int later = column + 1; later < UNKNOWNS; later++)
            rest -= equation[later] * coefficients[later];
        coefficients[column] = rest / equation[column];
    }
}

/* Adds to `effect` what a series' own steps show beyond it. */
static void correct_effect(Scratch *s) {
    weigh_pairs(s);
    weigh_phases(s, s->pair_weights);
    for (int column = 0; column < UNKNOWNS; column++) {
        multiply(s->to_fit, s->shape, s->in_range[column], INPUT_STEPS);
        find_changes(s, s->changes[column], s->to_fit);
    }
    for (int step = 0; step < INPUT_STEPS; step++)
        s->to_fit[step] = s->target[step] - s->shape[step] * s->effect[step];
    find_changes(s, s->changes[TARGET], s->to_fit);
    make_system(s);
    float corrections[UNKNOWNS];
    solve(s, corrections);
    for (int column = 0; column < UNKNOWNS; column++)
        add_scaled(s->effect, s->in_range[column], corrections[column], REGRESSION_STEPS);
}

/* Takes the effects out of a series' `values`, which are then counted from the bulk's low end, and
 * leaves the effects ahead in `regression_effects`. */
static void remove_regression(Scratch *s, int series, Bulk bulk) {
    weigh_for_the_fit(s, series, bulk);
    prepare_columns(s, series);

    /* The stored coefficients are shares of the level, which is the mean size of a reading. */
    const float count = sum(s->fit_weights, INPUT_STEPS) + TINY;
    const float level = dot(s->fit_weights, s->sizes, INPUT_STEPS) / count;
    for (int step = 0; step < REGRESSION_STEPS; step++)
        s->effect[step] *= level;
    find_shape(s, series, level);
    correct_effect(s);

    /* The effects average to zero over the past, so that they leave the series' level alone. */
    const float usual = dot(s->fit_weights, s->effect, INPUT_STEPS) / count;
    for (int step = 0; step < REGRESSION_STEPS; step++)
        s->effect[step] = s->shape[step] * (s->effect[step] - usual);
#if HAS_DAY_TYPES
    add_scaled(s->target, s->effect, -1, INPUT_STEPS);
    weigh_phases(s, s->fit_weights);
    find_of_day_type(s, s->target);
    add(s->effect, s->of_day_type, REGRESSION_STEPS);
#endif

    /* The level goes first, or a small effect on a high level would be rounded. */
    float *values = s->values[series];
    for (int step = 0; step < INPUT_STEPS; step++)
        values[step] = (values[step] - bulk.low) - s->effect[step] * bulk.width;
    for (int step = 0; step < HORIZON; step++)
        s->regression_effects[series][step] = s->effect[INPUT_STEPS + step] * bulk.width;
}
