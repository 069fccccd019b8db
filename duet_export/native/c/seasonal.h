/* The seasonal head. A window's summary runs on all rows at once. The steps' network runs on a
 * block of steps at a time, which lie along the vectors, so that nothing is summed across lanes. */

enum {
    STRETCHED = CYCLES * CYCLE,
    PHASES = CYCLE < HORIZON ? CYCLE : HORIZON,
    LAGS = 6,           /* of a filter, which is also how many outputs the second one has */
    RESIDUAL_KINDS = 4, /* the outputs of the first */
    MEMORIES = 3,
    ERRORS = RESIDUAL_KINDS * LAGS * MEMORIES,
    STATISTICS = WINDOW_WIDTH - WINDOW_EXPERTS - 1,
    TOGETHER = ACCUMULATORS > 16 ? 8 : 4, /* outputs of a block's layer */
};
typedef Vector Block[2];

INLINE Vector squashed(Vector x) {
    return x / (size_of(x) * (1 / REACH) + 1);
}

/* One output of a filter, for a vector of rows. */
INLINE Vector filtered(const float *rows, const int *lags, const float *weights) {
    Vector result = weights[0] * load(rows - lags[0]);
#pragma GCC unroll 6
    for (int lag = 1; lag < LAGS; lag++)
        result = weights[lag] != 0 ? result + weights[lag] * load(rows - lags[lag]) : result;
    return result;
}

INLINE void add_fading(Vector *means, Vector values, int at) {
    for (int memory = 0; memory < MEMORIES; memory++)
        means[memory] += values * load(WEIGHTS.reader_fading + memory * PADDED(SCORED) + at);
}

/* Writes the naive rules' recent errors in `stretched`, and how skewed and seldom zero it is. */
static void score_rules(Scratch *restrict s, float *restrict statistics, float zero) {
    const float *end = s->stretched + STRETCHED;
    for (int at = 0; at < RESIDUALS + STRIP; at += LANES) {
#pragma GCC unroll 4
        for (int kind = 0; kind < RESIDUAL_KINDS; kind++)
            store(s->residuals[kind] + at,
                  filtered(end - RESIDUALS + at, ACROSS_LAGS, ACROSS_CYCLES + kind * LAGS));
    }
    for (int kind = 0; kind < RESIDUAL_KINDS; kind++) {
        const float *scored = s->residuals[kind] + RESIDUALS - SCORED;
        Vector means[LAGS * MEMORIES] = {0};
        for (int at = 0; at < SCORED; at += LANES) {
#pragma GCC unroll 6
            for (int rule = 0; rule < LAGS; rule++) {
                Vector error = filtered(scored + at, WITHIN_LAGS, WITHIN_CYCLE + rule * LAGS);
                add_fading(means + rule * MEMORIES, size_of(error), at);
            }
        }
        for (int at = 0; at < LAGS * MEMORIES; at++)
            statistics[kind * LAGS * MEMORIES + at] = total(means[at]) + ERROR_FLOOR;
    }
    Vector skew[MEMORIES] = {0}, off_zero[MEMORIES] = {0};
    for (int at = 0; at < SCORED; at += LANES) {
        Vector recent = load(end - SCORED + at);
        add_fading(skew, recent * size_of(recent), at);
        add_fading(off_zero, at_most(size_of(recent - zero) * (1 / NEAR_ZERO), 1), at);
    }
    for (int memory = 0; memory < MEMORIES; memory++) {
        statistics[ERRORS + 2 + memory] = total(skew[memory]) / (1 + fabsf(total(skew[memory])));
        statistics[ERRORS + 2 + MEMORIES + memory] = total(off_zero[memory]);
    }
}

/* Leaves a row in `stretched` as whole cycles, of which the first repeats. */
static void stretch(Scratch *restrict s, int row) {
    for (int at = 0; at < STRETCHED - LOOKBACK; at++)
        s->stretched[at] = s->series[row][STRETCH[at]];
    memcpy(s->stretched + STRETCHED - LOOKBACK, s->series[row], LOOKBACK * sizeof(float));
    memset(s->stretched + STRETCHED, 0, 2 * STRIP * sizeof(float));
}

