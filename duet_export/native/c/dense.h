/* Dense layers, a tile at a time. Sums run in one order, so no result depends on its batch. */

#if defined(__AVX512F__) || defined(__aarch64__) /* which have 32 vector registers, not 16 */
enum { TILE_ROWS = 8, ACCUMULATORS = 24 };
#else
enum { TILE_ROWS = 6, ACCUMULATORS = 12 };
#endif

/* Adds one word of a row, times one word of weights for each of a vector's outputs. */
INLINE Vector accumulate(Vector sums, const float *in, Vector weights, int packed) {
    uint32_t bytes;
    memcpy(&bytes, in, sizeof bytes);
    if (packed == 4)
        return (Vector)dot_bytes((Integers)sums, bytes + (Bits){0}, (Integers)weights);
    if (packed == 2)
        return sums + in[0] * from_half((Bits)weights << 16) + in[1] * from_half((Bits)weights);
    return sums + *in * weights;
}

/* The last three arguments are constants wherever this is inlined, so sums stay in registers. */
INLINE void tile(float *out, const float *in, const Dense *layer, int column, int rows, int vectors,
                 int packed) {
    const size_t words = (layer->inputs + packed - 1) / packed, each = packed == 2 ? 2 : 1;
    const size_t in_stride = PADDED(layer->inputs), out_stride = PADDED(layer->outputs);
    const float *weights[4];
    Vector sums[TILE_ROWS][4];
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
        size_t own = column + v * LANES;
        weights[v] = layer->weight + own / STRIP * words * STRIP + own % STRIP;
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++)
            sums[row][v] = packed > 1 ? splat(0) : load(layer->bias + own);
    }
    for (size_t k = 0; k < words; k++) {
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++)
                sums[row][v] = accumulate(sums[row][v], in + row * in_stride + k * each,
                                          load(weights[v] + k * STRIP), packed);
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
INLINE void band(float *out, const float *in, const Dense *layer, int column, int end, int rows,
                 int packed) {
    if (rows > TILE_ROWS)
        return;
    for (; 4 * rows <= ACCUMULATORS && column + 4 * LANES <= end; column += 4 * LANES)
        tile(out, in, layer, column, rows, 4, packed);
    for (; column + 2 * LANES <= end; column += 2 * LANES)
        tile(out, in, layer, column, rows, 2, packed);
    if (LANES == STRIP && column < end)
        tile(out, in, layer, column, rows, 1, packed);
}

/* Multiplies padded rows by a layer. Each band of weights serves all rows while it is cached. */
INLINE void product(void *out, const void *in, const Dense *layer, int rows, int packed) {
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
            case 1: band(to, from, layer, column, end, 1, packed); break;
            case 2: band(to, from, layer, column, end, 2, packed); break;
            case 3: band(to, from, layer, column, end, 3, packed); break;
            case 4: band(to, from, layer, column, end, 4, packed); break;
            case 5: band(to, from, layer, column, end, 5, packed); break;
            case 6: band(to, from, layer, column, end, 6, packed); break;
            case 7: band(to, from, layer, column, end, 7, packed); break;
            case 8: band(to, from, layer, column, end, 8, packed); break;
            }
            // clang-format on
        }
    }
}

static __attribute__((noinline)) void dense(void *out, const void *in, const Dense *layer,
                                            int rows) {
    product(out, in, layer, rows, 1);
}

/* A dense layer that may be narrow. In int8 each row has its own unit, so no batch changes it. */
static __attribute__((noinline)) void narrow_dense(Scratch *s, void *out, const void *in,
                                                   const Dense *layer, int rows) {
    const int inputs = PADDED(layer->inputs), outputs = PADDED(layer->outputs);
    float units[ROWS];
    if (PACKED == 1 || !layer->steps) {
        dense(out, in, layer, rows);
        return;
    }
    for (int row = 0; row < rows; row++) {
        const float *given = (const float *)in + row * inputs;
        float *own = s->narrow + row * inputs;
        own[layer->inputs % inputs] = 0; /* which an odd last weight pairs with */
        units[row] = PACKED == 4 ? to_bytes((uint8_t *)own, given, layer->inputs) : 1;
        if (PACKED == 2)
            memcpy(own, given, layer->inputs * sizeof *own);
    }
    product(out, s->narrow, layer, rows, PACKED);
    for (int row = 0; row < rows; row++) {
        for (int at = 0; at < outputs; at += LANES) {
            float *own = (float *)out + row * outputs + at;
            Vector sums = load(own);
            if (PACKED == 4)
                sums = __builtin_convertvector((Integers)sums, Vector) -
                       BYTE_ZERO * load(layer->steps + outputs + at);
            store(own, sums * units[row] * load(layer->steps + at) + load(layer->bias + at));
        }
    }
}
