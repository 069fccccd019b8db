/* The channel mask: a learned distance between spectra, relative to the nearest channel's.
 *
 * It is computed in float32, and again in float64 for a window in which rounding could matter.
 * Wherever a function takes `first`, that is the number of a window's first series.
 */

/* This is the float32 error of a projected spectrum, as a share of its length. */
#define SPECTRUM_ROUNDING 3e-7

/* Folds a history for one of the Fourier products, which shortens that product.
 *
 * About the window's centre, cosines are even and sines are odd. So the two halves are added or
 * subtracted first. About the centre of each half, the parity of the frequency decides in the same
 * way, which halves the work again, as an FFT would.
 */
INLINE void fold(float *restrict folded, const float *restrict values, bool for_sines,
                 bool for_odd_bins) {
    const float outer_sign = for_sines ? -1 : 1;
    const float inner_sign = for_odd_bins ? -outer_sign : outer_sign;
    const int half = (LOOKBACK + 1) / 2;
    const int last = LOOKBACK - 1;
    for (int step = 0; step < half / PARITIES; step++) {
        const int mirror = half - 1 - step;
        const float here = values[step] + outer_sign * values[last - step];
        const float there = values[mirror] + outer_sign * values[last - mirror];
        folded[step] = PARITIES == 2 ? here + inner_sign * there : here;
    }
}

/* Leaves a series in `exact_values`, in the table's units. An absent cell is the table's mean. */
static void read_exactly(Scratch *s, const float *histories, int series) {
    const float *history = histories + series / CHANNELS * HISTORY_CELLS;
    const int channel = series % CHANNELS;
    const double inverse_std = 1 / WEIGHTS.scaler_std[channel];
    for (int step = 0; step < LOOKBACK; step++) {
        const double raw = history[step * CHANNELS + channel];
        s->exact_values[step] = (raw - WEIGHTS.scaler_mean[channel]) * inverse_std;
#if RAW
        if (!is_seen(s, history, series, step))
            s->exact_values[step] = 0;
#endif
    }
}

/* The mask reads series in the table's units, centred. A raw model has no other use for those. */
#if RAW
#define CENTRED table_values
#define MEAN table_mean

static void centre_in_table_units(Scratch *s, const float *histories, int series) {
    read_exactly(s, histories, series);
    double mean = 0;
    for (int step = 0; step < LOOKBACK; step++)
        mean += s->exact_values[step];
    mean /= LOOKBACK;
    for (int step = 0; step < LOOKBACK; step++)
        s->table_values[series][step] = (float)(s->exact_values[step] - mean);
    s->table_mean[series] = (float)mean;
}
#else
#define CENTRED values
#define MEAN mean
#endif

/* Leaves each series' amplitude spectrum, times the learned metric, in `projected`. */
static void project_spectra(Scratch *s, int count) {
    /* Part 2 * parity has the cosines of the bins of that parity, and the next part their sines. */
    for (int part = 0; part < 2 * PARITIES; part++) {
        for (int series = 0; series < count; series++)
            fold(s->folded[series], s->CENTRED[series], part % 2 == 1, part / 2 == 1);
        dense(s->waves[part], s->folded, &WEIGHTS.fourier[part], count);
    }
    for (int series = 0; series < count; series++) {
        for (int at = 0; at < PADDED(BINS) / PARITIES; at++) {
            for (int parity = 0; parity < PARITIES; parity++) {
                const float real = s->waves[2 * parity][series][at];
                const float imaginary = s->waves[2 * parity + 1][series][at];
                const int bin = PARITIES * at + parity;
                s->spectra[series][bin] = sqrtf(real * real + imaginary * imaginary);
            }
        }
        /* The series was centred, so its first bin comes from the mean that was taken out. */
        s->spectra[series][0] = fabsf(s->MEAN[series]) * LOOKBACK;
    }
    dense(s->projected, s->spectra, &WEIGHTS.mask_metric, count);
}

/* Fills `squared_lengths` and `squared_distances` for one window. */
static void measure(Scratch *s, int first) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        const float *spectrum = s->projected[first + channel];
        s->squared_lengths[channel] = dot(spectrum, spectrum, PADDED(BINS));
        for (int other = 0; other < channel; other++) {
            Vector squares = {0};
            for (int bin = 0; bin < PADDED(BINS); bin += LANES) {
                const Vector gap = load(spectrum + bin) - load(s->projected[first + other] + bin);
                squares += gap * gap;
            }
            s->squared_distances[channel][other] = total(squares);
            s->squared_distances[other][channel] = s->squared_distances[channel][other];
        }
    }
}

