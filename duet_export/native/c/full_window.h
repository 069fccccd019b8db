/* From a history with no absent cell to scaled series and their moments. The linear head reads
 * these, as does a seasonal head that does not read raw windows. */

/* Returns a history's mean, counted from its first value so that a flat one gives it exactly. */
INLINE float mean_from_first(const float *values) {
    Vector lanes = {0};
    for (int step = 0; step + LANES <= LOOKBACK; step += LANES)
        lanes += load(values + step) - values[0];
    float changes = total(lanes);
    for (int step = LOOKBACK / LANES * LANES; step < LOOKBACK; step++)
        changes += values[step] - values[0];
    return values[0] + changes / LOOKBACK;
}

/* Scales one channel of a history into `values`. They are counted from a raw value near them, so
 * that a high level loses no detail. Returns that pivot. */
INLINE float scale_history(float *restrict values, const float *restrict raw, float inverse_std) {
    if (!SEASONAL) {
        for (int step = 0; step < LOOKBACK; step++)
            values[step] = (raw[step * CHANNELS] - raw[0]) * inverse_std;
        return raw[0];
    }
    /* This head reads small differences, which a spike as the pivot would round away. */
    for (int step = 0; step < LOOKBACK; step++)
        values[step] = raw[step * CHANNELS];
    const float pivot = mean_from_first(values);
    for (int step = 0; step < LOOKBACK; step++)
        values[step] = (values[step] - pivot) * inverse_std;
    return pivot;
}

/* Leaves one series of a window in `values`, scaled and centred, and records its moments. */
static void read_full_series(Scratch *restrict s, const float *restrict history, int series) {
    const int channel = series % CHANNELS;
    const double inverse_std = 1 / WEIGHTS.scaler_std[channel];
    float *values = s->values[series];

    const float pivot = scale_history(values, history + channel, (float)inverse_std);
    const float mean_from_pivot = centre(values, LOOKBACK);
    const double mean = (pivot - WEIGHTS.scaler_mean[channel]) * inverse_std + mean_from_pivot;
    s->mean[series] = (float)mean;
    s->variance[series] = dot(values, values, LOOKBACK) / LOOKBACK;

    /* A floor under the variance gives a flat series a unit too. */
#if WINDOW_UNITS
    const float zero = (float)(WEIGHTS.units_zero[channel] - mean);
    const float share_of_level = zero * WEIGHTS.units_share[channel];
    const float least = WEIGHTS.units_least[channel];
    const float floor = share_of_level * share_of_level + least * least;
    s->std[series] = sqrtf(s->variance[series] + floor);
    s->zero[series] = zero / s->std[series];
#else
    s->std[series] = sqrtf(s->variance[series] + VARIANCE_EPSILON);
#endif

    s->pivot[series] = pivot;
    s->offset[series] = mean_from_pivot * (float)WEIGHTS.scaler_std[channel];
    s->spread[series] = s->std[series] * (float)WEIGHTS.scaler_std[channel];
    s->band_unit[series] = s->spread[series];
}
