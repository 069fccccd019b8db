/* The readings of a raw series: which steps hold one, and where most of them lie.
 *
 * Everything here compares readings or picks one, so it is exact in float32, at any scale. A series
 * has INPUT_STEPS steps, which are whole cycles. The first LEAD of them lie before the history.
 */

/* What the later steps need to know of a series' readings, beside `seen` and `kept`. */
typedef struct {
    int newest[LASTING_READINGS]; /* These are the steps of the newest few readings. */
    int newest_count;
    /* This counts the kept readings, in the cycles that are not all zero. The more there are, the
     * more of the highest peaks the bulk may leave out. */
    float voters;
} Readings;

/* The range that holds most of a series. Its ends are counted from `origin`, as the values are. */
typedef struct {
    float origin;
    float low;
    float high;
    float width; /* It is 0 only in a series of zeros. */
    float size;  /* This is the larger end's distance from a raw zero. */
} Bulk;

/* Returns whether one cell of a window's history counts as a reading. */
INLINE bool is_seen(const Scratch *s, const float *history, int series, int step) {
    const bool has_value = is_reading(history[step * CHANNELS + series % CHANNELS]);
#if KNOWN > 0
    return has_value & s->is_used_step[series / CHANNELS][step];
#else
    (void)s;
    return has_value;
#endif
}

/* Fills `seen`, and leaves the readings in `values`, with 0 for an absent one. */
static void gather_readings(Scratch *restrict s, const float *restrict history, int series) {
    float *values = s->values[series];
    for (int step = 0; step < LEAD; step++) {
        s->seen[step] = 0;
        values[step] = 0;
    }
    for (int step = 0; step < LOOKBACK; step++) {
        const float value = history[step * CHANNELS + series % CHANNELS];
        const bool counts = is_seen(s, history, series, step);
        s->seen[LEAD + step] = counts ? 1 : 0;
        values[LEAD + step] = counts ? value : 0;
    }
    /* A series with no reading is read as zeros, so that it stays finite and spoils no other. */
    s->is_dead[series] = sum(s->seen, INPUT_STEPS) == 0;
    if (s->is_dead[series]) {
        for (int step = 0; step < INPUT_STEPS; step++)
            s->seen[step] = 1;
    }
}

/* Returns the largest size that one phase has had in each of the last few seasons. */
INLINE float recurring_size(Scratch *restrict s, int series, int season) {
    const float *recent = s->values[series] + INPUT_STEPS - RECURRENCES * season;
    for (int phase = 0; phase < season; phase++) {
        float least = fabsf(recent[phase]);
        for (int repeat = 1; repeat < RECURRENCES; repeat++)
            least = smaller(least, fabsf(recent[repeat * season + phase]));
        s->spare[phase] = least;
    }
    return largest(s->spare, season);
}

/* Fills `kept`. It leaves out the bursts, which dwarf all that has lasted or recurred of late. */
static void set_bursts_aside(Scratch *restrict s, int series, const Readings *readings) {
    const float *values = s->values[series];
    float recurring = 0;
    for (int lag = 0; lag < RECURRING_LAG_COUNT; lag++)
        recurring = larger(recurring, recurring_size(s, series, RECURRING_LAGS[lag]));
    float lasting = INFINITY;
    for (int at = 0; at < readings->newest_count; at++)
        lasting = smaller(lasting, fabsf(values[readings->newest[at]]));

    /* Where nothing recurs, the series is sparse or short, and any size may be its own. */
    const float limit = recurring > 0 ? BURST_RATIO * larger(recurring, lasting) : INFINITY;
    for (int step = 0; step < INPUT_STEPS; step++) {
        const float seen = s->seen[step];
        s->kept[step] = fabsf(values[step]) > limit ? 0 : seen;
    }
}

/* Writes values times a sign, and LOWEST at each step that is not marked. */
INLINE void signed_where(float *restrict out, const float *values, float sign, const float *marks) {
    for (int step = 0; step < INPUT_STEPS; step++) {
        const float value = sign * values[step];
        out[step] = marks[step] > 0 ? value : LOWEST;
    }
}

