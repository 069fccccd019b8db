/* Choosing among a library's kernels, by what the processor and the system support. */

#include <stdatomic.h>

INTERNAL Kernel duet_avx512, duet_avx2, duet_dot, duet_baseline;

#ifdef __aarch64__
#include <sys/auxv.h>

static Kernel *kernel_for_this_cpu(void) {
    return getauxval(AT_HWCAP) & 1 << 20 ? duet_dot : duet_baseline; /* HWCAP_ASIMDDP */
}
#else
#include <cpuid.h>

static bool has_all(unsigned bits, unsigned wanted) {
    return (bits & wanted) == wanted;
}

static Kernel *kernel_for_this_cpu(void) {
    const unsigned ymm_state = 0x06, zmm_state = 0xe6; /* the registers that the system saves */
    unsigned eax, ebx, ecx, edx, saved;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !has_all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA))
        return duet_baseline;
    /* Volatile, or it may be moved before the check that the processor has it. */
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !has_all(saved, ymm_state) ||
        !has_all(ebx, bit_AVX2))
        return duet_baseline;
    bool has_avx512 = has_all(ebx, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    has_avx512 &= PACKED != 4 || has_all(ecx, bit_AVX512VNNI);
    return has_avx512 && has_all(saved, zmm_state) ? duet_avx512 : duet_avx2;
}
#endif

bool KERNEL(int windows, const float *history, const float *known, float *outputs, Scratch *s) {
    /* Asking takes longer than a forecast. Every thread would store the same answer. */
    static Kernel *_Atomic remembered;
    Kernel *kernel = atomic_load_explicit(&remembered, memory_order_relaxed);
    if (!kernel)
        atomic_store_explicit(&remembered, kernel = kernel_for_this_cpu(), memory_order_relaxed);
    return kernel(windows, history, known, outputs, s);
}
