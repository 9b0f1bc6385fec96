// The arithmetic on quantized weights, as quantized.c sees it. Each lane of a vector holds one row of weights.
#pragma once

#include "formats.h"

enum {
    TILE = VECTORS * LANES, // rows
    DISTANCE = 512, // how many bytes ahead in each row of a strip are asked for
};

// LANES rows of weights, `stride` bytes apart.
typedef struct {
    const uint8_t *at;
    size_t stride;
    int64_t columns;
} strip;

// Asks memory for what lies ahead in the rows of a strip, a few of them at each block. That keeps memory busy all
// the time, where a burst of requests at each piece would stall the core.
typedef struct {
    uintptr_t at; // the piece that is being read in the first row
    size_t stride;
    unsigned row;
} streams;

INLINE void ask_streams(streams *s, const int piece_columns, const int piece_bytes) {
    // A piece of one block is at most about half a cache line, so each asks for half of the rows.
    const int rows = piece_columns == BLOCK ? LANES / 2 : pieces(LANES, BLOCKS);
    UP_TO(r, rows, LANES / 2) prefetch_bytes(s->at + (s->row + r) * s->stride + DISTANCE, piece_bytes);
    s->row = (s->row + rows) % LANES;
}

// Asks for the next tile's weights while this one is multiplied, a little at each block.
typedef struct {
    uintptr_t next;
    size_t step;
} lookahead;

// A step grows with the vectors, and not every CPU fetches a cache line's neighbour unasked.
INLINE void look_ahead(lookahead *l) {
    enum { LINES = LANES > 8 ? 5 : 2 };
    UNROLL for (int i = 0; i < LINES; i++) prefetch(l->next + l->step * i / LINES);
    l->next += l->step;
}

struct arithmetic {
    int narrow;        // tokens, up to which `multiply_strip` is used
    size_t span_bytes; // that a span of one token takes once it is prepared. They lie [span][token].
    void (*prepare)(const matrix *m, int64_t token, const float *x);
    // Gives each token's totals.
    void (*multiply_strip)(const matrix *m, strip weights, vf *totals);
    // Adds the products of TILE adjacent rows to each token's totals.
    void (*multiply_tile)(const matrix *m, const uint8_t *at, vf (*totals)[VECTORS]);
    // For tiles.c: unpacks up to a span, for many tokens to share.
    void (*unpack)(strip weights, lookahead *ahead, weight_block *out);
};

// What all formats that unpack to a weight_block share. See tiles.c.
void prepare_blocks(const matrix *m, int64_t token, const float *x);
void multiply_panels(const matrix *m, const uint8_t *at, vf (*totals)[VECTORS]);