/* A series' troughs are the peaks of its negative, so the same code finds both. */
enum { UPPER_SIDE, LOWER_SIDE, SIDES };

INLINE float sign_of_side(int side) {
    return side == UPPER_SIDE ? 1 : -1;
}

/* Fills `peaks`, [side][cycle], from the kept readings. */
static void find_peaks(Scratch *restrict s, int series) {
    for (int side = 0; side < SIDES; side++) {
        signed_where(s->spare, s->values[series], sign_of_side(side), s->kept);
        for (int cycle = 0; cycle < CYCLES; cycle++)
            s->peaks[side][cycle] = largest(s->spare + cycle * CYCLE, CYCLE);
        for (int cycle = CYCLES; cycle < PADDED(CYCLES); cycle++)
            s->peaks[side][cycle] = LOWEST;
    }
}

/* Reads one series of a window into `values`, `seen`, `kept`, `peaks` and the series' flags. */
static Readings find_readings(Scratch *restrict s, const float *restrict history, int series) {
    gather_readings(s, history, series);
    Readings readings = {0};
    for (int step = INPUT_STEPS - 1; step >= 0 && readings.newest_count < LASTING_READINGS;
         step--) {
        if (s->seen[step] > 0)
            readings.newest[readings.newest_count++] = step;
    }
    set_bursts_aside(s, series, &readings);
    find_peaks(s, series);

    /* A cycle of zeros says nothing of a sale's size, so a sparse series keeps its sales. */
    float largest_size = 0;
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        const float size = larger(s->peaks[UPPER_SIDE][cycle], s->peaks[LOWER_SIDE][cycle]);
        if (size > 0)
            readings.voters += sum(s->kept + cycle * CYCLE, CYCLE);
        largest_size = larger(largest_size, size);
    }

    signed_where(s->spare, s->values[series], -1, s->seen);
    const float lowest = -largest(s->spare, INPUT_STEPS);
    s->rests_on_zero[series] = lowest >= 0 && lowest * RESTING_RATIO <= largest_size;
    return readings;
}

/* Returns the peak of a rank, where 0 is the highest. Counting needs no branch, as sorting does. */
static float peak_of_rank(const float *peaks, int rank) {
    Vector best = splat(LOWEST);
    for (int first = 0; first < CYCLES; first += LANES) {
        const Vector candidates = load(peaks + first);
        Vector as_high = {0};
        for (int cycle = 0; cycle < CYCLES; cycle++)
            as_high += choose(peaks[cycle] >= candidates, splat(1), splat(0));
        best = maximum(best, choose(as_high > (float)rank, candidates, best));
    }
    return largest_lane(best);
}

/* Finds the range that three quarters of a series' cycles stay within, from `peaks`. It ranks the
 * cycles' peaks and not the steps, so a peak that most cycles have lies inside it, however short.
 */
static Bulk find_bulk(const Scratch *s, int series, const Readings *readings, float origin) {
    /* The more readings there are, the more peaks they can outvote. */
    int rank = 0;
    while (rank + 1 < RANKS && readings->voters >= READINGS_FOR_RANK[rank + 1])
        rank++;

    float ends[SIDES];
    for (int side = 0; side < SIDES; side++) {
        /* The range also reaches as far as all of the newest readings do. */
        float lasting = INFINITY;
        for (int at = 0; at < readings->newest_count; at++)
            lasting =
                smaller(lasting, sign_of_side(side) * s->values[series][readings->newest[at]]);
        ends[side] = sign_of_side(side) * larger(peak_of_rank(s->peaks[side], rank), lasting);
    }

    Bulk bulk = {.origin = origin, .low = ends[LOWER_SIDE], .high = ends[UPPER_SIDE]};
    bulk.size = larger(fabsf(origin + bulk.high), fabsf(origin + bulk.low));
    /* Under a steep trend the two ends can cross. */
    bulk.width = fabsf(bulk.high - bulk.low) + LEAST_WIDTH * bulk.size;
    return bulk;
}

/* Returns how far a value lies outside the bulk. */
INLINE float beyond(float value, Bulk bulk) {
    return larger(larger(value - bulk.high, bulk.low - value), 0);
}
