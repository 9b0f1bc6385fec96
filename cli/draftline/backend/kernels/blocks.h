// The common form that every weight format unpacks to, and its product with quantized activations.
#pragma once

#include "simd.h"

enum {
    BLOCK = 32,  // columns
    SPAN = 256,  // columns unpacked at a time
    BLOCKS = SPAN / BLOCK,
    VECTORS = 2, // of rows, that share one load of activations
};

typedef enum {
    WHOLE,  // weight = (byte - zero) * scale
    HALVES, // the same, with `second` as the scale of the last 16 columns
    MINS,   // weight = byte * scale + second
} scaling;

// What a format's bytes mean: all that quantizing activations has to know about it.
typedef struct {
    scaling scaling;
    int zero, top; // the byte that stands for 0, and the highest
} coding;

// A block of LANES rows. Lane r of bytes[k] holds columns 4k to 4k+3 of row r.
typedef struct {
    vu bytes[8];
    vf scale, second;
} weight_block;

// A block of one token: a single run of 32 values, or two of 16 under HALVES.
typedef struct {
    int8_t values[BLOCK];
    struct {
        union {
            int32_t start; // of the dot product, so that `zero` cancels
            float sum;     // of the values, under MINS
        };
        union {
            float scale;
            uint32_t two_scales; // with DOT_IN_16_BITS
        };
    } runs[2];
} activation_block;

// Adds the product of one block of `vectors` x LANES rows and `tokens` tokens. Every width and every
// thread count comes through here, block after block, which is why they all give the same bits.
INLINE void multiply_block(const weight_block *w, const activation_block *x, vf totals[][VECTORS],
                           const scaling how, const int vectors, const int tokens) {
    const int runs = how == HALVES ? 2 : 1, steps = 8 / runs;
    UNROLL for (int run = 0; run < runs; run++) {
        vi dots[NARROW][VECTORS];
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < vectors; v++)
                dots[t][v] = how == MINS ? (vi){0} : broadcast32(&x[t * BLOCKS].runs[run].start);
        UNROLL for (int k = run * steps; k < (run + 1) * steps; k++) {
            vu bytes[VECTORS];
            UNROLL for (int v = 0; v < vectors; v++) {
                bytes[v] = w[v * BLOCKS].bytes[k];
                KEEP_IN_REGISTER(bytes[v]);
            }
            UNROLL for (int t = 0; t < tokens; t++)
                UNROLL for (int v = 0; v < vectors; v++)
                    dots[t][v] = vectors > 1 ? dot_step(dots[t][v], bytes[v], x[t * BLOCKS].values, k)
                                             : lone_dot_step(dots[t][v], bytes[v], x[t * BLOCKS].values, k);
        }
        UNROLL for (int t = 0; t < tokens; t++)
            UNROLL for (int v = 0; v < vectors; v++) {
                const weight_block *b = &w[v * BLOCKS];
                vf dot = dot_finish(dots[t][v], &x[t * BLOCKS].runs[run].scale);
                totals[t][v] = multiply_add(dot, run ? b->second : b->scale, totals[t][v]);
                if (how == MINS) totals[t][v] = multiply_add(splat(x[t * BLOCKS].runs[0].sum), b->second, totals[t][v]);
            }
    }
}

// Quantizes a token, leaving `gap` blocks after each span. Returns what its products must be multiplied by.
float quantize_token(const float *x, int64_t columns, coding c, activation_block *out, int64_t gap);
