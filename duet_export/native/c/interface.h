/* The forecasting call and the self-test. */

/* Returns the first address within the caller's memory that suits a Scratch. */
static Scratch *aligned(void *memory) {
    const uintptr_t to_next_boundary = -(uintptr_t)memory & (_Alignof(Scratch) - 1);
    return (Scratch *)((char *)memory + to_next_boundary);
}

int duet_forecast(size_t batch, const float *history, const float *known, float *outputs,
                  void *scratch) {
    if (batch == 0)
        return DUET_OK;
    if (!history || !outputs || !scratch || (KNOWN > 0 && !known))
        return DUET_BAD_ARGUMENT;
    int status = DUET_OK;
    for (size_t first = 0; first < batch; first += MOST_WINDOWS) {
        const int windows = batch - first < MOST_WINDOWS ? (int)(batch - first) : MOST_WINDOWS;
        const float *histories = history + first * HISTORY_CELLS;
        const float *known_values = KNOWN > 0 ? known + first * STEPS * KNOWN : NULL;
        float *results = outputs + first * DUET_ARRAYS * CELLS;
        const int outcome = KERNEL(windows, histories, known_values, results, aligned(scratch));
        status = worse_status(status, outcome);
    }
    return status;
}

/* Returns whether the helpers turn the worked case's times and texts into its known values. */
static bool encodes_worked_case(void) {
#if WORKED_STEPS > 0
    for (int step = 0; step < WORKED_STEPS; step++) {
        const int *time = WORKED_TIMES[step];
        float encoded[KNOWN] = {0};
        if (duet_calendar(time[0], time[1], time[2], time[3], time[4], encoded) != DUET_OK)
            return false;
        for (int column = 0; column < KNOWN; column++) {
            const char *text = WORKED_TEXTS[step][column];
            if (text)
                encoded[column] = (float)duet_category(column, text);
            /* A number needs no helper, so only categories are compared. */
            if (CATEGORIES[column] > 0 && encoded[column] != WORKED_ANSWERS[step][column])
                return false;
        }
    }
#endif
    return true;
}

/* Returns whether one of the stored windows gets its stored forecast. */
static bool forecasts_stored_window(int window, void *scratch) {
    const float *history = STORED_HISTORY + window * HISTORY_CELLS;
    const float *known = STORED_FEATURES + window * STEPS * KNOWN;
    float *outputs = aligned(scratch)->self_test_outputs;
    if (duet_forecast(1, history, known, outputs, scratch) == DUET_BAD_WINDOW)
        return false;

    /* In float32 every value must be within its tolerance. In low precision only their RMS must. */
    const int cells = CHECKED_STEPS * CHANNELS;
    float squares = 0;
    for (int cell = 0; cell < cells; cell++) {
        const int stored = window * cells + cell;
        const float actual = outputs[CHECKED_STEP[cell / CHANNELS] * CHANNELS + cell % CHANNELS];
        /* A channel with no reading must be NaN. */
        if (isnan(STORED_FORECAST[stored]) && isnan(actual))
            continue;
        const float tolerances = (actual - STORED_FORECAST[stored]) / STORED_TOLERANCE[stored];
        if (WEIGHTS_PER_WORD == FP32 && fabsf(tolerances) > 1)
            return false;
        squares += tolerances * tolerances;
    }
    /* A NaN fails this comparison too. */
    return squares <= (float)cells;
}

int duet_self_test(void *scratch) {
    if (!scratch)
        return DUET_BAD_ARGUMENT;
    for (int window = 0; window < STORED_WINDOWS; window++) {
        if (!forecasts_stored_window(window, scratch))
            return DUET_FAILED_TEST;
    }
    return encodes_worked_case() ? DUET_OK : DUET_FAILED_TEST;
}

const char *duet_metadata(void) {
    return METADATA;
}

size_t duet_scratch_bytes(void) {
    return DUET_SCRATCH_BYTES;
}