/* Projects the spectrum of `exact_values` into one channel's `exact_projected`, in float64. */
static void project_exactly(Scratch *s, int channel) {
    for (int bin = 0; bin < BINS; bin++) {
        double real = 0;
        double imaginary = 0;
        int angle = 0; /* This is step * bin, modulo LOOKBACK. */
        for (int step = 0; step < LOOKBACK; step++) {
            real += s->exact_values[step] * WEIGHTS.cosines[angle];
            imaginary += s->exact_values[step] * WEIGHTS.sines[angle];
            angle += bin;
            if (angle >= LOOKBACK)
                angle -= LOOKBACK;
        }
        s->exact_spectrum[bin] = sqrt(real * real + imaginary * imaginary);
    }
    for (int output = 0; output < BINS; output++) {
        const float *strip = WEIGHTS.mask_metric.weight + output / STRIP * BINS * STRIP;
        double projected = 0;
        for (int bin = 0; bin < BINS; bin++)
            projected += s->exact_spectrum[bin] * strip[bin * STRIP + output % STRIP];
        s->exact_projected[channel][output] = projected;
    }
}

/* Does what `measure` does, in float64 and from the caller's histories. */
NOINLINE void measure_exactly(Scratch *s, const float *histories, int first) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        read_exactly(s, histories, first + channel);
        project_exactly(s, channel);
        const double *spectrum = s->exact_projected[channel];
        s->squared_lengths[channel] = 0;
        for (int bin = 0; bin < BINS; bin++)
            s->squared_lengths[channel] += spectrum[bin] * spectrum[bin];
        for (int other = 0; other < channel; other++) {
            double squares = 0;
            for (int bin = 0; bin < BINS; bin++) {
                const double gap = spectrum[bin] - s->exact_projected[other][bin];
                squares += gap * gap;
            }
            s->squared_distances[channel][other] = squares;
            s->squared_distances[other][channel] = squares;
        }
    }
}

/* Fills one window's part of `attends`, and returns whether float32 was enough to be sure. */
static bool decide(Scratch *s, int first) {
    bool is_sure = true;
    for (int channel = 0; channel < CHANNELS; channel++) {
        const double *distances = s->squared_distances[channel];
        const double floor = DISTANCE_EPSILON + DISTANCE_FLOOR * s->squared_lengths[channel];
        double nearest = INFINITY;
        for (int other = 0; other < CHANNELS; other++)
            nearest = other != channel && distances[other] < nearest ? distances[other] : nearest;

        for (int other = 0; other < CHANNELS; other++) {
            if (other == channel) {
                s->attends[first + channel][other] = MAX_PROBABILITY > MASK_THRESHOLD;
                continue;
            }
            /* A pair is kept if MAX_PROBABILITY * nearest / distance is above the threshold. */
            const double distance = distances[other] + floor;
            const double margin = MAX_PROBABILITY * (nearest + floor) - MASK_THRESHOLD * distance;
            s->attends[first + channel][other] = margin > 0;

            /* An error e in a vector moves a squared distance d by up to 2 e sqrt(d). The margin
             * must be larger than that, and both sides are squared to spare the root. */
            const double lengths = s->squared_lengths[channel] + s->squared_lengths[other];
            const double squared_error = SPECTRUM_ROUNDING * SPECTRUM_ROUNDING * lengths;
            /* An overflow in float32 gives a NaN, which fails this comparison too. */
            if (!(margin * margin >= 4 * squared_error * distance))
                is_sure = false;
        }
    }
    return is_sure;
}

/* Fills `attends`, [series][channel]: the channels of its window that each series may read. */
static void mask_channels(Scratch *s, const float *histories, int count) {
#if RAW
    for (int series = 0; series < count; series++)
        centre_in_table_units(s, histories, series);
#endif
    project_spectra(s, count);
    for (int first = 0; first < count; first += CHANNELS) {
        measure(s, first);
        if (!decide(s, first)) {
            measure_exactly(s, histories, first);
            decide(s, first);
        }
    }
}
