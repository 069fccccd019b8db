/* The channel mask: a learned distance between spectra, relative to the nearest channel's.
 *
 * It is computed in float32, and again in float64 for a window in which rounding could matter.
 */

#define ROUNDING 3e-7 /* the float32 error of a projected spectrum, as a share of its length */

/* Leaves each row's amplitude spectrum, times the metric, in `projected`. */
static void project(Scratch *s, int rows) {
    /* Cosines are even about the window's centre and sines are odd, which halves the work. About
     * the centre of each half, a bin's parity decides, which halves it again as an FFT would. */
    for (int part = 0; part < 2 * PARITIES; part++) { /* cosines and sines, of even and odd bins */
        const float outer = part % 2 ? -1 : 1, inner = part / 2 ? -outer : outer;
        for (int row = 0; row < rows; row++) {
            const float *own = s->series[row], *end = own + LOOKBACK - 1;
            for (int step = 0, other = HALF - 1; step < HALF / PARITIES; step++, other--) {
                float mirrored = PARITIES > 1 ? own[other] + outer * end[-other] : 0;
                s->folded[row][step] = own[step] + outer * end[-step] + inner * mirrored;
            }
        }
        dense(s->waves[part], s->folded, &WEIGHTS.fourier[part], rows);
    }
    for (int row = 0; row < rows; row++) {
        for (int at = 0; at < PADDED(BINS) / PARITIES; at++) {
            for (int odd = 0; odd < PARITIES; odd++) {
                float real = s->waves[2 * odd][row][at], imaginary = s->waves[2 * odd + 1][row][at];
                s->spectra[row][PARITIES * at + odd] = sqrtf(real * real + imaginary * imaginary);
            }
        }
        s->spectra[row][0] = fabsf(s->moments[row].mean) * LOOKBACK;
    }
    dense(s->projected, s->spectra, &WEIGHTS.mask_metric, rows);
}

/* Fills `distances` and `lengths`, both squared, for the window that starts at this row. */
static void measure(Scratch *s, int first) {
    for (int i = 0; i < CHANNELS; i++) {
        const float *own = s->projected[first + i];
        s->lengths[i] = dot(own, own, PADDED(BINS));
        for (int j = 0; j < i; j++) {
            Vector squares = {0};
            for (int bin = 0; bin < PADDED(BINS); bin += LANES) {
                Vector gap = load(own + bin) - load(s->projected[first + j] + bin);
                squares += gap * gap;
            }
            s->distances[i][j] = s->distances[j][i] = total(squares);
        }
    }
}

/* The same projection for one channel of a raw history, in float64. */
static void project_exactly(Scratch *s, const float *history, int channel) {
    for (int step = 0; step < LOOKBACK; step++) {
        double raw = history[step * CHANNELS + channel];
        s->exact_series[step] = (raw - WEIGHTS.mean[channel]) / WEIGHTS.std[channel];
    }
    for (int bin = 0; bin < BINS; bin++) {
        double real = 0, imaginary = 0; /* `circle` has the cosine and the sine of each step */
        for (int step = 0, angle = 0; step < LOOKBACK; step++) {
            real += s->exact_series[step] * WEIGHTS.circle[2 * angle];
            imaginary += s->exact_series[step] * WEIGHTS.circle[2 * angle + 1];
            angle += angle + bin < LOOKBACK ? bin : bin - LOOKBACK;
        }
        s->exact_spectrum[bin] = sqrt(real * real + imaginary * imaginary);
    }
    for (int out = 0; out < BINS; out++) {
        const float *column = WEIGHTS.mask_metric.weight + out / STRIP * BINS * STRIP + out % STRIP;
        double projected = 0;
        for (int bin = 0; bin < BINS; bin++)
            projected += s->exact_spectrum[bin] * column[bin * STRIP];
        s->exact_projected[channel][out] = projected;
    }
}

static __attribute__((noinline)) void measure_exactly(Scratch *s, const float *history) {
    for (int i = 0; i < CHANNELS; i++) {
        const double *own = s->exact_projected[i];
        project_exactly(s, history, i);
        s->lengths[i] = 0;
        for (int bin = 0; bin < BINS; bin++)
            s->lengths[i] += own[bin] * own[bin];
        for (int j = 0; j < i; j++) {
            double squares = 0;
            for (int bin = 0; bin < BINS; bin++) {
                double gap = own[bin] - s->exact_projected[j][bin];
                squares += gap * gap;
            }
            s->distances[i][j] = s->distances[j][i] = squares;
        }
    }
}

/* Fills `attends` from the distances, and returns whether float32 was enough to be sure. */
static bool decide(Scratch *s, int first) {
    bool sure = true;
    for (int i = 0; i < CHANNELS; i++) {
        double floor = DISTANCE_EPSILON + DISTANCE_FLOOR * s->lengths[i], nearest = INFINITY;
        for (int j = 0; j < CHANNELS; j++)
            nearest = j != i && s->distances[i][j] < nearest ? s->distances[i][j] : nearest;
        for (int j = 0; j < CHANNELS; j++) {
            if (j == i) {
                s->attends[first + i][j] = MAX_PROBABILITY > THRESHOLD;
                continue;
            }
            double distance = s->distances[i][j] + floor;
            double margin = MAX_PROBABILITY * (nearest + floor) - THRESHOLD * distance;
            s->attends[first + i][j] = margin > 0;
            /* An error e in a vector moves a squared distance d by up to 2 e sqrt(d). */
            double squared_error = ROUNDING * ROUNDING * (s->lengths[i] + s->lengths[j]);
            sure &= !(margin * margin < 4 * squared_error * distance);
        }
    }
    return sure;
}

static void mask_channels(Scratch *s, const float *history, int rows) {
    project(s, rows);
    for (int first = 0; first < rows; first += CHANNELS) {
        measure(s, first);
        if (!decide(s, first)) {
            measure_exactly(s, history + first * LOOKBACK);
            decide(s, first);
        }
    }
}
