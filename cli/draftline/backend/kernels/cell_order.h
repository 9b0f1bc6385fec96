// Declares the sorting of each request's KV cache cells by position, which lets requests share a cache with holes.
//
// Attention adds values up one cell after another, so their order decides its bits. llama.cpp gives a token any free
// cell, and does not tell a kernel which position a cell has. So in one layer, each cell carries its own position in
// the lowest bits of its first key. That moves 24 numbers by at most one part in a thousand, and unlike a table beside
// the cache, it stays true when llama.cpp saves cells and restores them elsewhere.
#pragma once

#include "kernels.h"

// The tokens of a pass.
typedef struct {
    int64_t count;
    const int32_t *positions;
    const int32_t *owners; // a number for each request, whose tokens lie together
} pass_tokens;

// Some tokens of one request, and the cells that any of them sees.
typedef struct {
    int64_t slice, first_token, tokens, cells; // `first_token` counts within the slice
    const int32_t *cell_rows;
    const uint16_t *mask;
} group;

// The order of the cells in one pass. All layers that use the same mask share it.
typedef struct {
    int64_t *written; // the cell of each token of the pass
    group *groups;
    int64_t count;
    uint64_t *sorting;
    uint8_t *next; // free memory
    void *memory;
    size_t bytes;
} cell_order;

bool order_covers(const attention *a);

// Call this before a pass. It copies `written`, as ggml may reuse that memory before attention runs.
bool order_begin(cell_order *o, const int64_t *written, int64_t tokens, int64_t cells);
void order_free(cell_order *o);

// Call these once the pass's keys are in the cache. The first writes each token's position into its key, and
// the second adds the groups of one slice.
void order_mark(const cell_order *o, const attention *a, const pass_tokens *tokens);
void order_add_slice(cell_order *o, const attention *a, int64_t slice, const pass_tokens *tokens);

// The part of a slice's attention that belongs to a group.
attention attention_of_group(attention a, const group *g);
