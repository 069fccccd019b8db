/* The weights and the working memory. A row is one channel of one window. */

#define INTERNAL __attribute__((visibility("hidden")))
#define INLINE static inline __attribute__((always_inline))
#define SOME(count) ((count) > 0 ? (count) : 1) /* C has no arrays of length zero */
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

/* Every row of numbers is padded to whole strips, so that any vector width divides it. */
#define STRIP 16
#define PADDED(count) (((count) + STRIP - 1) / STRIP * STRIP)

enum {
    ROWS = WINDOWS * CHANNELS, /* that are forecast together */
    STEPS = LOOKBACK + HORIZON,
    BINS = LOOKBACK / 2 + 1,
    HALF = (LOOKBACK + 1) / 2,
    HEAD_WIDTH = WIDTH / HEADS,
    CELLS = HORIZON * CHANNELS,          /* of one output array */
    KNOWN_STEPS = KNOWN > 0 ? STEPS : 1, /* so that a model without covariates holds none */
    KNOWN_AHEAD = KNOWN > 0 ? HORIZON : 1,
};

/* A dense layer. `weight` is [strips of outputs][inputs][STRIP], and `bias` is padded with zeros.
 */
typedef struct {
    const float *weight, *bias;
    int inputs, outputs;
} Dense;

typedef struct {
    const float *gain, *shift;
} Norm;

/* With one head the tokens are their own keys and values, and `row` lifts a whole row of scores. */
typedef struct {
    Dense query, key, value, out, expand, contract;
    const float *row_weight, *row_bias;
    Norm attention_norm, output_norm;
} Layer;

typedef struct {
    const float *mean, *inverse_std, *low, *high; /* [KNOWN] */
    const float *categories;                      /* [all categories][PADDED(KNOWN_WIDTH)] */
    Dense numbers, mix, effect, of_step, of_window, of_now, of_past, deepen, correction;
    const float *step, *channel; /* [HORIZON or CHANNELS][PADDED(KNOWN_WIDTH)] */
} Covariates;

typedef struct {
    const double *mean, *std;          /* [CHANNELS], as are the next six */
    const float *zero, *share, *least; /* the floor under a window's variance */
    const float *gain, *shift, *inverse_gain;
    Dense router_hidden, router_logits;
    Dense cosines, sines, metric;
    const double *circle; /* [LOOKBACK][2]: the cosine and the sine of each step's angle */
    Dense experts[EXPERTS];
    Layer layers[SOME(LAYERS)];
    Dense head, quantile_head;
    Covariates known;
    const float *quantile_mix; /* [kinds][CHANNELS][QUANTILES][QUANTILES + 1] */
    const float *between;      /* [2 * LEVELS][QUANTILES]: the lower bounds, then the upper */
    const float *half_widths;  /* [LEVELS][HORIZON][CHANNELS], in a point model */
} Weights;

INTERNAL extern const Weights duet_weights;
#define WEIGHTS duet_weights

/* What normalisation took out of a row, in the scaler's units. */
typedef struct {
    float first;  /* its oldest value, raw, from which the others are counted */
    float change; /* its mean, counted from there */
    float mean, variance, std;
    float inner_mean, inner_std; /* of what the experts read, in units of `std` */
    float last, last_adjusted;   /* its newest value, with and without the covariates' effects */
} Moments;

/* What the covariates do to each channel at each step of one window. */
typedef struct {
    float shift[CHANNELS][PADDED(KNOWN_STEPS)];
    float raw_log_scale[CHANNELS][PADDED(KNOWN_STEPS)];
    float factor[CHANNELS][PADDED(KNOWN_STEPS)];
    float by_step[KNOWN_AHEAD][PADDED(KNOWN_WIDTH)];
} Effects;

typedef struct {
    _Alignas(64) float series[ROWS][PADDED(LOOKBACK)];
    float gathered[ROWS][PADDED(LOOKBACK)];
    float router_hidden[ROWS][PADDED(ROUTER_WIDTH)];
    float gates[ROWS][PADDED(EXPERTS)];
    float sums[ROWS][PADDED(HALF)], differences[ROWS][PADDED(HALF)];
    float spectra[ROWS][PADDED(BINS)], projected[ROWS][PADDED(BINS)];
    float tokens[ROWS][PADDED(WIDTH)], update[ROWS][PADDED(WIDTH)];
    float query[ROWS][PADDED(WIDTH)], key[ROWS][PADDED(WIDTH)], value[ROWS][PADDED(WIDTH)];
    float scores[CHANNELS][PADDED(CHANNELS)];
    float hidden[ROWS][PADDED(FF_WIDTH)];
    float steps[ROWS][PADDED(HORIZON)];
    float gaps[ROWS][PADDED(SOME(GAP_ROWS) * HORIZON)];
    Effects effects[WINDOWS];
    float known_in[KNOWN_STEPS][PADDED(SOME(KNOWN))];
    float known_first[KNOWN_STEPS][PADDED(KNOWN_WIDTH)];
    float known_hidden[KNOWN_STEPS][PADDED(KNOWN_WIDTH)];
    float known_out[KNOWN_STEPS * PADDED(LARGER(2 * CHANNELS, 1 + GAP_ROWS))];
    double exact_series[LOOKBACK], exact_spectrum[BINS], exact_projected[CHANNELS][BINS];
    double distances[CHANNELS][CHANNELS], lengths[CHANNELS];
    Moments moments[ROWS];
    bool attends[ROWS][CHANNELS];
    float test_outputs[DUET_ARRAYS * CELLS];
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
