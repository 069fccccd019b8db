/* Vectors as wide as the target's, and the functions that are worth writing for them. */

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Quad __attribute__((vector_size(16)));
/* A cast between these two and a Vector keeps the bits. */
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));

/* A float32 has a sign bit, 8 bits of exponent with a bias, and 23 bits of fraction. */
#define FRACTION_BITS 23
#define EXPONENT_BIAS 127
#define ALL_BUT_SIGN 0x7fffffff

/* Adding this to a small number rounds it, and leaves the whole number in the lowest bits. */
#define ROUNDER 0x1.8p23f

INLINE Vector load(const float *from) {
    Vector vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Vector vector) {
    memcpy(to, &vector, sizeof vector);
}

/* Returns a vector with this value in every lane. */
INLINE Vector splat(float value) {
    return value - (Vector){0};
}

/* Returns 0, 1, 2 and so on. */
INLINE Vector lane_numbers(void) {
    static const float numbers[STRIP] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}

/* Takes each lane from `yes` or from `no`. The condition is a comparison of vectors. */
INLINE Vector choose(Integers condition, Vector yes, Vector no) {
    return (Vector)((condition & (Integers)yes) | (~condition & (Integers)no));
}

/* This and the next keep a NaN, which must reach the outputs. */
INLINE Vector at_least(Vector x, float low) {
    return choose(x < low, splat(low), x);
}

INLINE Vector at_most(Vector x, float high) {
    return choose(x > high, splat(high), x);
}

INLINE Vector maximum(Vector x, Vector y) {
    return choose(x > y, x, y);
}

/* Unlike fmaxf and fminf, these two are one instruction, since they need not care about a NaN. */
INLINE float larger(float x, float y) {
    return x > y ? x : y;
}

INLINE float smaller(float x, float y) {
    return x < y ? x : y;
}

INLINE float clamped(float x, float low, float high) {
    return smaller(larger(x, low), high);
}

INLINE float softsign(float x) {
    return x / (1 + fabsf(x));
}

INLINE Vector magnitude(Vector x) {
    return (Vector)((Bits)x & ALL_BUT_SIGN);
}

/* Unlike isfinite, this lets a loop be vectorised. Only an infinity or a NaN does not cancel. */
INLINE bool is_finite(float x) {
    return x - x == 0;
}

/* A cell of a raw window is absent if it is NaN, or is too large to be a measurement. */
INLINE bool is_reading(float x) {
    return fabsf(x) < LARGEST_READING;
}

/* Returns the sum of a vector's lanes. */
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

/* A long sum runs in this many vectors at once, since each addition waits for the one before. */
#define PARALLEL_SUMS 4

/* Returns the sum of x, or of x times y. The last argument is a constant wherever it is inlined. */
INLINE float sum_or_dot(const float *x, const float *y, int count, bool times_y) {
    /* A short sum would lose more by joining its parts than it gains. */
    const int in_parallel = count >= 4 * PARALLEL_SUMS * LANES ? PARALLEL_SUMS : 1;
    Vector sums[PARALLEL_SUMS] = {0};
    int at = 0;
    for (; at + in_parallel * LANES <= count; at += in_parallel * LANES) {
#pragma GCC unroll 4
        for (int part = 0; part < in_parallel; part++) {
            const int start = at + part * LANES;
            sums[part] += times_y ? load(x + start) * load(y + start) : load(x + start);
        }
    }
    for (int part = 1; part < in_parallel; part++)
        sums[0] += sums[part];
    for (; at + LANES <= count; at += LANES)
        sums[0] += times_y ? load(x + at) * load(y + at) : load(x + at);
    float result = total(sums[0]);
    for (at = count / LANES * LANES; at < count; at++)
        result += times_y ? x[at] * y[at] : x[at];
    return result;
}

INLINE float sum(const float *x, int count) {
    return sum_or_dot(x, x, count, false);
}

INLINE float dot(const float *x, const float *y, int count) {
    return sum_or_dot(x, y, count, true);
}

/* Takes the mean out of `count` numbers, and returns it. */
INLINE float centre(float *x, int count) {
    const float mean = sum(x, count) / (float)count;
    for (int at = 0; at < count; at++)
        x[at] -= mean;
    return mean;
}

INLINE float largest_lane(Vector vector) {
    /* Halving lets the comparisons of each round overlap. */
#pragma GCC unroll 4
    for (int half = LANES / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
        for (int lane = 0; lane < half; lane++)
            vector[lane] = larger(vector[lane], vector[lane + half]);
    }
    return vector[0];
}

