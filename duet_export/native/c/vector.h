/* Vectors as wide as the target's, and the functions that are worth writing for them. */

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));

INLINE Vector load(const float *from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Vector vector) {
    memcpy(to, &vector, sizeof vector);
}

INLINE Vector splat(float value) {
    return value - (Vector){0};
}

INLINE Vector choose(Bits condition, Vector yes, Vector no) {
    return (Vector)((condition & (Bits)yes) | (~condition & (Bits)no));
}

/* These two keep a NaN, which must reach the outputs. */
INLINE Vector at_least(Vector x, float low) {
    return choose((Bits)(x < low), splat(low), x);
}

INLINE Vector at_most(Vector x, float high) {
    return choose((Bits)(x > high), splat(high), x);
}

INLINE float total(Vector vector) {
    union {
        Vector whole;
        Quad quads[LANES / 4];
    } parts = {vector};
    Quad quad = parts.quads[0];
    for (int part = 1; part < LANES / 4; part++)
        quad += parts.quads[part];
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

INLINE float sum(const float *x, int count) {
    Vector lanes = {0};
    for (int at = 0; at + LANES <= count; at += LANES)
        lanes += load(x + at);
    float result = total(lanes);
    for (int at = count / LANES * LANES; at < count; at++)
        result += x[at];
    return result;
}

INLINE float dot(const float *x, const float *y, int count) {
    Vector lanes = {0};
    for (int at = 0; at + LANES <= count; at += LANES)
        lanes += load(x + at) * load(y + at);
    float result = total(lanes);
    for (int at = count / LANES * LANES; at < count; at++)
        result += x[at] * y[at];
    return result;
}

/* Adds a multiple of one row to another. */
INLINE void add_scaled(float *restrict to, const float *restrict from, float scale, int count) {
    for (int at = 0; at + LANES <= count; at += LANES)
        store(to + at, load(to + at) + scale * load(from + at));
    for (int at = count / LANES * LANES; at < count; at++)
        to[at] += scale * from[at];
}

/* e^x = 2^n * e^r, with r small enough for a Taylor series to be exact in float32. */
INLINE Vector exponential(Vector x) {
    const float rounder = 0x1.8p23f;   /* adding it leaves a whole number in the lowest bits */
    x = at_most(at_least(x, -60), 88); /* smaller results would lead to slow subnormal numbers */
    Vector shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vector r = x - n * 0.693145752f - n * 1.42860677e-6f; /* ln 2, in two parts */
    Vector series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    series = ((series * r + 0.5f) * r + 1) * r + 1;
    return series * (Vector)(((Bits)shifted + 127) << 23);
}

/* ln x = n ln 2 + ln m for positive x, with m so near 1 that a short series is exact. */
INLINE Vector logarithm(Vector x) {
    Bits exponent = ((Bits)x + 0x004afb0d) >> 23; /* which puts m between 0.71 and 1.41 */
    Vector n = (Vector)(exponent | 0x4b000000) - (0x1p23f + 127);
    Vector m = (Vector)((Bits)x - ((exponent - 127) << 23)), r = (m - 1) / (m + 1), q = r * r;
    return n * 0.693147181f + r * (2 + q * (2.0f / 3 + q * (0.4f + q * (2.0f / 7 + q * 2 / 9))));
}

INLINE Vector size_of(Vector x) {
    return (Vector)((Bits)x & 0x7fffffff);
}

INLINE Vector relu(Vector x) {
    return at_least(x, 0);
}

/* Exact GELU, by formula 7.1.26 of Abramowitz and Stegun for the normal distribution's tail. */
INLINE Vector gelu(Vector x) {
    Vector size = size_of(x), t = 1 / (1 + 0.231641888f * size);
    Vector series = (1.061405429f * t - 1.453152027f) * t + 1.421413741f;
    series = ((series * t - 0.284496736f) * t + 0.254829592f) * t;
    return relu(x) - 0.5f * size * series * exponential(-0.5f * x * x);
}

/* Replaces a run of whole strips by a function of them. */
INLINE void apply(Vector function(Vector), float *x, int count) {
    for (int at = 0; at < count; at += LANES)
        store(x + at, function(load(x + at)));
}

/* Replaces `rows` padded rows of `count` numbers by their softmax. */
INLINE void softmax(float *x, int rows, int count) {
    for (float *row = x; row < x + rows * PADDED(count); row += PADDED(count)) {
        float peak = row[0];
        for (int at = 1; at < count; at++)
            peak = row[at] > peak ? row[at] : peak;
        for (int at = 0; at < count; at += LANES)
            store(row + at, exponential(load(row + at) - peak));
        float scale = 1 / sum(row, count);
        for (int at = 0; at < count; at += LANES)
            store(row + at, load(row + at) * scale);
    }
}
