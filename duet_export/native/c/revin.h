/* The scaler, and each window's normalisation by its own moments. */

/* Takes the mean out of a series, and returns it. */
INLINE float centre(float *series) {
    float mean = sum(series, LOOKBACK) / LOOKBACK;
    for (int step = 0; step < LOOKBACK; step++)
        series[step] -= mean;
    return mean;
}

/* Leaves each row of `series` scaled and centred, and records its moments. */
static void read_history(Scratch *restrict s, const float *restrict history, int rows) {
    for (int row = 0; row < rows; row++) {
        const int channel = row % CHANNELS;
        const float *raw = history + row / CHANNELS * LOOKBACK * CHANNELS + channel;
        const double inverse_std = 1 / WEIGHTS.std[channel];
        float *series = s->series[row];
        Moments *own = &s->moments[row];

        /* Counted from the first value, which is exact for a stuck or quiet channel. */
        const float first = own->first = raw[0];
        for (int step = 0; step < LOOKBACK; step++)
            series[step] = (raw[step * CHANNELS] - first) * (float)inverse_std;
        own->change = centre(series);
        own->change += SEASONAL ? centre(series) : 0; /* whose experts read the mean's rounding */
        double mean = (first - WEIGHTS.mean[channel]) * inverse_std + own->change;
        own->mean = (float)mean;
        own->variance = dot(series, series, LOOKBACK) / LOOKBACK;

        float floor = VARIANCE_EPSILON;
        if (WINDOW_UNITS) {
            own->zero = (float)(WEIGHTS.units_zero[channel] - mean);
            float of_level = own->zero * WEIGHTS.units_share[channel];
            float least = WEIGHTS.units_least[channel];
            floor = of_level * of_level + least * least;
        }
        own->std = sqrtf(own->variance + floor);
        own->inner_mean = 0;
        own->inner_std = 1;
    }
}

/* Turns each centred row into what the experts read. */
static void normalise(Scratch *s, int rows) {
    for (int row = 0; row < rows; row++) {
        const Moments *own = &s->moments[row];
        float slope = WEIGHTS.revin_gain[row % CHANNELS] / (KNOWN > 0 ? own->inner_std : own->std);
        float shift = WEIGHTS.revin_shift[row % CHANNELS];
        for (int step = 0; step < LOOKBACK; step++)
            s->normalised[row][step] = s->series[row][step] * slope + shift;
    }
}

/* Turns the head's output into a forecast in units of the window's own spread. */
static void denormalise(Scratch *s, int rows) {
    for (int row = 0; row < rows; row++) {
        const Moments *own = &s->moments[row];
        float slope = own->inner_std * WEIGHTS.inverse_gain[row % CHANNELS];
        float offset = own->inner_mean - slope * WEIGHTS.revin_shift[row % CHANNELS];
        for (int step = 0; step < HORIZON; step++)
            s->steps[row][step] = s->steps[row][step] * slope + offset;
    }
}
