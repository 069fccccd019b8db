/* Scaling one window's known values, and finding those that cannot be used. */

/* Leaves a window's known values in `known_scaled`. A category becomes its position, from 0. */
static void scale_known(Scratch *restrict s, const float *restrict known) {
    /* A vector could read past the caller's array, so each step is first copied to a padded row. */
    memset(s->known_scaled, 0, sizeof s->known_scaled);
    for (int step = 0; step < STEPS; step++)
        memcpy(s->known_scaled[step], known + step * KNOWN, KNOWN * sizeof *known);
    for (int column = 0; column < KNOWN; column += LANES) {
        const Vector mean = load(WEIGHTS.known_mean + column);
        const Vector mean_rounding = load(WEIGHTS.known_mean_rounding + column);
        const Vector inverse_std = load(WEIGHTS.known_inverse_std + column);
        for (int step = 0; step < STEPS; step++) {
            float *values = s->known_scaled[step] + column;
            store(values, (load(values) - mean - mean_rounding) * inverse_std);
        }
    }
}

/* Returns whether each of a step's scaled values is a number, and names a category if it must. */
INLINE bool is_valid_step(const float *scaled) {
    Vector invalid = {0};
    for (int column = 0; column < KNOWN; column += LANES) {
        const Vector value = load(scaled + column);
        const Vector categories = load(WEIGHTS.known_category_counts + column);
        const Integers is_whole = value + ROUNDER - ROUNDER == value;
        const Integers names_category = is_whole & (value >= 0) & (value < categories);
        const Integers is_number = magnitude(value) < LARGEST_READING;
        invalid += choose(is_number & (names_category | (categories == 0)), splat(0), splat(1));
    }
    return total(invalid) == 0;
}

#if RAW
static bool any_is_absent(const float *values, int count) {
    for (int at = 0; at < count; at++) {
        if (!is_reading(values[at]))
            return true;
    }
    return false;
}

INLINE bool any_is_reading(const float *values, int count) {
    for (int at = 0; at < count; at++) {
        if (is_reading(values[at]))
            return true;
    }
    return false;
}
#endif

/* Scales a window's known values, with zeros at each step that is not used. Returns whether all of
 * the steps that are used are valid. */
static bool screen_known(Scratch *s, const float *history, const float *known, int window) {
    scale_known(s, known);
    bool all_are_valid = true;
    for (int step = 0; step < STEPS; step++) {
        float *scaled = s->known_scaled[step];
        const bool is_valid = is_valid_step(scaled);
        bool is_used = true;
#if RAW
        /* A past step is ignored, with its readings, if it lacks a known value or has no reading.
         */
        if (step < LOOKBACK) {
            const bool is_complete = is_valid || !any_is_absent(scaled, KNOWN);
            is_used = is_complete && any_is_reading(history + step * CHANNELS, CHANNELS);
            s->is_used_step[window][step] = is_used;
        }
#else
        (void)history;
        (void)window;
#endif
        if (is_used && !is_valid)
            all_are_valid = false;
        if (!is_used || !is_valid)
            memset(scaled, 0, sizeof s->known_scaled[step]);
    }
    return all_are_valid;
}
