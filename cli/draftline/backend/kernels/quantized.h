// Declares the inner loops that multiply by packed, quantized weights. Each lane of a vector holds one row.
#pragma once

#include "packing.h"

typedef vf tile_totals[TILE / LANES];

// With 32 vector registers, a span's sums are held in registers. With 16 they stay in memory.
enum { TOTALS_IN_REGISTERS = LANES != 8 };
typedef vf vector_totals[VECTORS];

// With DOT_IN_16_BITS, each span has its own unit, so its sums start at zero and join the totals at its end.
INLINE vector_totals *start_span(vector_totals *sums, tile_totals *totals, int first, const int vectors,
                                 const int tokens) {
    if (!TOTALS_IN_REGISTERS && !DOT_IN_16_BITS) return (vector_totals *)totals;
    UP_TO(t, tokens, NARROW) UP_TO(v, vectors, VECTORS) sums[t][v] = DOT_IN_16_BITS ? (vf){0} : totals[t][first + v];
    if (!TOTALS_IN_REGISTERS) __asm__("" : : "r"(sums) : "memory");
    return sums;
}

INLINE void finish_span(vector_totals *sums, const activation_block *x, tile_totals *totals, int first,
                        const int vectors, const int tokens) {
    UP_TO(t, TOTALS_IN_REGISTERS || DOT_IN_16_BITS ? tokens : 0, NARROW) UP_TO(v, vectors, VECTORS) {
        vf *total = &totals[t][first + v];
        *total = DOT_IN_16_BITS ? multiply_add(sums[t][v], splat(x[t * BLOCKS].unit[0]), *total) : sums[t][v];
    }
}

// The addresses to prefetch while a tile is multiplied. They are four planes that advance with the tile.
typedef struct {
    uintptr_t at;
    size_t plane;
} lookahead;

enum { DISTANCE = 2048 }; // bytes by which prefetching leads in each stream, with few tokens

// Also brings a line that is nearly due from L2 into L1, which makes a narrow pass a tenth faster on a Zen 4.
INLINE void prefetch_twice(uintptr_t far) {
    prefetch(far);
    __builtin_prefetch((const void *)(far - DISTANCE - 4 * LINE), 0, 3);
}

// A few requests at every block keep memory busy all the time, where a burst of them would stall the core.
INLINE void look_ahead(lookahead *l, int lines) {
    DO_NOT_UNROLL for (; lines > 0; lines--, l->at += LINE)
        UNROLL for (int i = 0; i < PLANES; i++) prefetch_bytes(l->at + i * l->plane, LINE);
}

// Groups of tokens are of nearly equal size, as a small one shares its loads badly.
INLINE int group_size(int tokens, int most) { return tokens <= most ? tokens : pieces(tokens, pieces(tokens, most)); }

// A unit of work: up to one span of FEW_VECTORS x LANES rows, and up to NARROW tokens.
typedef struct {
    place at;
    int64_t columns;
    lookahead ahead;
    const activation_block *x;
    int tokens, vector;
    tile_totals *totals;
} part;

struct arithmetic {
    int few;               // the most tokens that multiply_few takes
    size_t prepared_bytes; // the size of one token's prepared span. Spans lie [span][token].
    void (*prepare)(const matrix *m, int64_t token, int64_t span, const float *x);
    // Both add a tile's products to each token's totals: the first for up to `few` tokens, the second for
    // more.
    void (*multiply_few)(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
    void (*multiply_many)(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
    // For blocks.c: multiplies a part, and unpacks some blocks of LANES rows for many tokens to share.
    void (*multiply_part)(const part *p);
    void (*unpack)(place from, int blocks, weight_block *out);
};

// What all formats that unpack to a weight_block share. See blocks.c.
void prepare_blocks(const matrix *m, int64_t token, int64_t span, const float *x);
void multiply_spans(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
void multiply_panels(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
