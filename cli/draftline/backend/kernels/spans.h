// Defines the activations that spans.c multiplies by Q4_K and Q6_K weights: bytes with one scale for 256 columns.
#pragma once

#include "formats_k.h"

// Winograd's inner product (1968) needs one multiplication and two additions for two terms:
//
//     w0 * x0 + w1 * x1 = (w0 + x1) * (w1 + x0) - w0 * w1 - x0 * x1
//
// The last two products belong to a row alone and to a token alone, so they are worked out once. That is a fifth faster
// on AMD's AVX-512 cores, which add on other pipes than they multiply on. It is exact, so a narrow pass gets the same
// bits without it. Only Q4_K leaves a byte enough room for the sums.
#if HAS_VNNI && LANES == 16 && (defined(__SSE4A__) || defined(EMULATED_AVX512))
#define HAS_WINOGRAD 1
#else
#define HAS_WINOGRAD 0
#endif

// These are added to the activations in even and odd words, to make w0 + x1 an unsigned byte and w1 + x0 a signed one.
enum { EVEN_OFFSET = -8, ODD_OFFSET = 120 };

enum {
    AT_ONCE = LANES == 16 ? 6 : 5, // tokens whose sums for a tile the registers have room for
    WINOGRAD_AT_ONCE = 5,
    // The most tokens for which weights are unpacked again for each group. On a Zen 3, four are quicker without that.
    FEW_TOKENS = LANES == 16 ? 2 * AT_ONCE : 3,
};

INLINE vi same_bytes(uint8_t x) { return (vi)((byte_lanes){0} + x); }
INLINE bool suits_winograd(coding c) { return HAS_WINOGRAD && c.top == 15; }

// A span of one token.
typedef struct {
    int8_t values[SPAN];
    union {
        int32_t starts[2 * BLOCKS]; // each run's initial dot product, which cancels `zero` or Winograd's x0 * x1
        struct {
            int32_t first_starts[BLOCKS];
            int16_t sums[BLOCKS]; // with minimums; in the order 0, 2, 1, 3, 4, 6, 5, 7, in which those unpack quickest
        };
    };
    float scale;
} activation_span;

void prepare_q4_K(const matrix *m, int64_t token, int64_t span, const float *x);
void prepare_q6_K(const matrix *m, int64_t token, int64_t span, const float *x);
