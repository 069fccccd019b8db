/* The weights and the working memory.
 *
 * A series is one channel of one window. The model works on up to MOST_SERIES of them at once, and
 * series number `window * CHANNELS + channel` has that place in each buffer. A step is one time.
 * Each block's sizes, weights and buffers are listed in the Python module of its name in blocks/.
 */

#define INTERNAL __attribute__((visibility("hidden")))
/* A model uses only some of the small functions, and Clang would warn of the others. */
#define INLINE static inline __attribute__((always_inline, unused))
#define NOINLINE static __attribute__((noinline))

/* Every row of numbers is padded to whole strips, so that any vector's width divides it. */
#define PADDED(count) (((count) + STRIP - 1) / STRIP * STRIP)

/* A precision is named by how many weights one 32-bit word holds. WEIGHTS_PER_WORD is the lowest
 * precision in this model. */
#define FP32 1
#define FP16 2
#define INT8 4

enum {
    STEPS = LOOKBACK + HORIZON,          /* A window of known values has this many steps. */
    HISTORY_CELLS = LOOKBACK * CHANNELS, /* A window's history has this many values. */
    CELLS = HORIZON * CHANNELS, /* Each of a window's output arrays has this many values. */
};

/* A dense layer. In fp16 or int8, each 32-bit word holds the weights of two or four
 * neighbouring inputs, as multiples of their output's scale. */
typedef struct {
    const float *weight; /* [strip of outputs][word of inputs][STRIP] */
    const float *bias;   /* [output], padded with zeros */
    int inputs;
    int outputs;
    int precision;            /* This is FP32, FP16 or INT8. */
    const float *scales;      /* [output]: what a weight of 1 stands for; NULL in float32 */
    const float *weight_sums; /* [output]: the sum of its weights; NULL in float32 */
} Dense;

typedef struct {
#include "generated_weights.h"
} Weights;

INTERNAL extern const Weights duet_weights;
#define WEIGHTS duet_weights

typedef struct {
#include "generated_buffers.h"
} Scratch;

_Static_assert(sizeof(Scratch) + _Alignof(Scratch) <= DUET_SCRATCH_BYTES, "too little scratch");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the weights are little-endian");

/* A kernel forecasts up to MOST_WINDOWS windows, and returns a duet_status. */
typedef int Kernel(int windows, const float *history, const float *known, float *outputs,
                   Scratch *s);

/* Returns the status of two parts of a batch together. A bad window is the graver news. */
INLINE int worse_status(int first, int second) {
    return first == DUET_BAD_WINDOW || second == DUET_OK ? first : second;
}

#ifndef KERNEL
#define KERNEL duet_kernel
#endif
INTERNAL Kernel KERNEL;
