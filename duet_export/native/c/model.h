/* The weights and the working memory. A row is one channel of one window. */

#define INTERNAL __attribute__((visibility("hidden")))
#define INLINE static inline __attribute__((always_inline))
#define SOME(count) ((count) > 0 ? (count) : 1) /* C has no arrays of length zero */

/* Every row of numbers is padded to whole strips, so that any vector width divides it. */
#define STRIP 16
#define PADDED(count) (((count) + STRIP - 1) / STRIP * STRIP)

enum {
    ROWS = WINDOWS * CHANNELS, /* that are forecast together */
    STEPS = LOOKBACK + HORIZON,
    BINS = LOOKBACK / 2 + 1,
    HALF = (LOOKBACK + 1) / 2,
    HEAD_WIDTH = WIDTH / HEADS,
    CELLS = HORIZON * CHANNELS, /* of one output array */
};

/* A dense layer. `weight` is [strips of outputs][inputs][STRIP], and `bias` is padded with zeros.
 * A narrow layer has PACKED inputs' weights in each word, in units of its output's step. Its
 * `steps` are followed by each output's sum of weights. */
typedef struct {
    const float *weight, *bias;
    int inputs, outputs;
    const float *steps;
} Dense;

/* Its members are written from the table of weights. Those of an absent block are null. */
typedef struct {
#include "weight_members.h"
} Weights;

INTERNAL extern const Weights duet_weights;
#define WEIGHTS duet_weights

/* What normalisation took out of a row, in the scaler's units. */
typedef struct {
    float first;  /* its oldest value, raw, from which the others are counted */
    float change; /* its mean, counted from there */
    float mean, variance, std;
    float zero;                  /* where a raw zero lies, counted from its mean */
    float inner_mean, inner_std; /* of what the experts read, in units of `std` */
    float last, last_adjusted;   /* its newest value, with and without the known values' effects */
    float level, unit;           /* of the seasonal head, in units of `std` */
} Moments;

typedef struct {
#include "scratch_members.h"
} Scratch;

_Static_assert(sizeof(Scratch) + _Alignof(Scratch) <= DUET_SCRATCH_BYTES, "too little scratch");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the weights are little-endian");

/* A kernel forecasts up to WINDOWS windows, and returns whether all of them were good. */
typedef bool Kernel(int windows, const float *history, const float *known, float *outputs,
                    Scratch *scratch);

#ifndef KERNEL
#define KERNEL duet_kernel
#endif
INTERNAL Kernel KERNEL;
