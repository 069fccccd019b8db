/* The network for known values.
 *
 * Each step's known values give every channel a shift and a factor. These effects are taken out of
 * the history and put back on the forecast, which a second small network then corrects.
 */

enum { KNOWN_STRIDE = PADDED(KNOWN_WIDTH) };

#if WINDOW_UNITS
/* Keeps each number in `known_scaled` within the bounds that training saw. */
static void bound_numbers(Scratch *s) {
    for (int column = 0; column < KNOWN; column += LANES) {
        const Vector low = load(WEIGHTS.known_low + column);
        const Vector high = load(WEIGHTS.known_high + column);
        for (int step = 0; step < STEPS; step++) {
            const Vector value = maximum(load(s->known_scaled[step] + column), low);
            store(s->known_scaled[step] + column, choose(value > high, high, value));
        }
    }
}
#endif

/* Adds the weights of each step's categories to `known_first`. */
static void add_categories(Scratch *s) {
    const float *weights = WEIGHTS.known_categories;
    for (int column = 0; column < KNOWN; column++) {
        for (int step = 0; CATEGORIES[column] > 0 && step < STEPS; step++) {
            const int category = (int)s->known_scaled[step][column];
            add(s->known_first[step], weights + category * KNOWN_STRIDE, KNOWN_STRIDE);
        }
        weights += CATEGORIES[column] * KNOWN_STRIDE;
    }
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

/* Computes the effects of the window whose known values are in `known_scaled`. */
static void find_effects(Scratch *s, int window) {
#if WINDOW_UNITS
    bound_numbers(s);
#endif
    /* The first layer multiplies the numbers, and looks the categories up. */
    dense(s->known_first, s->known_scaled, &WEIGHTS.known_numbers, STEPS);
    add_categories(s);
    apply(relu, (float *)s->known_first, STEPS * KNOWN_STRIDE);

    dense(s->known_second, s->known_first, &WEIGHTS.known_mix, STEPS);
    apply(relu, (float *)s->known_second, STEPS * KNOWN_STRIDE);

    dense(s->known_effects, s->known_second, &WEIGHTS.known_effect, STEPS);
    split_effects(s, window);
    prepare_correction(s, window);
}

/* Puts a series in units of its spread, which a raw one is already, and takes the effects out. */
static void remove_effects(Scratch *s, int series) {
    const float inverse_std = RAW ? 1 : 1 / s->std[series];
    const float *shifts = s->shifts[series];
    const float *factors = s->factors[series];
    float *values = s->values[series] + LEAD;

    s->newest[series] = values[LOOKBACK - 1] * inverse_std;
    for (int step = 0; step < LOOKBACK; step++)
        values[step] = (values[step] * inverse_std - shifts[step]) / factors[step];
    s->newest_adjusted[series] = values[LOOKBACK - 1];

    /* A raw series has absent steps, so it is not centred again. */
    if (!RAW)
        s->adjusted_mean[series] = centre(values, LOOKBACK);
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
