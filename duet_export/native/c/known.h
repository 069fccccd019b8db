/* Known values. Their effects are taken out of the history and put
 * back on the forecast, which a small network then corrects. */

enum { KNOWN_ROW = PADDED(KNOWN_WIDTH) };

/* Runs the first layer on one window's known values, and returns whether all are valid. */
static bool embed(Scratch *restrict s, const float *restrict known) {
    int invalid = 0;
    for (int step = 0; step < STEPS; step++) {
        for (int column = 0; column < KNOWN; column++) {
            float x = (known[step * KNOWN + column] - WEIGHTS.known_mean[column]) *
                      WEIGHTS.known_inverse_std[column];
            invalid |= x - x != 0; /* which only an infinity or a NaN is */
            if (WINDOW_UNITS)
                x = x < WEIGHTS.known_low[column]    ? WEIGHTS.known_low[column]
                    : x > WEIGHTS.known_high[column] ? WEIGHTS.known_high[column]
                                                     : x;
            s->known_in[step][column] = x;
        }
    }
    dense(s->known_first, s->known_in, &WEIGHTS.known_numbers, STEPS);

    const float *categories = WEIGHTS.known_categories;
    for (int column = 0; column < KNOWN; column++) {
        const float mean = WEIGHTS.known_mean[column];
        for (int step = 0; CATEGORIES[column] > 0 && step < STEPS; step++) {
            float position = known[step * KNOWN + column] - mean;
            int index = position >= 0 && position < (float)CATEGORIES[column] ? (int)position : 0;
            invalid |= (float)index != position;
            add_scaled(s->known_first[step], categories + index * KNOWN_ROW, 1, KNOWN_ROW);
        }
        categories += CATEGORIES[column] * KNOWN_ROW;
    }
    return !invalid;
}

/* exp(2 tanh(x / 2)), which keeps a factor between 1/7 and 7. */
INLINE Vector bounded_factor(Vector x) {
    return exponential(2 - 4 / (exponential(x) + 1));
}

/* Computes one window's effects, and returns whether its known values are valid. */
static bool find_effects(Scratch *s, const float *known, int window) {
    const int first = window * CHANNELS;
    bool valid = embed(s, known);
    apply(relu, (float *)s->known_first, STEPS * KNOWN_ROW);
    dense(s->known_hidden, s->known_first, &WEIGHTS.known_mix, STEPS);
    apply(relu, (float *)s->known_hidden, STEPS * KNOWN_ROW);
    dense(s->known_out, s->known_hidden, &WEIGHTS.known_effect, STEPS);
    for (int channel = 0; channel < CHANNELS; channel++) {
        for (int step = 0; step < PADDED(STEPS); step++) {
            const float *both = s->known_out + (step < STEPS ? step : 0) * PADDED(2 * CHANNELS);
            s->shift[first + channel][step] = both[channel];
            s->raw_log_scale[first + channel][step] = both[CHANNELS + channel];
        }
    }
    memcpy(s->factor + first, s->raw_log_scale + first, CHANNELS * sizeof s->factor[0]);
    apply(bounded_factor, (float *)(s->factor + first), CHANNELS * PADDED(STEPS));

    float average[KNOWN_ROW] = {0}, of_past[KNOWN_ROW];
    for (int step = 0; step < LOOKBACK; step++)
        add_scaled(average, s->known_hidden[step], 1.0f / LOOKBACK, KNOWN_ROW);
    dense(of_past, average, &WEIGHTS.known_of_past, 1);
    dense(s->by_step[window], s->known_hidden[KNOWN > 0 ? LOOKBACK : 0], &WEIGHTS.known_of_now,
          HORIZON);
    for (int step = 0; step < HORIZON; step++) {
        add_scaled(s->by_step[window][step], of_past, 1, KNOWN_ROW);
        add_scaled(s->by_step[window][step], WEIGHTS.known_step + step * KNOWN_ROW, 1, KNOWN_ROW);
    }
    return valid;
}

/* Takes the effects out of a row, in units of its own spread, and centres what is left. */
static void remove_effects(Scratch *s, int row) {
    const float *shift = s->shift[row], *factor = s->factor[row];
    Moments *own = &s->moments[row];
    float *series = s->series[row], inverse_std = 1 / own->std;
    own->last = series[LOOKBACK - 1] * inverse_std;
    for (int step = 0; step < LOOKBACK; step++)
        series[step] = (series[step] * inverse_std - shift[step]) / factor[step];
    own->last_adjusted = series[LOOKBACK - 1];
    own->inner_mean = centre(series);
    if (!SEASONAL) /* which finds its own unit */
        own->inner_std = sqrtf(dot(series, series, LOOKBACK) / LOOKBACK + VARIANCE_EPSILON);
}

/* Writes what the correction reads of a row as a whole. */
static void summarise(const Moments *own, float *summary) {
    summary[0] = KNOWN_LEVEL ? own->mean : 0;
    summary[1] = KNOWN_LEVEL ? logf(own->std) : 0;
    if (KNOWN_LEVEL && WINDOW_UNITS) { /* both fade far from the levels of training */
        float reach = own->mean / LEVEL_REACH, fade = expf(-reach * reach * reach * reach);
        summary[0] *= fade;
        summary[1] = tanhf(summary[1]) * fade;
    }
    summary[2] = own->last;
    summary[3] = own->last_adjusted;
}

/* Puts the effects on a row's forecast, and corrects it and the logarithms of its increments. */
static void restore_effects(Scratch *s, int row) {
    const int channel = row % CHANNELS;
    float summary[STRIP], by_channel[KNOWN_ROW], *steps = s->steps[row];
    summarise(&s->moments[row], summary);
    dense(by_channel, summary, &WEIGHTS.known_of_window, 1);
    add_scaled(by_channel, WEIGHTS.known_channel + channel * KNOWN_ROW, 1, KNOWN_ROW);

    for (int step = 0; step < HORIZON; step++) {
        float *read = s->known_out + step * STRIP;
        read[1] = s->shift[row][LOOKBACK + step];
        read[2] = s->raw_log_scale[row][LOOKBACK + step];
        read[0] = steps[step] = steps[step] * s->factor[row][LOOKBACK + step] + read[1];
    }
    dense(s->known_first, s->known_out, &WEIGHTS.known_of_step, HORIZON);
    for (int step = 0; step < HORIZON; step++) {
        add_scaled(s->known_first[step], s->by_step[row / CHANNELS][step], 1, KNOWN_ROW);
        add_scaled(s->known_first[step], by_channel, 1, KNOWN_ROW);
    }
    apply(relu, (float *)s->known_first, HORIZON * KNOWN_ROW);
    dense(s->known_hidden, s->known_first, &WEIGHTS.known_deepen, HORIZON);
    apply(relu, (float *)s->known_hidden, HORIZON * KNOWN_ROW);
    dense(s->known_out, s->known_hidden, &WEIGHTS.known_correction, HORIZON);
    for (int step = 0; step < HORIZON; step++) {
        const float *corrections = s->known_out + step * PADDED(1 + INCREMENTS);
        steps[step] += corrections[0];
        for (int increment = 0; increment < INCREMENTS; increment++)
            s->increments[row][increment * HORIZON + step] += corrections[1 + increment];
    }
}
