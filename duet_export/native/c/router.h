/* The router, which weighs the top k experts for each series, or for each window as a whole. */

#if EXPERTS > 1
/* Turns logits into gates, which are zero outside the top k and add up to nearly 1. */
static void keep_top_k(float *gates) {
    bool chosen[EXPERTS];
    for (int expert = 0; expert < EXPERTS; expert++) {
        /* Count the experts that beat this one. The lower index wins a tie. */
        int rank = 0;
        for (int other = 0; other < EXPERTS; other++) {
            if (other < expert ? gates[other] >= gates[expert] : gates[other] > gates[expert])
                rank++;
        }
        chosen[expert] = rank < TOP_K;
    }
    softmax(gates, EXPERTS);
    float kept = GATE_EPSILON;
    for (int expert = 0; expert < EXPERTS; expert++)
        kept += chosen[expert] ? gates[expert] : 0;
    for (int expert = 0; expert < EXPERTS; expert++)
        gates[expert] = chosen[expert] ? gates[expert] / kept : 0;
}

/* Leaves in `gathered` the mean of each group of series, in the units that the router reads. */
static void gather_groups(Scratch *s, int count) {
    for (int series = 0; series < count; series++) {
        /* With window units it reads a standardised series, which a raw one is already. Without
         * them it reads a scaled series, so its mean goes back in. */
        const float slope = (WINDOW_UNITS && !RAW ? 1 / s->std[series] : 1) / SERIES_PER_GROUP;
        const float *values = s->values[series] + LEAD;
        const float offset = (WINDOW_UNITS ? 0 : s->mean[series]) / SERIES_PER_GROUP;
        const bool is_first = series % SERIES_PER_GROUP == 0;
        float *mean = s->gathered[series / SERIES_PER_GROUP];
        for (int step = 0; step < LOOKBACK; step++)
            mean[step] = (is_first ? 0 : mean[step]) + values[step] * slope + offset;
    }
}
#endif

/* Fills `gates`, [group][expert]. */
static void route(Scratch *s, int count) {
    const int groups = count / SERIES_PER_GROUP;
#if EXPERTS == 1
    for (int group = 0; group < groups; group++)
        s->gates[group][0] = 1 / (1 + GATE_EPSILON);
#else
    gather_groups(s, count);
    dense(s->router_hidden, s->gathered, &WEIGHTS.router_hidden, groups);
    for (int group = 0; group < groups; group++)
        apply(relu, s->router_hidden[group], PADDED(ROUTER_WIDTH));
    dense(s->gates, s->router_hidden, &WEIGHTS.router_logits, groups);
    for (int group = 0; group < groups; group++)
        keep_top_k(s->gates[group]);
#endif
}
