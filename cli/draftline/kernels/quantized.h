// The arithmetic on packed weights, as quantized.c sees it. Each lane of a vector holds one row.
#pragma once

#include "packing.h"

typedef vf tile_totals[TILE / LANES];

// The totals of some of a tile's vectors go to registers, where there are 32. With 16 they are used where they lie.
enum { TOTALS_IN_REGISTERS = LANES != 8 };
typedef vf vector_totals[VECTORS];

INLINE vector_totals *take_totals(vector_totals *kept, tile_totals *totals, int first, const int vectors,
                                  const int tokens) {
    if (!TOTALS_IN_REGISTERS) return (vector_totals *)totals;
    UP_TO(t, tokens, NARROW) UP_TO(v, vectors, VECTORS) kept[t][v] = totals[t][first + v];
    return kept;
}

INLINE void give_totals(vector_totals *kept, tile_totals *totals, int first, const int vectors, const int tokens) {
    UP_TO(t, TOTALS_IN_REGISTERS ? tokens : 0, NARROW) UP_TO(v, vectors, VECTORS) totals[t][first + v] = kept[t][v];
}

// What to ask memory for while a tile is multiplied. It has four planes, like the tile, and moves along with it.
typedef struct {
    uintptr_t at;
    size_t plane;
} lookahead;

enum { DISTANCE = 1024 }; // bytes, by which it leads in each stream where there are few tokens

// A few requests at every block keep memory busy all the time, where a burst of them would stall the core.
INLINE void look_ahead(lookahead *l, int lines) {
    DO_NOT_UNROLL for (; lines > 0; lines--, l->at += LINE)
        UNROLL for (int i = 0; i < PLANES; i++) prefetch(l->at + i * l->plane);
}

// Groups of tokens are of nearly equal size, as a small one shares its loads badly.
INLINE int group_size(int tokens, int most) { return tokens <= most ? tokens : pieces(tokens, pieces(tokens, most)); }

// Up to a span of FEW_VECTORS x LANES rows, and up to NARROW tokens.
typedef struct {
    place at;
    int64_t columns;
    lookahead ahead;
    const activation_block *x;
    int tokens, vector;
    tile_totals *totals;
} part;

struct arithmetic {
    int few;               // tokens
    size_t prepared_bytes; // that a span of one token takes once it is prepared. They lie [span][token].
    void (*prepare)(const matrix *m, int64_t token, const float *x);
    // Each adds the products of a tile to each token's totals: of up to `few` tokens, and of more.
    void (*multiply_few)(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
    void (*multiply_many)(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
    // For blocks.c: multiplies a part, and unpacks some blocks of LANES rows for many tokens to share.
    void (*multiply_part)(const part *p);
    void (*unpack)(place from, int blocks, weight_block *out);
};

// What all formats that unpack to a weight_block share. See blocks.c.
void prepare_blocks(const matrix *m, int64_t token, const float *x);
void multiply_spans(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
void multiply_panels(const matrix *m, place tile, lookahead ahead, tile_totals *totals);
