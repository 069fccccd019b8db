/* Dense layers, from [row][PADDED(inputs)] to [row][PADDED(outputs)].
 *
 * The outputs are computed a tile at a time: a few rows by a few vectors of columns, whose sums
 * stay in registers. Each sum runs in one order, so no result depends on the rest of its batch.
 */

/* A tile's sums take three quarters of the vector registers, and its operands the rest. */
#if defined(__AVX512F__) || defined(__aarch64__)
#define SUM_REGISTERS 24
#define MOST_TILE_ROWS 8
#else
#define SUM_REGISTERS 12
#define MOST_TILE_ROWS 6
#endif
#define MOST_TILE_VECTORS 4

/* Multiplies a word of weights for each lane by the inputs that it covers, and adds the result. */
INLINE Vector accumulate(Vector sums, const float *in, Vector weights, int precision) {
    if (precision == INT8) {
        uint32_t four_bytes;
        memcpy(&four_bytes, in, sizeof four_bytes);
        const Bits in_every_lane = four_bytes + (Bits){0};
        return (Vector)dot_bytes((Integers)sums, in_every_lane, (Integers)weights);
    }
    if (precision == FP16)
        return sums + in[0] * from_fp16((Bits)weights << 16) + in[1] * from_fp16((Bits)weights);
    return sums + in[0] * weights;
}

/* Computes one tile. The last three arguments are constants wherever this is inlined. */
INLINE void tile(float *out, const float *in, const Dense *layer, int column, int rows, int vectors,
                 int precision) {
    const size_t words = (layer->inputs + precision - 1) / precision;
    /* In int8 a word of weights meets one word of bytes, and in fp16 it meets two floats. */
    const size_t floats_per_word = precision == FP16 ? 2 : 1;
    const size_t in_stride = PADDED(layer->inputs);
    const size_t out_stride = PADDED(layer->outputs);
    const float *weights[MOST_TILE_VECTORS];
    Vector sums[MOST_TILE_ROWS][MOST_TILE_VECTORS];

    /* Start from the bias. In low precision it is added later, once the sums are scaled. */
#pragma GCC unroll 4
    for (int vector = 0; vector < vectors; vector++) {
        const size_t output = column + vector * LANES;
        weights[vector] = layer->weight + output / STRIP * words * STRIP + output % STRIP;
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++)
            sums[row][vector] = precision == FP32 ? load(layer->bias + output) : splat(0);
    }

    for (size_t word = 0; word < words; word++) {
#pragma GCC unroll 8
        for (int row = 0; row < rows; row++) {
            const float *inputs = in + row * in_stride + word * floats_per_word;
#pragma GCC unroll 4
            for (int vector = 0; vector < vectors; vector++) {
                const Vector weight = load(weights[vector] + word * STRIP);
                sums[row][vector] = accumulate(sums[row][vector], inputs, weight, precision);
            }
        }
    }

#pragma GCC unroll 8
    for (int row = 0; row < rows; row++) {
#pragma GCC unroll 4
        for (int vector = 0; vector < vectors; vector++)
            store(out + row * out_stride + column + vector * LANES, sums[row][vector]);
    }
}

/* Computes the columns up to `end` for so many rows, in the widest tiles that fit the registers. */
INLINE void tiles(float *out, const float *in, const Dense *layer, int column, int end, int rows,
                  int precision) {
    /* No such call is ever made, and this spares the compiler its code. */
    if (rows > MOST_TILE_ROWS)
        return;
    for (; 4 * rows <= SUM_REGISTERS && column + 4 * LANES <= end; column += 4 * LANES)
        tile(out, in, layer, column, rows, 4, precision);
    for (; column + 2 * LANES <= end; column += 2 * LANES)
        tile(out, in, layer, column, rows, 2, precision);
    /* Only where a strip is one vector can an odd one be left. */
    if (LANES == STRIP && column < end)
        tile(out, in, layer, column, rows, 1, precision);
}

