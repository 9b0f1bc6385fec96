// Defines the blocks that every quantized weight format unpacks to, and the blocks of quantized activations.
#pragma once

#include "simd.h"

enum {
    BLOCK = 32, // columns
    SPAN = 256, // columns; the most that a format stores as one piece
    BLOCKS = SPAN / BLOCK,
    TILE = LANES == 16 ? 32 : 16, // rows that are packed side by side, and multiplied together
    VECTORS = 2, // vectors of rows that share one load of activations when there are many tokens
};

// What a format's bytes mean: weight = (byte - zero) * scale + minimum.
typedef struct {
    int runs;      // runs in a block, each with its own scale: one of 32 columns, or two of 16
    bool mins;     // whether there is a minimum; if so, `zero` is 0
    int zero, top; // the byte that stands for 0, and the highest
} coding;

typedef struct {
    vf scale, min;
} factors;

// A block of LANES rows. Lane r of bytes[k] holds columns 4k to 4k+3 of row r.
typedef struct {
    vu bytes[8];
    factors runs[2];
} weight_block;

// A block of one token's quantized activations.
typedef struct {
    int8_t values[BLOCK];
    struct {
        union {
            int32_t start; // the dot product's initial value, which cancels `zero`
            float sum;     // the sum of the values, which the minimum is multiplied by
        };
        union {
            float scale;
            uint32_t two_scales; // with DOT_IN_16_BITS
        };
    } runs[2];
    float unit[DOT_IN_16_BITS]; // in a span's first block: what the span's scales are multiples of
} activation_block;

// A run's product is start_run, then add_step for each STEP_WORDS of its words, then finish_run. Every width
// and thread count goes through these, block after block, which is why all give the same bits. In `x`,
// consecutive tokens lie BLOCKS apart.
#ifdef HAS_PAIRED_DOT
enum { STEP_WORDS = 2 };
#else
enum { STEP_WORDS = 1 };
#endif

INLINE bool is_paired(int t, int tokens) { return STEP_WORDS == 2 && t < tokens / 2 * 2; }

INLINE void start_run(vi dots[NARROW][VECTORS], const activation_block *x, int run, const bool mins, const int vectors,
                      const int tokens) {
    // Paired tokens get their start at the end, as their sums lie in another order until then.
    EACH(t, NARROW) EACH(v, VECTORS) {
        const bool from_zero = mins || t >= tokens || v >= vectors || is_paired(t, tokens);
        dots[t][v] = from_zero ? (vi){0} : broadcast32(&x[t * BLOCKS].runs[run].start);
    }
}

INLINE void add_step(vi dots[][VECTORS], vu bytes[][STEP_WORDS], const activation_block *x, int k, const int vectors,
                     const int tokens) {
    UP_TO(v, vectors, VECTORS) KEEP_IN_REGISTER(bytes[v][0]);
    UP_TO(t, tokens, NARROW) UP_TO(v, vectors, VECTORS) {
        const int8_t *values = x[t * BLOCKS].values;
#ifdef HAS_PAIRED_DOT
        if (is_paired(t, tokens)) {
            if (t % 2 == 0)
                paired_dot(&dots[t][v], &dots[t + 1][v], bytes[v], values + 4 * k, x[(t + 1) * BLOCKS].values + 4 * k);
            continue;
        }
#endif
        EACH(i, STEP_WORDS)
            dots[t][v] = vectors > 1 ? dot_step(dots[t][v], bytes[v][i], values, k + i)
                                     : lone_dot_step(dots[t][v], bytes[v][i], values, k + i);
    }
}

INLINE void finish_run(vi dots[][VECTORS], factors f, const activation_block *x, vf totals[][VECTORS], int run,
                       const bool mins, int v, const int tokens) {
    UP_TO(t, tokens, NARROW) {
        if (mins) totals[t][v] = multiply_add(splat(x[t * BLOCKS].runs[run].sum), f.min, totals[t][v]);
        vi dot = dots[t][v];
#ifdef HAS_PAIRED_DOT
        if (is_paired(t, tokens)) dot = one_of_pair(dots[t / 2 * 2][v], dots[t | 1][v], t % 2);
        if (is_paired(t, tokens) && !mins) dot += broadcast32(&x[t * BLOCKS].runs[run].start);
#endif
        totals[t][v] =
            multiply_add(dot_finish(dot, broadcast32(&x[t * BLOCKS].runs[run].scale)), f.scale, totals[t][v]);
    }
}

// Quantizes the blocks of one span.
void quantize_blocks(const float *x, int blocks, coding c, activation_block *out);
