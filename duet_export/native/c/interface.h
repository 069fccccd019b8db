/* The forecasting call and the self-test. */

static Scratch *aligned(void *scratch) {
    return (Scratch *)((char *)scratch + (-(uintptr_t)scratch & (_Alignof(Scratch) - 1)));
}

int duet_forecast(size_t batch, const float *history, const float *known, float *outputs,
                  void *scratch) {
    if (batch > 0 && (!history || !outputs || !scratch || (KNOWN > 0 && !known)))
        return DUET_BAD_ARGUMENT;
    bool all_good = true;
    for (size_t first = 0; first < batch; first += WINDOWS) {
        int windows = batch - first < WINDOWS ? (int)(batch - first) : WINDOWS;
        all_good &= KERNEL(windows, history + first * LOOKBACK * CHANNELS,
                           KNOWN > 0 ? known + first * STEPS * KNOWN : NULL,
                           outputs + first * DUET_ARRAYS * CELLS, aligned(scratch));
    }
    return all_good ? DUET_OK : DUET_BAD_WINDOW;
}

/* Whether the helpers turn the worked case's times and texts into its rows of `known`. */
static bool encodes_worked_case(void) {
    for (int index = 0; index < CASE_ROWS; index++) {
        const int *time = CASE_TIMES + 5 * index;
        float row[SOME(KNOWN)] = {0};
        if (duet_calendar(time[0], time[1], time[2], time[3], time[4], row) != DUET_OK)
            return false;
        for (int column = 0; column < KNOWN; column++) {
            const char *text = CASE_TEXTS[index * KNOWN + column];
            if (text)
                row[column] = (float)duet_category(column, text);
            if (CATEGORIES[column] > 0 && row[column] != CASE_ENCODED[index * KNOWN + column])
                return false;
        }
    }
    return true;
}

int duet_self_test(void *scratch) {
    if (!scratch)
        return DUET_BAD_ARGUMENT;
    float *outputs = aligned(scratch)->test_outputs;
    bool passed = encodes_worked_case();
    for (int window = 0; window < TEST_WINDOWS; window++) {
        passed &=
            duet_forecast(1, TEST_HISTORY + window * LOOKBACK * CHANNELS,
                          TEST_FEATURES + window * STEPS * KNOWN, outputs, scratch) == DUET_OK;
        float squares = 0;
        for (int at = 0; at < TEST_CELLS; at++) {
            int stored = window * TEST_CELLS + at;
            float actual = outputs[TEST_STEPS[at / CHANNELS] * CHANNELS + at % CHANNELS];
            float used = (actual - TEST_EXPECTED[stored]) / TEST_ALLOWED[stored];
            passed &= PACKED > 1 || fabsf(used) <= 1; /* narrow weights answer to the RMS alone */
            squares += used * used;
        }
        passed &= squares <= TEST_CELLS;
    }
    return passed ? DUET_OK : DUET_FAILED_TEST;
}

const char *duet_metadata(void) {
    return METADATA;
}

size_t duet_scratch_bytes(void) {
    return DUET_SCRATCH_BYTES;
}
