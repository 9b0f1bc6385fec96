// Weight formats, as matmul.c sees them.
#pragma once

#include "blocks.h"
#include "kernels.h"

// LANES rows of weights, `stride` bytes apart.
typedef struct {
    const uint8_t *at;
    size_t stride;
    int64_t columns;
} strip;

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

struct format {
    const char *name;
    int span_bytes;
    coding coding;
    // Unpacks up to a span, for many tokens to share.
    void (*unpack)(strip weights, lookahead *ahead, weight_block *out);
    // Multiplies whole rows by up to NARROW tokens.
    void (*multiply)(strip weights, const activation_block *x, int tokens, vf *totals);
};
