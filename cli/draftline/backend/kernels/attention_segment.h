// Declares attention's arithmetic: the partial result of some queries over one segment of the cache.
#pragma once

#include "attention.h"
#include "simd.h"

enum {
    CHUNK = 4 * LANES,  // cells that are handled together
    WANTED_BYTES = 128, // that are prefetched together
};

// Some tokens, and some cache heads with all the query heads that share them. Its queries lie [head][token][sharer].
typedef struct {
    const attention *a;
    const group *g;
    int64_t first_token, tokens, first_head, heads;
    int64_t sharing, rows; // query heads, and queries, for each cache head
    // The calling thread's own memory:
    float *queries;    // [query][padded key size], scaled so that scores are powers of two
    float *scores;     // [query][g->longest]
    uint16_t *copies;  // a chunk of one head's keys or values
    uint16_t *panel;   // those keys, transposed
    uintptr_t *wanted; // the addresses of a chunk, to prefetch
} block;

// Where a thread goes next, so that it can prefetch there.
typedef struct {
    int64_t segment, first_head, heads;
} destination;

// A partial result is the weighted sum of values, padded, and then GRAIN more floats that begin with these.
enum { TOTAL, PEAK };

INLINE int64_t padded(int64_t size) { return pieces(size, GRAIN) * GRAIN; }
INLINE int64_t in_vectors(int64_t halves) { return pieces(padded(halves), 2 * LANES) * 2 * LANES; }
INLINE int64_t partial_size(const attention *a) { return padded(a->value_size) + GRAIN; }

// The query head and the token of a block's query. These are slow, as they divide.
INLINE int64_t head_of(const block *b, int query) {
    return (b->first_head + query / (int)b->rows) * b->sharing + query % (int)b->sharing;
}
INLINE int64_t token_of(const block *b, int query) { return b->first_token + query % (int)b->rows / (int)b->sharing; }

// Writes a partial result for each of the block's queries.
void attend_segment(const block *b, int64_t segment, destination next, float *partials);
