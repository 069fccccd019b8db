/* DUET's experts, which turn each series into a token. Each runs only where it was chosen. */

/* Fills `tokens`, [series][WIDTH], from `normalised` and `gates`. */
static void run_experts(Scratch *s, int count) {
    memset(s->tokens, 0, count * sizeof s->tokens[0]);
    for (int expert = 0; expert < EXPERTS; expert++) {
        /* List the series that chose this expert. A series that did not is overwritten. */
        int users[MOST_SERIES];
        int user_count = 0;
        for (int series = 0; series < count; series++) {
            users[user_count] = series;
            if (s->gates[series / SERIES_PER_GROUP][expert] != 0)
                user_count++;
        }

        /* Put them side by side, unless they are all of the series anyway. */
        const void *inputs = s->normalised;
        if (user_count < count) {
            for (int user = 0; user < user_count; user++)
                memcpy(s->gathered[user], s->normalised[users[user]], sizeof s->normalised[0]);
            inputs = s->gathered;
        }
        dense_in_any_precision(s, s->update, inputs, &WEIGHTS.experts[expert], user_count);

        /* Add each result to its token, weighted by its gate. */
        for (int user = 0; user < user_count; user++) {
            const int series = users[user];
            const float gate = s->gates[series / SERIES_PER_GROUP][expert];
            add_scaled(s->tokens[series], s->update[user], gate, PADDED(WIDTH));
        }
    }
}