/* Leaves what the summary reads of a row in `thought`, and puts its experts in its own unit. */
static void read_window(Scratch *restrict s, int row, float zero) {
    float *read = s->thought[row], *experts = s->window_experts[row], shape[2 * MEMORIES];
    stretch(s, row);
    for (int cycle = 0; cycle < CYCLES; cycle++)
        s->levels[row][cycle] = sum(s->stretched + cycle * CYCLE, CYCLE) / CYCLE;
    score_rules(s, read, zero);

    const float unit = s->moments[row].unit = sum(read, ERRORS) / ERRORS;
    const float level = s->moments[row].level = experts[0], to_zero = (zero - level) / unit;
    for (int at = 0; at < WINDOW_EXPERTS - 1; at++)
        experts[at] = experts[at + 1] / unit;
    experts[WINDOW_EXPERTS - 1] = -level / unit;
    experts[WINDOW_EXPERTS] = squashed(splat(to_zero))[0];
    for (int at = 0; at < ERRORS; at++)
        read[at] /= unit;
    read[ERRORS] = unit;
    read[ERRORS + 1] = 1 + at_most(splat(fabsf(to_zero)), 1e3f)[0];
    memcpy(shape, read + ERRORS + 2, sizeof shape);
    apply(logarithm, read, STATISTICS);
    memcpy(read + ERRORS + 2, shape, sizeof shape);
    for (int at = 0; at <= WINDOW_EXPERTS; at += LANES)
        store(read + STATISTICS + at, squashed(load(experts + at)));
}

/* Leaves each row's gain, shift and two biases in `steering`, and its experts' mix in `carried`. */
static void summarise_windows(Scratch *s, int rows) {
    narrow_dense(s, s->summary, s->thought, &WEIGHTS.seasonal_read, rows);
    if (BODY)
        narrow_dense(s, s->thought, s->tokens, &WEIGHTS.of_token, rows);
    for (int row = 0; row < rows; row++) {
        add_scaled(s->summary[row], WEIGHTS.of_channel + row % CHANNELS * WINDOW_WIDTH, 1,
                   WINDOW_WIDTH);
        if (BODY)
            add_scaled(s->summary[row], s->thought[row], 1, WINDOW_WIDTH);
    }
    apply(relu, (float *)s->summary, rows * WINDOW_WIDTH);
    narrow_dense(s, s->thought, s->summary, &WEIGHTS.seasonal_think, rows);
    apply(relu, (float *)s->thought, rows * WINDOW_WIDTH);
    narrow_dense(s, s->settled, s->thought, &WEIGHTS.seasonal_settle, rows);
    add_scaled((float *)s->summary, (float *)s->settled, 1, rows * WINDOW_WIDTH);
    narrow_dense(s, s->steering, s->summary, &WEIGHTS.seasonal_steer, rows);
    for (int row = 0; row < rows; row++) {
        for (int at = 0; at <= WINDOW_EXPERTS; at++)
            s->window_experts[row][at] *= s->steering[row][4 * STEP_WIDTH + at];
    }
    dense(s->carried, s->window_experts, &WEIGHTS.seasonal_carry, rows);
}

/* A layer on a block of steps. It adds to `out`, or stores its result or the positive part. */
enum Ending { STORE, RELU, ADD };
INLINE void on_block(Block *restrict out, Block *restrict in, const Dense *layer, const float *bias,
                     int outputs, enum Ending ending) {
#pragma GCC unroll 1
    for (int first = 0; first < outputs; first += TOGETHER) {
        const float *weight = layer->weight + first / STRIP * STEP_WIDTH * STRIP + first % STRIP;
        Vector sums[2 * TOGETHER];
#pragma GCC unroll 16
        for (int at = 0; at < 2 * TOGETHER; at++)
            sums[at] = ending == ADD ? out[first + at / 2][at % 2] + bias[first + at / 2]
                                     : splat(bias[first + at / 2]);
#pragma GCC unroll 2
        for (int k = 0; k < STEP_WIDTH; k++) {
#pragma GCC unroll 16
            for (int at = 0; at < 2 * TOGETHER; at++)
                sums[at] += weight[k * STRIP + at / 2] * in[k][at % 2];
        }
#pragma GCC unroll 16
        for (int at = 0; at < 2 * TOGETHER; at++)
            out[first + at / 2][at % 2] = ending == RELU ? relu(sums[at]) : sums[at];
    }
}

