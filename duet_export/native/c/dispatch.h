/* Choosing among a library's kernels, by what the processor and the system support. */

#include <stdatomic.h>

INTERNAL Kernel duet_baseline;

#ifdef __aarch64__
#include <sys/auxv.h>

INTERNAL Kernel duet_dot;

static Kernel *kernel_for_this_cpu(void) {
    /* This is HWCAP_ASIMDDP, which old headers lack. */
    const unsigned long dot_product = 1 << 20;
    return getauxval(AT_HWCAP) & dot_product ? duet_dot : duet_baseline;
}
#else
#include <cpuid.h>

INTERNAL Kernel duet_avx2;
INTERNAL Kernel duet_avx512;

/* These are the leaves of CPUID that list the features. */
enum { BASIC_FEATURES = 1, EXTENDED_FEATURES = 7 };

/* These bits of XCR0 say that the system saves the registers of AVX, and those of AVX-512. */
enum { SAVES_AVX = 0x06, SAVES_AVX512 = 0xe6 };

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static unsigned read_xcr0(void) {
    unsigned low;
    unsigned high;
    /* Without volatile, this may be moved before the check that the processor has it. */
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static Kernel *kernel_for_this_cpu(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(BASIC_FEATURES, &eax, &ebx, &ecx, &edx))
        return duet_baseline;
    if (!has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA))
        return duet_baseline;
    const unsigned saved = read_xcr0();
    if (!__get_cpuid_count(EXTENDED_FEATURES, 0, &eax, &ebx, &ecx, &edx))
        return duet_baseline;
    if (!has_all(ebx, bit_AVX2) || !has_all(saved, SAVES_AVX))
        return duet_baseline;

    if (!has_all(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL))
        return duet_avx2;
    if (WEIGHTS_PER_WORD == INT8 && !has_all(ecx, bit_AVX512VNNI))
        return duet_avx2;
    return has_all(saved, SAVES_AVX512) ? duet_avx512 : duet_avx2;
}
#endif

int KERNEL(int windows, const float *history, const float *known, float *outputs, Scratch *s) {
    /* Asking takes longer than a forecast. Every thread would store the same answer. */
    static Kernel *_Atomic remembered;
    Kernel *kernel = atomic_load_explicit(&remembered, memory_order_relaxed);
    if (!kernel) {
        kernel = kernel_for_this_cpu();
        atomic_store_explicit(&remembered, kernel, memory_order_relaxed);
    }
    return kernel(windows, history, known, outputs, s);
}
