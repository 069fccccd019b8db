/* The masked transformer, which mixes the tokens of each window's channels. */

/* A LayerNorm of every token. Its gain and shift may be null. */
INLINE void layer_norm(Scratch *s, const float *gain, const float *shift, int rows) {
    float scales[ROWS];
    for (int row = 0; row < rows; row++) {
        float mean = sum(s->tokens[row], WIDTH) / WIDTH;
        for (int at = 0; at < WIDTH; at += LANES)
            store(s->tokens[row] + at, load(s->tokens[row] + at) - mean);
    }
    for (int row = 0; row < rows; row++)
        scales[row] = 1 / sqrtf(dot(s->tokens[row], s->tokens[row], WIDTH) / WIDTH + NORM_EPSILON);
    for (int row = 0; row < rows; row++) {
        for (int at = 0; at < WIDTH; at += LANES) {
            Vector unit = load(s->tokens[row] + at) * scales[row];
            store(s->tokens[row] + at, gain ? unit * load(gain + at) + load(shift + at) : unit);
        }
    }
}

static void add_and_norm(Scratch *s, const float *gain, const float *shift, int rows) {
    for (int row = 0; row < rows; row++)
        add_scaled(s->tokens[row], s->update[row], 1, PADDED(WIDTH));
    layer_norm(s, gain, shift, rows);
}

/* One head's attention within the window that starts at row `first`. It overwrites the queries. */
static void attend(Scratch *s, int layer, int first, int head) {
    float (*keys)[PADDED(WIDTH)] = (HEADS == 1 ? s->tokens : s->key) + first;
    float (*values)[PADDED(WIDTH)] = (HEADS == 1 ? s->tokens : s->value) + first;
    const int start = head * HEAD_WIDTH;
    memset(s->scores, 0, sizeof s->scores);
    for (int i = 0; i < CHANNELS; i++) {
        /* A softmax ignores a shift of its row, and after this one a masked score is zero. */
        float lift = SCORE_LIFT;
        if (HEADS == 1)
            lift = dot(s->tokens[first + i], WEIGHTS.layer_row[layer], WIDTH) +
                   WEIGHTS.layer_row_bias[layer][0];
        for (int j = 0; j < CHANNELS; j++) {
            if (s->attends[first + i][j])
                s->scores[i][j] =
                    lift + dot(s->query[first + i] + start, keys[j] + start, HEAD_WIDTH);
        }
    }
    softmax((float *)s->scores, CHANNELS, CHANNELS);
    for (int i = 0; i < CHANNELS; i++) {
        float mixed[HEAD_WIDTH] = {0};
        for (int j = 0; j < CHANNELS; j++)
            add_scaled(mixed, values[j] + start, s->scores[i][j], HEAD_WIDTH);
        memcpy(s->query[first + i] + start, mixed, sizeof mixed);
    }
}

static void attention(Scratch *s, int layer, int rows) {
    narrow_dense(s, s->query, s->tokens, &WEIGHTS.layer_query[layer], rows);
    if (HEADS > 1) {
        narrow_dense(s, s->key, s->tokens, &WEIGHTS.layer_key[layer], rows);
        narrow_dense(s, s->value, s->tokens, &WEIGHTS.layer_value[layer], rows);
    }
    for (int first = 0; first < rows; first += CHANNELS) {
        for (int head = 0; head < HEADS; head++)
            attend(s, layer, first, head);
    }
    narrow_dense(s, s->update, s->query, &WEIGHTS.layer_out[layer], rows);
    add_and_norm(s, WEIGHTS.layer_attention_norm[layer], WEIGHTS.layer_attention_norm_bias[layer],
                 rows);
}

static void feed_forward(Scratch *s, int layer, int rows) {
    narrow_dense(s, s->hidden, s->tokens, &WEIGHTS.layer_expand[layer], rows);
    for (int row = 0; row < rows; row++) {
        if (GELU)
            apply(gelu, s->hidden[row], PADDED(FF_WIDTH));
        else
            apply(relu, s->hidden[row], PADDED(FF_WIDTH));
    }
    narrow_dense(s, s->update, s->hidden, &WEIGHTS.layer_contract[layer], rows);
    add_and_norm(s, WEIGHTS.layer_output_norm[layer], WEIGHTS.layer_output_norm_bias[layer], rows);
}

static void transform(Scratch *s, int rows) {
    for (int index = 0; index < LAYERS; index++) {
        if (CHANNELS > 1)
            attention(s, index, rows);
        feed_forward(s, index, rows);
    }
    layer_norm(s, NULL, NULL, rows); /* its gain and shift are in the heads' weights */
}
