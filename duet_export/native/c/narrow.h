/* Arithmetic on fp16 and int8 weights, with each processor's own integer products. */

typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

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

/* Turns a padded row into bytes in place, and returns what one step of those stands for. */
INLINE float to_bytes(float *row, int count) {
    Vector peaks = splat(1e-20f);
    for (int at = 0; at < count; at += LANES)
        peaks = choose((Bits)(size_of(load(row + at)) > peaks), size_of(load(row + at)), peaks);
    float peak = 0;
    for (int lane = 0; lane < LANES; lane++)
        peak = peaks[lane] > peak ? peaks[lane] : peak;
    for (int at = 0; at < count; at += LANES) { /* the addition rounds into the lowest bits */
        Bytes bytes = __builtin_convertvector(
            (Bits)(load(row + at) * (127 / peak) + (0x1.8p23f + BYTE_ZERO)), Bytes);
        memcpy((char *)row + at, &bytes, LANES);
    }
    return peak / 127;
}
