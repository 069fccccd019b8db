/* The network for known values.
 *
 * Each step's known values give every channel a shift and a factor. These effects are taken out of
 * the history and put back on the forecast, which a second small network then corrects.
 */

enum { KNOWN_STRIDE = PADDED(KNOWN_WIDTH) };

/* Leaves one window's numbers in `known_scaled`, and returns whether all are finite. */
static bool scale_known(Scratch *restrict s, const float *restrict known) {
    int invalid = 0;
    for (int step = 0; step < STEPS; step++) {
        for (int column = 0; column < KNOWN; column++) {
            const float centred = known[step * KNOWN + column] - WEIGHTS.known_mean[column];
            float scaled = centred * WEIGHTS.known_inverse_std[column];
            invalid |= !is_finite(scaled);
#if WINDOW_UNITS
            scaled = scaled < WEIGHTS.known_low[column] ? WEIGHTS.known_low[column] : scaled;
            scaled = scaled > WEIGHTS.known_high[column] ? WEIGHTS.known_high[column] : scaled;
#endif
            s->known_scaled[step][column] = scaled;
        }
    }
    return !invalid;
}

/* Adds each category's weights to `known_first`, and returns whether every code names one. */
static bool add_categories(Scratch *restrict s, const float *restrict known) {
    int invalid = 0;
    const float *weights = WEIGHTS.known_categories;
    for (int column = 0; column < KNOWN; column++) {
        if (CATEGORIES[column] == 0)
            continue;
        for (int step = 0; step < STEPS; step++) {
            const float position = known[step * KNOWN + column] - (float)FIRST_CODE[column];
            const bool is_in_range = position >= 0 && position < (float)CATEGORIES[column];
            const int index = is_in_range ? (int)position : 0;
            invalid |= (float)index != position;
            add(s->known_first[step], weights + index * KNOWN_STRIDE, KNOWN_STRIDE);
        }
        weights += CATEGORIES[column] * KNOWN_STRIDE;
    }
    return !invalid;
}

/* Returns exp(2 tanh(x / 2)), which keeps a factor between 1/7 and 7. */
INLINE Vector bounded_factor(Vector x) {
    return exponential(2 - 4 / (exponential(x) + 1));
}

/* Turns `known_effects`, [step][2][channel], into each series' shifts and factors. */
static void split_effects(Scratch *s, int window) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        const int series = window * CHANNELS + channel;
        for (int step = 0; step < PADDED(STEPS); step++) {
            /* The padding gets the first step's, so that its factors are ordinary numbers. */
            const float *effects = s->known_effects[step < STEPS ? step : 0];
            s->shifts[series][step] = effects[channel];
            s->log_factors[series][step] = effects[CHANNELS + channel];
        }
        for (int step = 0; step < PADDED(STEPS); step += LANES)
            store(s->factors[series] + step, bounded_factor(load(s->log_factors[series] + step)));
    }
}

/* Fills `step_context`: what the correction reads of the known values, alike for all channels. */
static void prepare_correction(Scratch *s, int window) {
    float mean_of_past[KNOWN_STRIDE] = {0};
    for (int step = 0; step < LOOKBACK; step++)
        add_scaled(mean_of_past, s->known_second[step], 1.0f / LOOKBACK, KNOWN_STRIDE);
    float of_past[KNOWN_STRIDE];
    dense(of_past, mean_of_past, &WEIGHTS.known_of_past, 1);

    dense(s->step_context[window], s->known_second + LOOKBACK, &WEIGHTS.known_of_now, HORIZON);
    for (int step = 0; step < HORIZON; step++) {
        add(s->step_context[window][step], of_past, KNOWN_STRIDE);
        add(s->step_context[window][step], WEIGHTS.known_step + step * KNOWN_STRIDE, KNOWN_STRIDE);
    }
}

