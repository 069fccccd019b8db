/* The seasonal head's network, which mixes the experts that features.h computes.
 *
 * Its first half summarises each series, and runs on all of them at once. The summary steers its
 * second half, which runs on a block of steps at a time. The steps of a block lie along the
 * vectors, so nothing is ever summed across lanes.
 */

/* This is where each part lies in a series' `steering`. */
enum {
    GAIN_AT = 0,
    SHIFT_AT = STEP_WIDTH,
    LAYER_BIASES_AT = 2 * STEP_WIDTH, /* Each of the steps' layers has STEP_WIDTH of them. */
    GATES_AT = LAYER_BIASES_AT + STEP_LAYERS * STEP_WIDTH,
};

/* A block holds one number for each of BLOCK_STEPS steps. It has two vectors or three, whichever
 * covers the horizon with fewer to spare. One vector alone would load more than it computes. */
#define VECTORS_COVERED(vectors)                                                                   \
    ((HORIZON + (vectors) * LANES - 1) / ((vectors) * LANES) * (vectors))
enum {
    BLOCK_VECTORS = VECTORS_COVERED(3) <= VECTORS_COVERED(2) ? 3 : 2,
    BLOCK_STEPS = BLOCK_VECTORS * LANES,
};
_Static_assert(BLOCK_VECTORS <= MOST_BLOCK_VECTORS, "a block may not reach past `step_experts`");
typedef Vector Block[BLOCK_VECTORS];

/* A layer computes this many outputs together, whose sums then fill most of the registers. */
enum { OUTPUTS_TOGETHER = SUM_REGISTERS > 16 ? 8 : 4 };
_Static_assert(STRIP % OUTPUTS_TOGETHER == 0, "a group of outputs must lie within one strip");

/* Fills `steering` and `carried` from `window_features` and any tokens. */
static void summarise_windows(Scratch *s, int count) {
    const int width = PADDED(WINDOW_WIDTH);

    /* The first layer reads the features, and adds what was learned of the channel. */
    dense_in_any_precision(s, s->summary, s->window_features, &WEIGHTS.seasonal_read, count);
    for (int series = 0; series < count; series++)
        add(s->summary[series], WEIGHTS.of_channel + series % CHANNELS * width, width);
#if BODY
    dense_in_any_precision(s, s->summary_update, s->tokens, &WEIGHTS.of_token, count);
    add((float *)s->summary, (float *)s->summary_update, count * width);
#endif
    apply(relu, (float *)s->summary, count * width);

    /* One residual block refines it. */
    dense_in_any_precision(s, s->summary_hidden, s->summary, &WEIGHTS.seasonal_think, count);
    apply(relu, (float *)s->summary_hidden, count * width);
    dense_in_any_precision(s, s->summary_update, s->summary_hidden, &WEIGHTS.seasonal_settle,
                           count);
    add((float *)s->summary, (float *)s->summary_update, count * width);

    /* The summary steers the steps' network, and gates the window's experts on their way to it. */
    dense_in_any_precision(s, s->steering, s->summary, &WEIGHTS.seasonal_steer, count);
    for (int series = 0; series < count; series++) {
        for (int expert = 0; expert < WINDOW_EXPERTS; expert++)
            s->window_experts[series][expert] *= s->steering[series][GATES_AT + expert];
    }
    dense(s->carried, s->window_experts, &WEIGHTS.seasonal_carry, count);
}

/* A layer on a block may store its result, store the positive part, or add to what is there. */
enum Ending { STORE, STORE_RELU, ADD };

/* A dense layer on a block of steps. The last three arguments are constants wherever it is
 * inlined. It rounds the outputs up to a whole group, so `out` and `bias` need room for that. */
INLINE void dense_on_block(Block *restrict out, Block *restrict in, const Dense *layer,
                           const float *bias, int inputs, int outputs, enum Ending ending) {
#pragma GCC unroll 1
    for (int first = 0; first < outputs; first += OUTPUTS_TOGETHER) {
        const float *weight = layer->weight + first / STRIP * inputs * STRIP + first % STRIP;
        Block sums[OUTPUTS_TOGETHER];
#pragma GCC unroll 8
        for (int output = 0; output < OUTPUTS_TOGETHER; output++) {
#pragma GCC unroll 3
            for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
                sums[output][vector] = splat(bias[first + output]);
                if (ending == ADD)
                    sums[output][vector] += out[first + output][vector];
            }
        }
#pragma GCC unroll 2
        for (int input = 0; input < inputs; input++) {
#pragma GCC unroll 8
            for (int output = 0; output < OUTPUTS_TOGETHER; output++) {
#pragma GCC unroll 3
                for (int vector = 0; vector < BLOCK_VECTORS; vector++)
                    sums[output][vector] += weight[input * STRIP + output] * in[input][vector];
            }
        }
#pragma GCC unroll 8
        for (int output = 0; output < OUTPUTS_TOGETHER; output++) {
#pragma GCC unroll 3
            for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
                const Vector result = sums[output][vector];
                out[first + output][vector] = ending == STORE_RELU ? relu(result) : result;
            }
        }
    }
}

