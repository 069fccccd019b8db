/* Arithmetic on fp16 and int8 weights, with each processor's integer products. */

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

typedef union {
    float number;
    int32_t bits;
} Word;

/* x86 multiplies unsigned bytes by signed ones, so there an input of zero is the byte 128. */
#if WEIGHTS_PER_WORD == INT8 && defined(__AVX2__) && (LANES == 8 || defined(__AVX512VNNI__))
#include <immintrin.h>
#define ZERO_BYTE 128
#else
#define ZERO_BYTE 0
#endif

#ifdef __ARM_FEATURE_DOTPROD
#include <arm_neon.h>
#endif

/* In each lane, multiplies four bytes of inputs by four of weights, and adds that to the sum. */
INLINE Integers dot_bytes(Integers sums, Bits inputs, Integers weights) {
#if ZERO_BYTE && LANES == 16
    return (Integers)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)inputs, (__m512i)weights);
#elif ZERO_BYTE
    /* Each pair of products is summed in 16 bits. Weights stay within 64 of zero, so it fits. */
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
    return sums + (Integers)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    return (Integers)vdotq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
#else
    /* SSE2, NEON and WebAssembly multiply 16-bit numbers in one instruction. A shift to the left
     * and back extends the sign of a low byte, and a shift to the right that of a high byte. */
    const Shorts low_products = ((Shorts)(inputs << 8) >> 8) * ((Shorts)((Bits)weights << 8) >> 8);
    const Shorts high_products = ((Shorts)inputs >> 8) * ((Shorts)weights >> 8);
    const Bits pairs = (Bits)(low_products + high_products);
    return sums + ((Integers)pairs >> 16) + ((Integers)(pairs << 16) >> 16);
#endif
}

/* Widens the fp16 number in each word's upper half. It reads zeros and subnormal numbers as about
 * 2^-15. That is harmless, since an output's weights are scaled so that the largest is 2^14. */
INLINE Vector from_fp16(Bits words) {
    const int extra_exponent_bits = 3;
    const uint32_t sign_exponent_and_fraction = 0x8fffe000;
    const uint32_t fp16_exponent_bias = 15;
    const Bits moved = (Bits)((Integers)words >> extra_exponent_bits) & sign_exponent_and_fraction;
    return (Vector)(moved + ((EXPONENT_BIAS - fp16_exponent_bias) << FRACTION_BITS));
}

/* Rounds numbers to bytes, and returns what a byte of 1 stands for. */
INLINE float to_bytes(uint8_t *restrict bytes, const float *restrict numbers, int count) {
    const float largest_byte = 127;
    /* Magnitudes are in the order of their bits, and a NaN comes last, so it is not lost. The tiny
     * first value keeps a row of zeros from being divided by zero. */
    Word peak = {1e-20f};
    for (int at = 0; at < count; at++) {
        const int32_t size = (Word){numbers[at]}.bits & ALL_BUT_SIGN;
        peak.bits = size > peak.bits ? size : peak.bits;
    }
    const float scale = largest_byte / peak.number;
    for (int at = 0; at < count; at++)
        bytes[at] = (uint8_t)(Word){numbers[at] * scale + (ROUNDER + ZERO_BYTE)}.bits;
    return peak.number / largest_byte;
}
