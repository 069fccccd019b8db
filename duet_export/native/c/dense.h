/* Dense layers, a tile at a time. Every sum runs in one order, so no result depends on its batch.
 */

#if defined(__AVX512F__) || defined(__aarch64__) /* which have 32 vector registers, not 16 */
enum { TILE_ROWS = 8, ACCUMULATORS = 24 };
#else
enum { TILE_ROWS = 6, ACCUMULATORS = 12 };
#endif

/* `rows` and `vectors` are constants wherever this is inlined, so the sums stay in registers. */
INLINE void tile(float *out, const float *in, const Dense *layer, int column, int rows,
                 int vectors) {
    const size_t inputs = layer->inputs;
    const size_t in_stride = PADDED(inputs), out_stride = PADDED(layer->outputs);
    const float *weights[4];
    Vector sums[TILE_ROWS][4];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
        size_t own = column + v * LANES;
        weights[v] = layer->weight + own / STRIP * inputs * STRIP + own % STRIP;
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++)
            sums[row][v] = load(layer->bias + own);
    }
    for (size_t k = 0; k < inputs; k++) {
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++)
                sums[row][v] += in[row * in_stride + k] * load(weights[v] + k * STRIP);
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++)
            store(out + row * out_stride + column + v * LANES, sums[row][v]);
    }
}

/* Computes a band of columns for `rows` rows, in the widest tiles that fit the registers. */
INLINE void band(float *out, const float *in, const Dense *layer, int column, int end, int rows) {
    if (rows > TILE_ROWS)
        return;
    for (; 4 * rows <= ACCUMULATORS && column + 4 * LANES <= end; column += 4 * LANES)
        tile(out, in, layer, column, rows, 4);
    for (; column + 2 * LANES <= end; column += 2 * LANES)
        tile(out, in, layer, column, rows, 2);
    if (LANES == STRIP && column < end)
        tile(out, in, layer, column, rows, 1);
}

/* out = in @ weight + bias, on padded rows. Each band of weights serves all rows while cached. */
static __attribute__((noinline)) void dense(void *out, const void *in, const Dense *layer,
                                            int rows) {
    const int columns = PADDED(layer->outputs), groups = (rows + TILE_ROWS - 1) / TILE_ROWS;
    if (rows == 0)
        return;
    const int height = (rows + groups - 1) / groups;
    for (int column = 0; column < columns; column += 4 * LANES) {
        int end = column + 4 * LANES < columns ? column + 4 * LANES : columns;
        for (int row = 0; row < rows; row += height) {
            float *to = (float *)out + row * columns;
            const float *from = (const float *)in + row * PADDED(layer->inputs);
            // clang-format off
            switch (rows - row < height ? rows - row : height) {
            case 1: band(to, from, layer, column, end, 1); break;
            case 2: band(to, from, layer, column, end, 2); break;
            case 3: band(to, from, layer, column, end, 3); break;
            case 4: band(to, from, layer, column, end, 4); break;
            case 5: band(to, from, layer, column, end, 5); break;
            case 6: band(to, from, layer, column, end, 6); break;
            case 7: band(to, from, layer, column, end, 7); break;
            case 8: band(to, from, layer, column, end, 8); break;
            }
            // clang-format on
        }
    }
}