/* Returns the largest of `count` numbers, of which none is NaN. */
INLINE float largest(const float *x, int count) {
    if (count < LANES) {
        float result = x[0];
        for (int at = 1; at < count; at++)
            result = larger(result, x[at]);
        return result;
    }
    /* The last vector may overlap the one before, which does no harm here. */
    Vector lanes = load(x + count - LANES);
    for (int at = 0; at + LANES < count; at += LANES)
        lanes = maximum(lanes, load(x + at));
    return largest_lane(lanes);
}

INLINE void multiply(float *restrict out, const float *x, const float *y, int count) {
    for (int at = 0; at < count; at++)
        out[at] = x[at] * y[at];
}

/* Adds a multiple of one array to another. */
INLINE void add_scaled(float *restrict to, const float *restrict from, float scale, int count) {
    for (int at = 0; at + LANES <= count; at += LANES)
        store(to + at, load(to + at) + scale * load(from + at));
    for (int at = count / LANES * LANES; at < count; at++)
        to[at] += scale * from[at];
}

INLINE void add(float *restrict to, const float *restrict from, int count) {
    add_scaled(to, from, 1, count);
}

/* e^x = 2^n * e^r, where n is whole, and r is so small that a Taylor series is exact in float32. */
INLINE Vector exponential(Vector x) {
    const float lowest = -60; /* Smaller results would lead to slow subnormal numbers. */
    const float highest = 88; /* Larger results would overflow. */
    const float log2_e = 1.44269504f;
    /* ln 2 is split in two, and the first part has so few bits that n times it is exact. */
    const float ln2_head = 0.693145752f;
    const float ln2_tail = 1.42860677e-6f;

    x = at_most(at_least(x, lowest), highest);
    const Vector n_in_low_bits = x * log2_e + ROUNDER;
    const Vector n = n_in_low_bits - ROUNDER;
    const Vector r = x - n * ln2_head - n * ln2_tail;

    /* The coefficients are 1 / k!, from k = 7 down. */
    Vector series = r * (1.0f / 5040) + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1;
    series = series * r + 1;
    const Vector two_to_the_n = (Vector)(((Bits)n_in_low_bits + EXPONENT_BIAS) << FRACTION_BITS);
    return series * two_to_the_n;
}

/* ln x = n ln 2 + ln m for positive x, where m is so near 1 that a short series is exact. */
INLINE Vector logarithm(Vector x) {
    const float ln2 = 0.693147181f;
    /* Adding this carries into the exponent from sqrt(2) on, so m lies between 0.71 and 1.41. */
    const uint32_t carry_from_sqrt2 = 0x004afb0d;
    /* A whole number in the fraction of 2^23 is added to its value, which converts it cheaply. */
    const uint32_t bits_of_2_to_the_23 = 0x4b000000;

    const Bits exponent = ((Bits)x + carry_from_sqrt2) >> FRACTION_BITS;
    const Vector n = (Vector)(exponent | bits_of_2_to_the_23) - (0x1p23f + EXPONENT_BIAS);
    const Vector m = (Vector)((Bits)x - ((exponent - EXPONENT_BIAS) << FRACTION_BITS));

    /* ln m = 2 (r + r^3 / 3 + r^5 / 5 + ...) */
    const Vector r = (m - 1) / (m + 1);
    const Vector r2 = r * r;
    Vector series = r2 * (2.0f / 9) + 2.0f / 7;
    series = series * r2 + 2.0f / 5;
    series = series * r2 + 2.0f / 3;
    series = series * r2 + 2;
    return n * ln2 + r * series;
}

INLINE Vector relu(Vector x) {
    return at_least(x, 0);
}

/* The exact GELU. The numbers are those of Abramowitz and Stegun's formula 7.1.26 for erfc. */
INLINE Vector gelu(Vector x) {
    const Vector size = magnitude(x);
    const Vector t = 1 / (1 + 0.231641888f * size);
    Vector series = 1.061405429f * t - 1.453152027f;
    series = series * t + 1.421413741f;
    series = series * t - 0.284496736f;
    series = series * t + 0.254829592f;
    series = series * t;
    return relu(x) - 0.5f * size * series * exponential(-0.5f * x * x);
}

/* Replaces `count` numbers, which must fill whole strips, by a function of them. */
INLINE void apply(Vector function(Vector), float *x, int count) {
    for (int at = 0; at < count; at += LANES)
        store(x + at, function(load(x + at)));
}

/* Replaces the `count` numbers of a padded row by their softmax. */
INLINE void softmax(float *row, int count) {
    float peak = row[0];
    for (int at = 1; at < count; at++)
        peak = row[at] > peak ? row[at] : peak;
    for (int at = 0; at < count; at += LANES)
        store(row + at, exponential(load(row + at) - peak));
    const float scale = 1 / sum(row, count);
    for (int at = 0; at < count; at += LANES)
        store(row + at, load(row + at) * scale);
}
