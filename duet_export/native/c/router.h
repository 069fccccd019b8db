/* The router, which weighs the top k experts for each row, or for each window as a whole. */

enum { SHARING_GATES = CHANNEL_INDEPENDENT ? 1 : CHANNELS }; /* rows */

/* Turns a row of logits into gates, which are zero outside the top k. */
static void keep_top_k(float *gates) {
    bool chosen[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++) {
        int rank = 0; /* the lowest index wins a tie */
        for (int other = 0; other < EXPERTS; other++)
            rank += other < expert ? gates[other] >= gates[expert] : gates[other] > gates[expert];
        chosen[expert] = rank < TOP_K;
    }
    softmax(gates, 1, EXPERTS);
    float kept = GATE_EPSILON;
    for (int expert = 0; expert < EXPERTS; expert++)
        kept += chosen[expert] ? gates[expert] : 0;
    for (int expert = 0; expert < EXPERTS; expert++)
        gates[expert] = chosen[expert] ? gates[expert] / kept : 0;
}

static void route(Scratch *s, int rows) {
    const int groups = rows / SHARING_GATES;
    if (EXPERTS == 1) {
        for (int group = 0; group < groups; group++)
            s->gates[group][0] = 1 / (1 + GATE_EPSILON);
        return;
    }
    for (int row = 0; row < rows; row++) {
        const Moments *own = &s->moments[row];
        float slope = (WINDOW_UNITS ? 1 / own->std : 1) / SHARING_GATES;
        float offset = (WINDOW_UNITS ? 0 : own->mean) / SHARING_GATES;
        float *read = s->gathered[row / SHARING_GATES];
        bool adds = row % SHARING_GATES > 0;
        for (int step = 0; step < LOOKBACK; step++)
            read[step] = (adds ? read[step] : 0) + s->series[row][step] * slope + offset;
    }
    dense(s->router_hidden, s->gathered, &WEIGHTS.router_hidden, groups);
    for (int group = 0; group < groups; group++)
        apply(relu, s->router_hidden[group], PADDED(ROUTER_WIDTH));
    dense(s->gates, s->router_hidden, &WEIGHTS.router_logits, groups);
    for (int group = 0; group < groups; group++)
        keep_top_k(s->gates[group]);
}