/* Computes one window's effects, and returns whether its known values are valid. */
static bool find_effects(Scratch *s, const float *known, int window) {
    /* The first layer multiplies the numbers, and looks the categories up. */
    const bool numbers_are_valid = scale_known(s, known);
    dense(s->known_first, s->known_scaled, &WEIGHTS.known_numbers, STEPS);
    const bool categories_are_valid = add_categories(s, known);
    apply(relu, (float *)s->known_first, STEPS * KNOWN_STRIDE);

    dense(s->known_second, s->known_first, &WEIGHTS.known_mix, STEPS);
    apply(relu, (float *)s->known_second, STEPS * KNOWN_STRIDE);

    dense(s->known_effects, s->known_second, &WEIGHTS.known_effect, STEPS);
    split_effects(s, window);
    prepare_correction(s, window);
    return numbers_are_valid && categories_are_valid;
}

/* Puts a series in units of its spread, takes the effects out, and centres what is left. */
static void remove_effects(Scratch *s, int series) {
    const float inverse_std = 1 / s->std[series];
    const float *shifts = s->shifts[series];
    const float *factors = s->factors[series];
    float *values = s->values[series];

    s->newest[series] = values[LOOKBACK - 1] * inverse_std;
    for (int step = 0; step < LOOKBACK; step++)
        values[step] = (values[step] * inverse_std - shifts[step]) / factors[step];
    s->newest_adjusted[series] = values[LOOKBACK - 1];

    s->adjusted_mean[series] = centre(values);
    /* The seasonal head finds its own unit, so only the linear head needs the new spread. */
    if (!SEASONAL) {
        const float variance = dot(values, values, LOOKBACK) / LOOKBACK;
        s->adjusted_std[series] = sqrtf(variance + VARIANCE_EPSILON);
    }
}

/* Writes what the correction reads of a series as a whole, alike for all steps. */
static void describe_series(Scratch *s, int series, float *context) {
    float level = KNOWN_READS_LEVEL ? s->mean[series] : 0;
    float log_spread = KNOWN_READS_LEVEL ? logf(s->std[series]) : 0;
    if (KNOWN_READS_LEVEL && WINDOW_UNITS) {
        /* Far from the levels of training both fade to zero, or they would run away. */
        const float distance = level / LEVEL_REACH;
        const float fade = expf(-distance * distance * distance * distance);
        level *= fade;
        log_spread = tanhf(log_spread) * fade;
    }
    const float summary[] = {level, log_spread, s->newest[series], s->newest_adjusted[series]};
    dense(context, summary, &WEIGHTS.known_of_window, 1);
    add(context, WEIGHTS.known_channel + series % CHANNELS * KNOWN_STRIDE, KNOWN_STRIDE);
}

/* Puts the effects on a series' forecast, and corrects it and the logarithms of its increments. */
static void restore_effects(Scratch *s, int series) {
    float *forecast = s->forecast[series];
    for (int step = 0; step < HORIZON; step++) {
        const float shift = s->shifts[series][LOOKBACK + step];
        forecast[step] = forecast[step] * s->factors[series][LOOKBACK + step] + shift;
        s->correction_inputs[step][0] = forecast[step];
        s->correction_inputs[step][1] = shift;
        s->correction_inputs[step][2] = s->log_factors[series][LOOKBACK + step];
    }

    /* The first layer adds up what it reads of the step, of the known values and of the series. */
    float series_context[KNOWN_STRIDE];
    describe_series(s, series, series_context);
    dense(s->known_first, s->correction_inputs, &WEIGHTS.known_of_step, HORIZON);
    for (int step = 0; step < HORIZON; step++) {
        add(s->known_first[step], s->step_context[series / CHANNELS][step], KNOWN_STRIDE);
        add(s->known_first[step], series_context, KNOWN_STRIDE);
    }
    apply(relu, (float *)s->known_first, HORIZON * KNOWN_STRIDE);

    dense(s->known_second, s->known_first, &WEIGHTS.known_deepen, HORIZON);
    apply(relu, (float *)s->known_second, HORIZON * KNOWN_STRIDE);

    dense(s->corrections, s->known_second, &WEIGHTS.known_correction, HORIZON);
    for (int step = 0; step < HORIZON; step++) {
        forecast[step] += s->corrections[step][0];
#if QUANTILES > 0
        for (int increment = 0; increment < INCREMENTS; increment++)
            s->increments[series][increment * HORIZON + step] +=
                s->corrections[step][1 + increment];
#endif
    }
}
