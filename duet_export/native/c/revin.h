/* The scaler, and each series' normalisation by its moments (RevIN). */

/* Takes the mean out of a history, and returns it. */
INLINE float centre(float *values) {
    const float mean = sum(values, LOOKBACK) / LOOKBACK;
    for (int step = 0; step < LOOKBACK; step++)
        values[step] -= mean;
    return mean;
}

/* Returns a history's mean, counted from its first value so that a flat one gives it exactly. */
INLINE float exact_mean_if_flat(const float *values) {
    Vector lanes = {0};
    for (int step = 0; step + LANES <= LOOKBACK; step += LANES)
        lanes += load(values + step) - values[0];
    float changes = total(lanes);
    for (int step = LOOKBACK / LANES * LANES; step < LOOKBACK; step++)
        changes += values[step] - values[0];
    return values[0] + changes / LOOKBACK;
}

/* Returns what is added to a series' variance, so that a flat one has a unit too. */
INLINE float variance_floor(Scratch *s, int series) {
#if WINDOW_UNITS
    const int channel = series % CHANNELS;
    const float share_of_level = s->zero[series] * WEIGHTS.units_share[channel];
    const float least = WEIGHTS.units_least[channel];
    return share_of_level * share_of_level + least * least;
#else
    (void)s;
    (void)series;
    return VARIANCE_EPSILON;
#endif
}

/* Leaves each series in `values`, scaled and centred, and records its moments. */
static void read_history(Scratch *restrict s, const float *restrict history, int count) {
    for (int series = 0; series < count; series++) {
        const int channel = series % CHANNELS;
        const float *raw = history + series / CHANNELS * LOOKBACK * CHANNELS + channel;
        const double inverse_std = 1 / WEIGHTS.scaler_std[channel];
        float *values = s->values[series];

        /* Count from a raw value near the series, so that a high level loses no detail. */
        float pivot = raw[0];
        if (SEASONAL) {
            /* This head reads small differences, which a spike as the pivot would round away. */
            for (int step = 0; step < LOOKBACK; step++)
                values[step] = raw[step * CHANNELS];
            pivot = exact_mean_if_flat(values);
            for (int step = 0; step < LOOKBACK; step++)
                values[step] = (values[step] - pivot) * (float)inverse_std;
        } else {
            for (int step = 0; step < LOOKBACK; step++)
                values[step] = (raw[step * CHANNELS] - pivot) * (float)inverse_std;
        }
        s->pivot[series] = pivot;
        s->mean_from_pivot[series] = centre(values);

        const double scaled_pivot = (pivot - WEIGHTS.scaler_mean[channel]) * inverse_std;
        const double mean = scaled_pivot + s->mean_from_pivot[series];
        s->mean[series] = (float)mean;
#if WINDOW_UNITS
        s->zero[series] = (float)(WEIGHTS.units_zero[channel] - mean);
#endif
        s->variance[series] = dot(values, values, LOOKBACK) / LOOKBACK;
        s->std[series] = sqrtf(s->variance[series] + variance_floor(s, series));
        /* These stay as they are, unless the effects of known values are taken out. */
        s->adjusted_mean[series] = 0;
        s->adjusted_std[series] = 1;
    }
}

#if BODY
/* Leaves each series in `normalised`, with a spread of 1 and then RevIN's gain and shift. */
static void normalise(Scratch *s, int count) {
    for (int series = 0; series < count; series++) {
        const int channel = series % CHANNELS;
        /* Taking out the effects of known values has divided by the first spread already. */
        const float std = KNOWN_NETWORK ? s->adjusted_std[series] : s->std[series];
        const float slope = WEIGHTS.revin_gain[channel] / std;
        const float shift = WEIGHTS.revin_shift[channel];
        for (int step = 0; step < LOOKBACK; step++)
            s->normalised[series][step] = s->values[series][step] * slope + shift;
    }
}
#endif

#if !SEASONAL
/* Undoes `normalise` on the linear head's forecast, up to the series' own mean and spread. */
static void denormalise(Scratch *s, int count) {
    for (int series = 0; series < count; series++) {
        const int channel = series % CHANNELS;
        const float slope = s->adjusted_std[series] * WEIGHTS.revin_inverse_gain[channel];
        const float offset = s->adjusted_mean[series] - slope * WEIGHTS.revin_shift[channel];
        for (int step = 0; step < HORIZON; step++)
            s->forecast[series][step] = s->forecast[series][step] * slope + offset;
    }
}
#endif
