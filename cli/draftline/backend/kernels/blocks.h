// The common form that every quantized format unpacks to, and that of the activations which it meets.
#pragma once

#include "simd.h"

enum {
    BLOCK = 32, // columns
    SPAN = 256, // columns; the most that a format stores as one piece
    BLOCKS = SPAN / BLOCK,
    VECTORS = 2, // of rows, that share one load of activations where there are many tokens
};

// What a format's bytes mean: weight = (byte - zero) * scale + minimum.
typedef struct {
    int runs;      // of a block, each with its own scale: one of 32 columns, or two of 16
    bool mins;     // whether there is a minimum; if so, `zero` is 0
    int zero, top; // the byte that stands for 0, and the highest
} coding;

// A block of LANES rows. Lane r of bytes[k] holds columns 4k to 4k+3 of row r.
typedef struct {
    vu bytes[8];
    vf scales[2], mins[2]; // for each run
} weight_block;

// A block of one token.
typedef struct {
    int8_t values[BLOCK];
    struct {
        union {
            int32_t start; // of the dot product, so that `zero` cancels
            float sum;     // of the values, for the minimum
        };
        union {
            float scale;
            uint32_t two_scales; // with DOT_IN_16_BITS
        };
    } runs[2];
} activation_block;

// The integer products of one run: of `vectors` blocks of weights that lie BLOCKS apart, and `tokens` that do.
INLINE void add_dots(vi dots[][VECTORS], const weight_block *w, const activation_block *x, const int first,
                     const int steps, const int vectors, const int tokens) {
    int paired = 0;
#ifdef HAS_PAIRED_DOT
    paired = tokens / 2 * 2;
    UP_TO(t, tokens / 2, NARROW / 2) UP_TO(v, vectors, VECTORS)
        paired_dot(&dots[2 * t][v], &dots[2 * t + 1][v], w[v * BLOCKS].bytes + first,
                   x[2 * t * BLOCKS].values + 4 * first, x[(2 * t + 1) * BLOCKS].values + 4 * first, steps);
#endif
    UNROLL for (int k = 0; k < 8; k++) {
        if (k < first || k >= first + steps) continue;
        vu bytes[VECTORS] = {0};
        UP_TO(v, vectors, VECTORS) {
            bytes[v] = w[v * BLOCKS].bytes[k];
            KEEP_IN_REGISTER(bytes[v]);
        }
        UP_TO(t, tokens, NARROW) UP_TO(v, t < paired ? 0 : vectors, VECTORS)
            dots[t][v] = vectors > 1 ? dot_step(dots[t][v], bytes[v], x[t * BLOCKS].values, k)
                                     : lone_dot_step(dots[t][v], bytes[v], x[t * BLOCKS].values, k);
    }
}

// Adds the product of one block of `vectors` x LANES rows and `tokens` tokens. Every width and every
// thread count comes through here, block after block, which is why they all give the same bits.
INLINE void multiply_block(const weight_block *w, const activation_block *x, vf totals[][VECTORS], const int runs,
                           const bool mins, const int vectors, const int tokens) {
    UP_TO(run, runs, 2) {
        vi dots[NARROW][VECTORS] = {0};
        UP_TO(t, mins ? 0 : tokens, NARROW) UP_TO(v, vectors, VECTORS) dots[t][v] = broadcast32(&x[t * BLOCKS].runs[run].start);
        add_dots(dots, w, x, 4 * run, 8 / runs, vectors, tokens);
        UP_TO(t, tokens, NARROW) UP_TO(v, vectors, VECTORS) {
            const weight_block *b = &w[v * BLOCKS];
            if (mins) totals[t][v] = multiply_add(splat(x[t * BLOCKS].runs[run].sum), b->mins[run], totals[t][v]);
            vf dot = dot_finish(dots[t][v], broadcast32(&x[t * BLOCKS].runs[run].scale));
            totals[t][v] = multiply_add(dot, b->scales[run], totals[t][v]);
        }
    }
}

// Quantizes a token, leaving `gap` blocks after each span. Returns what its products must be multiplied by.
float quantize_token(const float *x, int64_t columns, coding c, activation_block *out, int64_t gap);
