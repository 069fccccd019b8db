/* The masked transformer, which mixes the tokens of each window's channels. */

/* A LayerNorm of every token. Without a gain and a shift, which may be null, it standardises. */
INLINE void layer_norm(Scratch *s, const float *gain, const float *shift, int count) {
    /* In three passes, the slow square roots of different tokens can overlap. */
    for (int series = 0; series < count; series++) {
        float *token = s->tokens[series];
        const float mean = sum(token, WIDTH) / WIDTH;
        for (int at = 0; at < WIDTH; at += LANES)
            store(token + at, load(token + at) - mean);
    }
    float inverse_stds[MOST_SERIES];
    for (int series = 0; series < count; series++) {
        const float variance = dot(s->tokens[series], s->tokens[series], WIDTH) / WIDTH;
        inverse_stds[series] = 1 / sqrtf(variance + NORM_EPSILON);
    }
    for (int series = 0; series < count; series++) {
        float *token = s->tokens[series];
        for (int at = 0; at < WIDTH; at += LANES) {
            const Vector standard = load(token + at) * inverse_stds[series];
            store(token + at, gain ? standard * load(gain + at) + load(shift + at) : standard);
        }
    }
}

/* Adds `update` to the tokens, and normalises them. */
static void add_and_norm(Scratch *s, const float *gain, const float *shift, int count) {
    for (int series = 0; series < count; series++)
        add(s->tokens[series], s->update[series], PADDED(WIDTH));
    layer_norm(s, gain, shift, count);
}

#if MASK
enum { HEAD_WIDTH = WIDTH / HEADS };

/* With one head, the weights of the keys and the values are folded into those of the queries and
 * the outputs, so the tokens themselves serve as both. */
#if HEADS == 1
#define KEYS tokens
#define VALUES tokens
#else
#define KEYS attention_keys
#define VALUES attention_values
#endif

/* Returns what is added to each kept score of a series. A softmax ignores a shift of all of its
 * scores, and after this one a masked score is zero. */
INLINE float score_lift(Scratch *s, int layer, int series) {
#if HEADS == 1
    /* The key's bias adds a term that depends on the query, which masked scores lack. */
    const float of_query = dot(s->tokens[series], WEIGHTS.layer_row[layer], WIDTH);
    return of_query + WEIGHTS.layer_row_bias[layer][0];
#else
    (void)s;
    (void)layer;
    (void)series;
    return SCORE_LIFT;
#endif
}

/* One head's attention within the window whose first series is `first`. The result takes the place
 * of that head's queries. */
static void attend(Scratch *s, int layer, int first, int head) {
    const int start = head * HEAD_WIDTH;

    /* Score each pair of channels that the mask keeps. */
    memset(s->scores, 0, sizeof s->scores);
    for (int channel = 0; channel < CHANNELS; channel++) {
        const float *query = s->queries[first + channel] + start;
        const float lift = score_lift(s, layer, first + channel);
        for (int other = 0; other < CHANNELS; other++) {
            const float *key = s->KEYS[first + other] + start;
            if (s->attends[first + channel][other])
                s->scores[channel][other] = lift + dot(query, key, HEAD_WIDTH);
        }
    }
    for (int channel = 0; channel < CHANNELS; channel++)
        softmax(s->scores[channel], CHANNELS);

    /* Mix the values by those weights. */
    for (int channel = 0; channel < CHANNELS; channel++) {
        float mixed[HEAD_WIDTH] = {0};
        for (int other = 0; other < CHANNELS; other++) {
            const float *value = s->VALUES[first + other] + start;
            add_scaled(mixed, value, s->scores[channel][other], HEAD_WIDTH);
        }
        memcpy(s->queries[first + channel] + start, mixed, sizeof mixed);
    }
}

/* One layer's attention: every head in every window, and then the residual sum and its norm. */
static void attention(Scratch *s, int layer, int count) {
    dense_in_any_precision(s, s->queries, s->tokens, &WEIGHTS.layer_query[layer], count);
#if HEADS > 1
    dense_in_any_precision(s, s->KEYS, s->tokens, &WEIGHTS.layer_key[layer], count);
    dense_in_any_precision(s, s->VALUES, s->tokens, &WEIGHTS.layer_value[layer], count);
#endif
    for (int first = 0; first < count; first += CHANNELS) {
        for (int head = 0; head < HEADS; head++)
            attend(s, layer, first, head);
    }
    dense_in_any_precision(s, s->update, s->queries, &WEIGHTS.layer_out[layer], count);
    add_and_norm(s, WEIGHTS.layer_attention_norm[layer], WEIGHTS.layer_attention_norm_bias[layer],
                 count);
}
#endif

/* One layer's feed-forward block, with its residual sum and its norm. */
static void feed_forward(Scratch *s, int layer, int count) {
    dense_in_any_precision(s, s->expanded, s->tokens, &WEIGHTS.layer_expand[layer], count);
    for (int series = 0; series < count; series++) {
        if (GELU)
            apply(gelu, s->expanded[series], PADDED(FF_WIDTH));
        else
            apply(relu, s->expanded[series], PADDED(FF_WIDTH));
    }
    dense_in_any_precision(s, s->update, s->expanded, &WEIGHTS.layer_contract[layer], count);
    add_and_norm(s, WEIGHTS.layer_output_norm[layer], WEIGHTS.layer_output_norm_bias[layer], count);
}

/* Runs every layer on `tokens`. A model of one channel has no attention. */
static void transform(Scratch *s, int count) {
    for (int layer = 0; layer < LAYERS; layer++) {
#if MASK
        attention(s, layer, count);
#endif
        feed_forward(s, layer, count);
    }
    /* The last norm's gain and shift are folded into the heads' weights. */
    layer_norm(s, NULL, NULL, count);
}
