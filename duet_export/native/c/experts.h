/* The experts, which turn each row into a token. Each runs only on the rows that chose it. */

static void run_experts(Scratch *s, int rows) {
    memset(s->tokens, 0, rows * sizeof s->tokens[0]);
    for (int expert = 0; expert < EXPERTS; expert++) {
        int chosen[ROWS], count = 0;
        for (int row = 0; row < rows; row++) {
            chosen[count] = row;
            count += s->gates[row / SHARING_GATES][expert] != 0;
        }
        for (int at = 0; count < rows && at < count; at++)
            memcpy(s->gathered[at], s->normalised[chosen[at]], sizeof s->normalised[0]);
        narrow_dense(s, s->update, count < rows ? s->gathered : s->normalised,
                     &WEIGHTS.experts[expert], count);
        for (int at = 0; at < count; at++) {
            float gate = s->gates[chosen[at] / SHARING_GATES][expert];
            add_scaled(s->tokens[chosen[at]], s->update[at], gate, PADDED(WIDTH));
        }
    }
}
