/* Arithmetic on fp16 and int8 weights, with each processor's own integer products. */

typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef union {
    float number;
    int32_t bits;
} Word;

#if PACKED == 4 && defined(__AVX2__) && (LANES == 8 || defined(__AVX512VNNI__))
#include <immintrin.h>
#define BYTE_ZERO 128 /* these multiply unsigned bytes by signed ones */
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#endif
#ifndef BYTE_ZERO
#define BYTE_ZERO 0
#endif

/* Adds the products of each word's four bytes. Weights within 64 of zero cannot overflow AVX2. */
INLINE Integers dot_bytes(Integers sums, Bits row, Integers weights) {
#if BYTE_ZERO && LANES == 16
    return (Integers)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)row, (__m512i)weights);
#elif BYTE_ZERO
    __m256i pairs = _mm256_maddubs_epi16((__m256i)row, (__m256i)weights);
    return sums + (Integers)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Integers)vdotq_s32((int32x4_t)sums, (int8x16_t)row, (int8x16_t)weights);
#else /* in 16 bits, which is one instruction a product in SSE2, NEON and WebAssembly */
    Shorts even = ((Shorts)(row << 8) >> 8) * ((Shorts)((Bits)weights << 8) >> 8);
    Bits pairs = (Bits)(even + ((Shorts)row >> 8) * ((Shorts)weights >> 8));
    return sums + ((Integers)pairs >> 16) + ((Integers)(pairs << 16) >> 16);
#endif
}

/* Widens the fp16 number in each word's upper half. Weights are scaled so that none is tiny. */
INLINE Vector from_half(Bits words) {
    return (Vector)(((Bits)((Integers)words >> 3) & 0x8fffe000) + (112 << 23));
}

/* Turns a row into bytes, and returns what one step of those stands for. */
INLINE float to_bytes(uint8_t *restrict bytes, const float *restrict row, int count) {
    Word peak = {1e-20f}; /* sizes are in the order of their bits, and a NaN comes last */
    for (int at = 0; at < count; at++) {
        const int32_t size = (Word){row[at]}.bits & 0x7fffffff;
        peak.bits = size > peak.bits ? size : peak.bits;
    }
    const float scale = 127 / peak.number;
    for (int at = 0; at < count; at++) /* the addition rounds into the lowest bits */
        bytes[at] = (uint8_t)(Word){row[at] * scale + (0x1.8p23f + BYTE_ZERO)}.bits;
    return peak.number / 127;
}