/* Fills `step_experts`, cycle by cycle. A vector that reaches past its cycle is overwritten. */
static void find_step_experts(Scratch *restrict s, int row) {
    enum { VECTORS = PHASES > LANES ? 2 : 1 };
    const float inverse_unit = 1 / s->moments[row].unit;
    stretch(s, row);
    for (int copy = 0; copy < 2 * CYCLES; copy++) /* so that a cycle can be read from any phase */
        memcpy(s->twice + copy * CYCLE, s->stretched + copy / 2 * CYCLE, CYCLE * sizeof(float));
    for (int column = 0; column < (HORIZON + CYCLE - 1) / CYCLE * STEP_WIDTH; column++) {
        const int start = column / STEP_WIDTH * CYCLE, expert = column % STEP_WIDTH;
        for (int phase = 0; phase < PHASES && start + phase < HORIZON; phase += VECTORS * LANES) {
            Block sums = {splat(s->of_levels[row][column]), splat(s->of_levels[row][column])};
            for (int term = WEIGHTS.term_starts[column]; term < WEIGHTS.term_starts[column + 1];
                 term++) {
                const float *source = s->twice + WEIGHTS.term_places[term] + phase;
                for (int at = 0; at < VECTORS; at++)
                    sums[at] += WEIGHTS.reader_of_phases[term] * load(source + at * LANES);
            }
            for (int at = 0; at < VECTORS; at++)
                store(s->step_experts[expert] + start + phase + at * LANES,
                      (expert < STEP_EXPERTS ? sums[at] : size_of(sums[at])) * inverse_unit);
        }
    }
    for (int expert = 0; expert < STEP_WIDTH; expert++)
        memset(s->step_experts[expert] + HORIZON, 0, sizeof(Block));
}

/* Runs the steps' network on the block that begins at step `start`. */
static void forecast_block(Scratch *restrict s, int row, int start) {
    const Moments *own = &s->moments[row];
    const float *gain = s->steering[row], *shift = gain + STEP_WIDTH;
    const Dense *up[] = {&WEIGHTS.seasonal_up_0, &WEIGHTS.seasonal_up_1};
    const Dense *down[] = {&WEIGHTS.seasonal_down_0, &WEIGHTS.seasonal_down_1};
    Block state[STEP_WIDTH], hidden[STEP_WIDTH], change = {0};
    for (int at = 0; at < 2 * STEP_WIDTH; at++)
        hidden[at / 2][at % 2] = squashed(load(s->step_experts[at / 2] + start + at % 2 * LANES));
    on_block(state, hidden, &WEIGHTS.seasonal_step, WEIGHTS.seasonal_step.bias, STEP_WIDTH, STORE);
    for (int at = 0; at < 2 * STEP_WIDTH; at++) {
        const int step = start + at % 2 * LANES < HORIZON ? start + at % 2 * LANES : 0;
        Vector about = load(WEIGHTS.seasonal_about_steps + at / 2 * PADDED(HORIZON) + step);
        state[at / 2][at % 2] = (state[at / 2][at % 2] + about) * gain[at / 2] + shift[at / 2];
    }
    for (int layer = 0; layer < 2; layer++) {
        on_block(hidden, state, up[layer], shift + (1 + layer) * STEP_WIDTH, STEP_WIDTH, RELU);
        on_block(state, hidden, down[layer], down[layer]->bias, STEP_WIDTH, ADD);
    }
    on_block(hidden, state, &WEIGHTS.seasonal_weigh, WEIGHTS.seasonal_weigh.bias, STEP_WIDTH,
             STORE);
    for (int at = 0; at < STEP_WIDTH; at++) {
        for (int half = 0; half < 2; half++)
            change[half] += hidden[at][half] * load(s->step_experts[at] + start + half * LANES) +
                            state[at][half] * s->carried[row][at];
    }
    on_block(hidden, state, &WEIGHTS.seasonal_spread, WEIGHTS.seasonal_spread.bias, INCREMENTS,
             STORE);
    const float log_unit = logarithm(splat(own->unit))[0];
    const int count = HORIZON - start < 2 * LANES ? HORIZON - start : 2 * LANES;
    for (int step = 0; step < count; step++) {
        float point = own->inner_mean + own->level + own->unit * ((float *)change)[step];
        s->steps[row][start + step] = point + (BODY ? s->steps[row][start + step] : 0);
    }
    for (int increment = 0; increment < INCREMENTS; increment++) {
        for (int step = 0; step < count; step++)
            s->increments[row][increment * HORIZON + start + step] =
                ((float *)hidden[increment])[step] + log_unit;
    }
}

static void seasonal_head(Scratch *s, int rows) {
    for (int row = 0; KNOWN == 0 && row < rows; row++) { /* known values leave it in these units */
        const float inverse_std = 1 / s->moments[row].std;
        for (int step = 0; step < LOOKBACK; step++)
            s->series[row][step] *= inverse_std;
    }
    dense(s->window_experts, s->series, &WEIGHTS.reader_of_window, rows);
    for (int row = 0; row < rows; row++) {
        const Moments *own = &s->moments[row];
        read_window(s, row, own->zero / own->std - own->inner_mean);
    }
    summarise_windows(s, rows);
    dense(s->of_levels, s->levels, &WEIGHTS.reader_of_levels, rows);
    for (int row = 0; row < rows; row++) {
        find_step_experts(s, row);
        for (int start = 0; start < HORIZON; start += 2 * LANES)
            forecast_block(s, row, start);
    }
}