/* Leaves in `state` the steps' network's view of the block that begins at step `start`. */
INLINE void run_step_network(Scratch *restrict s, int series, int start, Block *restrict state) {
    const float *steering = s->steering[series];

    /* Read the steps' experts. */
    Block features[STEP_FEATURES];
    for (int expert = 0; expert < STEP_FEATURES; expert++) {
        for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
            const Vector value = load(s->step_experts[expert] + start + vector * LANES);
            features[expert][vector] = SQUASHED(value, magnitude(value));
        }
    }
    const Dense *first = &WEIGHTS.seasonal_step;
    dense_on_block(state, features, first, first->bias, STEP_FEATURES, STEP_WIDTH, STORE);

    /* Add how far ahead each step is, and apply the summary's gain and shift. */
    for (int unit = 0; unit < STEP_WIDTH; unit++) {
        const float *distances = WEIGHTS.seasonal_about_steps + unit * PADDED(HORIZON);
        for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
            /* A vector that lies wholly past the horizon may read any steps. */
            const int step = start + vector * LANES < HORIZON ? start + vector * LANES : 0;
            const Vector placed = state[unit][vector] + load(distances + step);
            state[unit][vector] = placed * steering[GAIN_AT + unit] + steering[SHIFT_AT + unit];
        }
    }

    /* Run the residual layers, whose first biases come from the summary. */
    for (int layer = 0; layer < STEP_LAYERS; layer++) {
        const Dense *up = &WEIGHTS.seasonal_up[layer];
        const Dense *down = &WEIGHTS.seasonal_down[layer];
        const float *bias = steering + LAYER_BIASES_AT + layer * STEP_WIDTH;
        Block hidden[PADDED(STEP_WIDTH)];
        dense_on_block(hidden, state, up, bias, STEP_WIDTH, STEP_WIDTH, STORE_RELU);
        dense_on_block(state, hidden, down, down->bias, STEP_WIDTH, STEP_WIDTH, ADD);
    }
}

/* Writes `forecast` and `increments` for the block that begins at step `start`. */
static void forecast_block(Scratch *restrict s, int series, int start) {
    const int steps = HORIZON - start < BLOCK_STEPS ? HORIZON - start : BLOCK_STEPS;
    Block state[PADDED(STEP_WIDTH)];
    run_step_network(s, series, start, state);

    /* The change from the level is a mix of the steps' experts and of the window's. */
    const Dense *weigh = &WEIGHTS.seasonal_weigh;
    Block weights[PADDED(STEP_FEATURES)];
    dense_on_block(weights, state, weigh, weigh->bias, STEP_WIDTH, STEP_FEATURES, STORE);
    Block of_steps = {0};
    Block of_window = {0};
    for (int expert = 0; expert < STEP_FEATURES; expert++) {
        for (int vector = 0; vector < BLOCK_VECTORS; vector++) {
            const Vector value = load(s->step_experts[expert] + start + vector * LANES);
            of_steps[vector] += weights[expert][vector] * value;
        }
    }
    for (int unit = 0; unit < STEP_WIDTH; unit++) {
        for (int vector = 0; vector < BLOCK_VECTORS; vector++)
            of_window[vector] += state[unit][vector] * s->carried[series][unit];
    }
    const float level = s->adjusted_mean[series] + s->level[series];
    float *forecast = s->forecast[series] + start;
    for (int step = 0; step < steps; step++) {
        const float change = ((float *)of_steps)[step] + ((float *)of_window)[step];
        /* DUET's body, if there is one, has left its linear forecast there. */
        forecast[step] = level + s->unit[series] * change + (BODY ? forecast[step] : 0);
    }

    /* The network gives the logarithms of the increments in the series' unit. */
    const Dense *spread = &WEIGHTS.seasonal_spread;
    Block log_increments[PADDED(INCREMENTS)];
    dense_on_block(log_increments, state, spread, spread->bias, STEP_WIDTH, INCREMENTS, STORE);
    const float log_unit = logarithm(splat(s->unit[series]))[0];
    for (int increment = 0; increment < INCREMENTS; increment++) {
        float *written = s->increments[series] + increment * HORIZON + start;
        for (int step = 0; step < steps; step++)
            written[step] = ((float *)log_increments[increment])[step] + log_unit;
    }
}

/* Fills each series' `forecast` and `increments` from its `values`, and from any token. */
static void seasonal_head(Scratch *s, int count) {
    /* Standardise each series, unless reading it or taking known effects out has done so. */
    for (int series = 0; !RAW && !KNOWN_NETWORK && series < count; series++) {
        const float inverse_std = 1 / s->std[series];
        for (int step = 0; step < LOOKBACK; step++)
            s->values[series][step] *= inverse_std;
    }

    /* Read each series as a whole, and summarise it. */
    for (int series = 0; series < count; series++)
        sum_runs(s->of_window_sums[series], s->values[series], OF_WINDOW_STARTS, OF_WINDOW_RUNS);
    dense(s->level_and_changes, s->of_window_sums, &WEIGHTS.of_window, count);
    for (int series = 0; series < count; series++)
        find_window_features(s, series, s->zero[series] - s->adjusted_mean[series]);
    summarise_windows(s, count);

    /* Forecast its steps. */
    dense(s->of_cycle_means, s->cycle_means, &WEIGHTS.reader_of_levels, count);
    for (int series = 0; series < count; series++) {
        find_step_experts(s, series);
        for (int start = 0; start < HORIZON; start += BLOCK_STEPS)
            forecast_block(s, series, start);
    }
}
