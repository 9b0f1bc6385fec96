// Declares attention over a KV cache, for all the requests of a pass at once.
//
// A query's result is the same whatever else is in the pass, wherever its cells lie, and however the threads split the
// work. For that, the cells are sorted by position and cut into segments at fixed positions. Within a segment, a score
// adds up one key's products in order, the softmax's total is summed in integers, and values are added one cell after
// another, a hidden cell adding exactly zero. The segments' results are then merged, again in order.
#pragma once

#include "team.h"

enum {
    SEGMENT = 128,   // positions
    GRAIN = 16,      // a segment's cells, and the numbers of a head, are padded to a multiple of this
    MAX_HEAD = 1024,
    HIDDEN = 0xFC00, // minus infinity in a mask
};

// A matrix of rows for each head. Strides are in bytes.
typedef struct {
    uint8_t *data;
    size_t row_stride, head_stride;
    bool quantized; // for a cache: whether it is Q8_0, and not F16
} by_head;

// Some tokens of one request, and the cells that any of them sees. cell_order.c makes these.
typedef struct {
    int64_t slice, first_token, tokens; // `first_token` counts within the slice
    int64_t cells, segments, longest;   // `longest` is the most cells in a segment
    const int32_t *starts;              // each segment's first cell, and then `cells`
    const int32_t *cell_rows;           // each cell's row in the cache
    const uint16_t *mask;               // F16, [token][cell]
} group;

// out[slice][token][head] = softmax(scale * query[slice][token][head] . keys + mask[token]) . values
typedef struct {
    by_head queries; // float
    size_t slice_stride;
    by_head keys, values;
    const group *groups;
    int64_t group_count;
    const float *sinks; // if not NULL, a score for each head that takes part in the softmax and has no value
    float *out;
    int64_t slice_tokens, query_heads, cache_heads, key_size, value_size;
    float scale;
    float soft_cap; // if not 0, a score s becomes soft_cap * tanh(s / soft_cap) before it is masked
    float max_bias; // if above 0, the mask is multiplied by each head's ALiBi slope
} attention;

needs attention_needs(const attention *a, int threads);
void attention_run(const attention *a, team *t, int thread, int threads);

static inline uint8_t *row_of(const by_head *h, int64_t head, int64_t row) {
    return h->data + head * h->head_stride + row * h->row_stride;
}
