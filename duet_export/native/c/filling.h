/* Estimates for a raw series' absent steps and outliers, from the level and the phase. */

/* Fills `local_levels`: each cycle's weighted mean, blended with those of the cycles around it.
 *
 * The blend is in double. Across a long gap the head reads the tiny differences between these
 * levels, and its outer quantiles would magnify the rounding of so long a float sum.
 */
static void find_local_levels(Scratch *restrict s, const float *weights, const float *values) {
    memset(s->blended_weights, 0, sizeof s->blended_weights);
    memset(s->blended_sums, 0, sizeof s->blended_sums);
    for (int source = 0; source < CYCLES; source++) {
        const int start = source * CYCLE;
        const double weight = sum(weights + start, CYCLE);
        if (weight == 0)
            continue;
        const double weighted_sum = dot(weights + start, values + start, CYCLE);
        const double *restrict shares = WEIGHTS.level_shares + (CYCLES - 1 - source);
        for (int cycle = 0; cycle < BLENDED_CYCLES; cycle++) {
            s->blended_weights[cycle] += shares[cycle] * weight;
            s->blended_sums[cycle] += shares[cycle] * weighted_sum;
        }
    }
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        const double weight = s->blended_weights[cycle] + (double)TINY;
        s->local_levels[cycle] = (float)(s->blended_sums[cycle] / weight);
    }
}

/* Fills `profile`: what each phase usually adds to its cycle's level. Newer cycles count more. */
static void find_profile(Scratch *restrict s, const float *weights, const float *values) {
    for (int phase = 0; phase < CYCLE; phase++) {
        s->profile[phase] = 0;
        s->profile_weights[phase] = PROFILE_PRIOR;
    }
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        const int start = cycle * CYCLE;
        for (int phase = 0; phase < CYCLE; phase++) {
            const float weight = weights[start + phase] * WEIGHTS.cycle_ageing[cycle];
            s->profile[phase] += weight * (values[start + phase] - s->local_levels[cycle]);
            s->profile_weights[phase] += weight;
        }
    }
    for (int phase = 0; phase < CYCLE; phase++)
        s->profile[phase] /= s->profile_weights[phase];
}

/* Fills `usual`: each step's local level, plus what its phase usually adds. */
static void find_usual_values(Scratch *restrict s, const float *weights, const float *values) {
    find_local_levels(s, weights, values);
    if (HAS_SEASON) {
        find_profile(s, weights, values);
        /* A cycle that was seen only at night seemed low, so the levels are found again. */
        for (int cycle = 0; cycle < CYCLES; cycle++) {
            for (int phase = 0; phase < CYCLE; phase++)
                s->spare[cycle * CYCLE + phase] = values[cycle * CYCLE + phase] - s->profile[phase];
        }
        find_local_levels(s, weights, s->spare);
    }
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        for (int phase = 0; phase < CYCLE; phase++) {
            const float of_phase = HAS_SEASON ? s->profile[phase] : 0;
            s->usual[cycle * CYCLE + phase] = s->local_levels[cycle] + of_phase;
        }
    }
}

/* Returns the weighted sum of the few steps on both sides of one. */
INLINE float of_neighbours(const float *step) {
    float result = 0;
#pragma GCC unroll 16
    for (int distance = 1; distance <= NEIGHBOURS; distance++)
        result += NEIGHBOUR_WEIGHTS[distance - 1] * (step[-distance] + step[distance]);
    return result;
}

/* Moves each step of a series towards its estimate, by as much as its weight falls short of 1. */
static void fill(Scratch *s, int series) {
    const float *weights = s->step_weights[series];
    float *values = s->values[series];
    find_usual_values(s, weights, values);

    /* These two have a margin of zeros at each end, so that every step has all its neighbours. */
    memset(s->neighbour_weights, 0, sizeof s->neighbour_weights);
    memset(s->neighbour_surprises, 0, sizeof s->neighbour_surprises);
    float *padded_weights = s->neighbour_weights + NEIGHBOURS;
    float *surprises = s->neighbour_surprises + NEIGHBOURS;
    for (int step = 0; step < INPUT_STEPS; step++) {
        padded_weights[step] = weights[step];
        surprises[step] = weights[step] * (values[step] - s->usual[step]);
    }

    /* An estimate is the usual value, plus how far the neighbours lie from theirs. */
    for (int step = 0; step < INPUT_STEPS; step++) {
        const float support = of_neighbours(padded_weights + step) + NEIGHBOUR_PRIOR;
        const float estimate = s->usual[step] + of_neighbours(surprises + step) / support;
        values[step] = weights[step] * values[step] + (1 - weights[step]) * estimate;
    }
}
