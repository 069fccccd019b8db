/* RevIN: the learned gain and shift of each channel, before DUET's body and after its head. */

/* Leaves each series in `normalised`, with a spread of 1 and then the gain and the shift. */
static void normalise(Scratch *s, int count) {
    for (int series = 0; series < count; series++) {
        const int channel = series % CHANNELS;
        /* Reading a raw window, or taking known effects out, has divided by the spread already. */
        const float std = RAW || KNOWN_NETWORK ? s->adjusted_std[series] : s->std[series];
        const float slope = WEIGHTS.revin_gain[channel] / std;
        const float shift = WEIGHTS.revin_shift[channel];
        for (int step = 0; step < LOOKBACK; step++)
            s->normalised[series][step] = s->values[series][LEAD + step] * slope + shift;
    }
}

#if !SEASONAL
/* Undoes `normalise` on the linear head's forecast, which leaves it in units of `spread`. */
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