/* Multiplies rows by a layer. Each few columns of weights serve all rows while they are cached. */
INLINE void product(float *out, const float *in, const Dense *layer, int rows, int precision) {
    if (rows == 0)
        return;
    const int columns = PADDED(layer->outputs);
    const int width = MOST_TILE_VECTORS * LANES;
    /* Tiles of equal height are faster than several full ones and a thin one. */
    const int groups = (rows + MOST_TILE_ROWS - 1) / MOST_TILE_ROWS;
    const int height = (rows + groups - 1) / groups;
    for (int column = 0; column < columns; column += width) {
        const int end = column + width < columns ? column + width : columns;
        for (int row = 0; row < rows; row += height) {
            float *to = out + row * columns;
            const float *from = in + row * PADDED(layer->inputs);
            /* Each case has its height as a constant, so its loops are unrolled. */
            // clang-format off
            switch (rows - row < height ? rows - row : height) {
            case 1: tiles(to, from, layer, column, end, 1, precision); break;
            case 2: tiles(to, from, layer, column, end, 2, precision); break;
            case 3: tiles(to, from, layer, column, end, 3, precision); break;
            case 4: tiles(to, from, layer, column, end, 4, precision); break;
            case 5: tiles(to, from, layer, column, end, 5, precision); break;
            case 6: tiles(to, from, layer, column, end, 6, precision); break;
            case 7: tiles(to, from, layer, column, end, 7, precision); break;
            case 8: tiles(to, from, layer, column, end, 8, precision); break;
            }
            // clang-format on
        }
    }
}

/* A layer that is always float32. The pointers are void, so that they take any two-axis buffer. */
NOINLINE void dense(void *out, const void *in, const Dense *layer, int rows) {
    product(out, in, layer, rows, FP32);
}

/* Sums each run of neighbouring inputs. Run number r lies from `starts[r]` up to `starts[r + 1]`.
 * Where all inputs of a run have the same weights, a layer needs only these sums. */
INLINE void sum_runs(float *restrict sums, const float *inputs, const int *starts, int runs) {
    for (int run = 0; run < runs; run++) {
        const int length = starts[run + 1] - starts[run];
        const float *first = inputs + starts[run];
        sums[run] = length == 1 ? *first : sum(first, length);
    }
}

#if WEIGHTS_PER_WORD == FP32
#define dense_in_any_precision(s, out, in, layer, rows) dense(out, in, layer, rows)
#else

/* Leaves a row of inputs as the product reads it, and returns what a 1 there stands for. In int8
 * each row has a scale of its own, so that no other window of the batch can change its result. */
INLINE float prepare_inputs(float *restrict prepared, const float *restrict inputs, int count,
                            bool is_int8) {
    if (is_int8)
        return to_bytes((uint8_t *)prepared, inputs, count);
    memcpy(prepared, inputs, count * sizeof *inputs);
    /* An odd last weight shares its word with a filler, whose input must be zero. */
    if (count % 2)
        prepared[count] = 0;
    return 1;
}

/* A layer whose weights may be fp16 or int8. It takes up to MOST_SERIES rows. */
NOINLINE void dense_in_any_precision(Scratch *s, void *out, const void *in, const Dense *layer,
                                     int rows) {
    if (layer->precision == FP32) {
        dense(out, in, layer, rows);
        return;
    }
    const int inputs = PADDED(layer->inputs);
    const int outputs = PADDED(layer->outputs);
    /* Only a raw model has fp16 layers beside int8 ones, so no other compiles both products. */
    const bool is_int8 = WEIGHTS_PER_WORD == INT8 && (!RAW || layer->precision == INT8);
    float row_scales[MOST_SERIES];
    for (int row = 0; row < rows; row++)
        row_scales[row] = prepare_inputs(s->prepared_inputs + row * inputs,
                                         (const float *)in + row * inputs, layer->inputs, is_int8);

    if (is_int8)
        product(out, s->prepared_inputs, layer, rows, INT8);
    else
        product(out, s->prepared_inputs, layer, rows, FP16);

    /* Turn the sums into real numbers, and add the bias. */
    for (int row = 0; row < rows; row++) {
        float *results = (float *)out + row * outputs;
        for (int at = 0; at < outputs; at += LANES) {
            Vector sums = load(results + at);
            if (is_int8) {
                sums = __builtin_convertvector((Integers)sums, Vector);
                sums -= ZERO_BYTE * load(layer->weight_sums + at);
            }
            const Vector scaled = sums * row_scales[row] * load(layer->scales + at);
            store(results + at, scaled + load(layer->bias + at));
        }
    }
}
#endif
