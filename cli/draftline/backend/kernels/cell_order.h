// Declares the sorting of each request's KV cache cells by position, which lets requests share a cache with holes.
//
// Attention adds values up one cell after another, so their order decides its bits. llama.cpp gives a token any free
// cell, and does not tell a kernel which position a cell has. So in one layer, each cell carries its own position in
// the lowest bits of its first key. That moves 24 numbers by one step of their format, and unlike a table beside the
// cache, it stays true when llama.cpp saves cells and restores them elsewhere.
#pragma once

#include "arena.h"
#include "attention.h"

enum { POSITION_BITS = 24 };

// The tokens of a pass, and where one layer keeps their keys.
typedef struct {
    int64_t count;
    const int32_t *positions;
    const int32_t *owners; // a number for each request, whose tokens lie together
    const int64_t *cells;
    by_head keys;
} pass_tokens;

// Says which cells each token sees. Strides are in bytes.
typedef struct {
    const uint8_t *data; // F16, [slice][token][column]
    size_t token_stride, slice_stride;
    const int32_t *cell_rows; // if not NULL, [slice][column]: each column's row in the cache
    int64_t slices, tokens, columns;
} attention_mask;

// Writes each token's position into its key. Call it before sorting, and again once the keys are stored.
void mark_positions(const pass_tokens *tokens);

// Gives `a` its groups. Without `tokens`, each slice is one request, and a cell's position is its column.
void order_cells(attention *a, const attention_mask *mask, const pass_tokens *tokens, arena *memory);
