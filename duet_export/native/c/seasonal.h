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
INLINE Vector filtered(const float *rows, const int *lags, const float *weights, int output) {
    Vector result = {0};
#pragma GCC unroll 6
    for (int lag = 0; lag < LAGS; lag++)
        result += weights[lag * STRIP + output] * load(rows - lags[lag]);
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
        for (int kind = 0; kind < RESIDUAL_KINDS; kind++)
            store(s->residuals[kind] + at,
                  filtered(end - RESIDUALS + at, ACROSS_LAGS, WEIGHTS.reader_across_cycles, kind));
    }
    for (int kind = 0; kind < RESIDUAL_KINDS; kind++) {
        const float *scored = s->residuals[kind] + RESIDUALS - SCORED;
        Vector means[LAGS * MEMORIES] = {0};
        for (int at = 0; at < SCORED; at += LANES) {
#pragma GCC unroll 6
            for (int rule = 0; rule < LAGS; rule++) {
                Vector error =
                    filtered(scored + at, WITHIN_LAGS, WEIGHTS.reader_within_cycle, rule);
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

/* Leaves what the summary reads of a row in `thought`, and puts its experts in its own unit. */
static void read_window(Scratch *restrict s, int row, float zero) {
    float *read = s->thought[row], *experts = s->window_experts[row], shape[2 * MEMORIES];
    for (int at = 0; at < STRETCHED - LOOKBACK; at++)
        s->stretched[at] = s->series[row][STRETCH[at]];
    memcpy(s->stretched + STRETCHED - LOOKBACK, s->series[row], LOOKBACK * sizeof(float));
    memset(s->stretched + STRETCHED, 0, 2 * STRIP * sizeof(float));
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

/* So many outputs of a layer, from `first` on, for a block of steps. */
static __attribute__((noinline)) void on_block(Block *restrict out, Block *restrict in,
                                               const Dense *layer, const float *bias, int first,
                                               int count) {
    for (int output = first; output < first + count; output += TOGETHER) {
        const float *weight =
            layer->weight + output / STRIP * layer->inputs * STRIP + output % STRIP;
        Block sums[TOGETHER];
#pragma GCC unroll 8
        for (int at = 0; at < TOGETHER; at++)
            sums[at][0] = sums[at][1] = splat(bias[output + at]);
        for (int k = 0; k < layer->inputs; k++) {
#pragma GCC unroll 8
            for (int at = 0; at < TOGETHER; at++) {
                sums[at][0] += weight[k * STRIP + at] * in[k][0];
                sums[at][1] += weight[k * STRIP + at] * in[k][1];
            }
        }
#pragma GCC unroll 16
        for (int at = 0; at < 2 * TOGETHER; at++)
            out[output - first + at / 2][at % 2] = sums[at / 2][at % 2];
    }
}

/* Fills `step_experts`, cycle by cycle. A vector that reaches past its cycle is overwritten. */
static void find_step_experts(Scratch *s, int row) {
    enum { BLOCKS = (PHASES + 2 * LANES - 1) / (2 * LANES) };
    Block sources[BLOCKS][SOURCES], experts[STEP_WIDTH];
    const float inverse_unit = 1 / s->moments[row].unit;
    for (int source = 0; source < SOURCES; source++) {
        for (int phase = 0; phase < BLOCKS * 2 * LANES; phase++)
            ((float *)sources[phase / (2 * LANES)][source])[phase % (2 * LANES)] =
                phase < PHASES ? s->series[row][PHASE_ROWS[source * PHASES + phase]] : 0;
    }
    for (int start = 0; start < HORIZON; start += CYCLE) {
        for (int block = 0; block < BLOCKS && start + block * 2 * LANES < HORIZON; block++) {
            on_block(experts, sources[block], &WEIGHTS.reader_of_phases, s->of_levels[row],
                     start / CYCLE * STEP_WIDTH, STEP_WIDTH);
            for (int at = 0; at < 2 * STEP_WIDTH; at++) {
                Vector expert = experts[at / 2][at % 2] * inverse_unit;
                store(s->step_experts[at / 2] + start + (2 * block + at % 2) * LANES,
                      at / 2 < STEP_EXPERTS ? expert : size_of(expert));
            }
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
    Block state[STEP_WIDTH], hidden[STEP_WIDTH], update[STEP_WIDTH], change = {0};
    for (int at = 0; at < 2 * STEP_WIDTH; at++)
        hidden[at / 2][at % 2] = squashed(load(s->step_experts[at / 2] + start + at % 2 * LANES));
    on_block(state, hidden, &WEIGHTS.seasonal_step, WEIGHTS.seasonal_step.bias, 0, STEP_WIDTH);
    for (int at = 0; at < 2 * STEP_WIDTH; at++) {
        const int step = start + at % 2 * LANES < HORIZON ? start + at % 2 * LANES : 0;
        Vector about = load(WEIGHTS.seasonal_about_steps + at / 2 * PADDED(HORIZON) + step);
        state[at / 2][at % 2] = (state[at / 2][at % 2] + about) * gain[at / 2] + shift[at / 2];
    }
    for (int layer = 0; layer < 2; layer++) {
        on_block(hidden, state, up[layer], shift + (1 + layer) * STEP_WIDTH, 0, STEP_WIDTH);
        apply(relu, (float *)hidden, sizeof hidden / sizeof(float));
        on_block(update, hidden, down[layer], down[layer]->bias, 0, STEP_WIDTH);
        add_scaled((float *)state, (float *)update, 1, sizeof state / sizeof(float));
    }
    on_block(hidden, state, &WEIGHTS.seasonal_weigh, WEIGHTS.seasonal_weigh.bias, 0, STEP_WIDTH);
    for (int at = 0; at < STEP_WIDTH; at++) {
        for (int half = 0; half < 2; half++)
            change[half] += hidden[at][half] * load(s->step_experts[at] + start + half * LANES) +
                            state[at][half] * s->carried[row][at];
    }
    on_block(update, state, &WEIGHTS.seasonal_spread, WEIGHTS.seasonal_spread.bias, 0, INCREMENTS);
    const float log_unit = logarithm(splat(own->unit))[0];
    const int count = HORIZON - start < 2 * LANES ? HORIZON - start : 2 * LANES;
    for (int step = 0; step < count; step++) {
        float point = own->inner_mean + own->level + own->unit * ((float *)change)[step];
        s->steps[row][start + step] = point + (BODY ? s->steps[row][start + step] : 0);
    }
    for (int increment = 0; increment < INCREMENTS; increment++) {
        for (int step = 0; step < count; step++)
            s->increments[row][increment * HORIZON + start + step] =
                ((float *)update[increment])[step] + log_unit;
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
        read_window(s, row,
                    (WEIGHTS.units_zero[row % CHANNELS] - own->mean) / own->std - own->inner_mean);
    }
    summarise_windows(s, rows);
    dense(s->of_levels, s->levels, &WEIGHTS.reader_of_levels, rows);
    for (int row = 0; row < rows; row++) {
        find_step_experts(s, row);
        for (int start = 0; start < HORIZON; start += 2 * LANES)
            forecast_block(s, row, start);
    }
}
