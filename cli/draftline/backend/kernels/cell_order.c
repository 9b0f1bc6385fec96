// Sorts each request's KV cache cells by position, so that attention adds them in the same order wherever they lie.
#include "cell_order.h"

#include <stdlib.h>

// The low byte of a number of a cell's first key. A Q8_0 block begins with its scale.
static uint8_t *low_byte(const by_head *keys, int64_t cell, int number) {
    return row_of(keys, 0, cell) + (keys->quantized ? 2 + number : 2 * number);
}

void mark_positions(const pass_tokens *tokens) {
    for (int64_t t = 0; t < tokens->count; t++)
        for (int bit = 0; bit < POSITION_BITS; bit++) {
            uint8_t *byte = low_byte(&tokens->keys, tokens->cells[t], bit);
            *byte = (*byte & ~1) | (tokens->positions[t] >> bit & 1);
        }
}

static uint64_t position_of(const by_head *keys, int64_t cell) {
    uint32_t position = 0;
    for (int bit = 0; bit < POSITION_BITS; bit++) position |= (uint32_t)(*low_byte(keys, cell, bit) & 1) << bit;
    return position;
}

static int64_t cell_of(const attention_mask *m, const group *g, uint32_t column) {
    return m->cell_rows ? m->cell_rows[g->slice * m->columns + column] : (int64_t)column;
}

static const uint16_t *mask_of(const attention_mask *m, const group *g, int64_t token) {
    return (const uint16_t *)(m->data + g->slice * m->slice_stride + (g->first_token + token) * m->token_stride);
}

// Lists the columns of the mask that any of a group's tokens sees. Returns how many there are.
static int64_t visible_columns(const attention_mask *m, const group *g, uint64_t *columns) {
    int64_t count = 0;
    for (int64_t column = 0; column < m->columns; column++) {
        int64_t token = g->tokens - 1;
        while (token >= 0 && mask_of(m, g, token)[column] == HIDDEN) token--;
        if (token >= 0) columns[count++] = column;
    }
    return count;
}

static int compare(const void *first, const void *second) {
    const uint64_t a = *(const uint64_t *)first, b = *(const uint64_t *)second;
    return (a > b) - (a < b);
}

// Most often a long prompt is in order already, and only what follows it is not.
static void sort(uint64_t *keys, int64_t count) {
    int64_t in_order = smaller(count, 1);
    while (in_order < count && keys[in_order - 1] < keys[in_order]) in_order++;
    uint64_t least = UINT64_MAX;
    for (int64_t i = in_order; i < count; i++) least = keys[i] < least ? keys[i] : least;
    while (in_order && keys[in_order - 1] > least) in_order--;
    qsort(keys + in_order, count - in_order, sizeof *keys, compare);
}

// Returns how many of the sorted cells from `first` on are in the same segment.
static int64_t segment_length(const uint64_t *sorted, int64_t first, int64_t count) {
    int64_t end = first;
    while (end < count && (sorted[end] >> 32) / SEGMENT == (sorted[first] >> 32) / SEGMENT) end++;
    return end - first;
}

static void count_segments(group *g, const uint64_t *sorted, int64_t count) {
    g->cells = g->segments = g->longest = 0;
    for (int64_t first = 0, length; first < count; first += length, g->segments++) {
        const int64_t cells = pieces(length = segment_length(sorted, first, count), GRAIN) * GRAIN;
        g->cells += cells, g->longest = larger(g->longest, cells);
    }
}

// Each of `sorted` has a position in its high 32 bits, and a column in the low.
static void fill_group(group *g, const attention_mask *m, uint64_t *sorted, int64_t count, arena *memory) {
    count_segments(g, sorted, count);
    // Each token sees one run of positions. If these are no such runs, some keys were stored without our attention
    // and have no marks, as a DFlash head's are. Their order is still their own, so their ranks serve as positions.
    if (g->segments > count / SEGMENT + 2 * g->tokens || g->longest > g->tokens * SEGMENT) {
        for (int64_t i = 0; i < count; i++) sorted[i] = (uint64_t)i << 32 | (uint32_t)sorted[i];
        count_segments(g, sorted, count);
    }
    int32_t *starts = arena_take(memory, (g->segments + 1) * sizeof *starts);
    int32_t *rows = arena_take(memory, g->cells * sizeof *rows);
    uint16_t *mask = arena_take(memory, g->tokens * g->cells * sizeof *mask);
    g->starts = starts, g->cell_rows = rows, g->mask = mask;
    starts[0] = 0;
    for (int64_t first = 0, length; first < count; first += length, starts++) {
        const int64_t cells = pieces(length = segment_length(sorted, first, count), GRAIN) * GRAIN;
        starts[1] = starts[0] + cells;
        for (int64_t i = 0; i < cells; i++) *rows++ = cell_of(m, g, sorted[first + smaller(i, length - 1)]);
        for (int64_t t = 0; t < g->tokens; t++) {
            const uint16_t *given = mask_of(m, g, t);
            uint16_t *own = mask + t * g->cells + starts[0];
            for (int64_t i = 0; i < cells; i++) own[i] = i < length ? given[(uint32_t)sorted[first + i]] : HIDDEN;
        }
    }
}

void order_cells(attention *a, const attention_mask *m, const pass_tokens *tokens, arena *memory) {
    group *g = arena_take(memory, m->slices * m->tokens * sizeof *g);
    uint64_t *sorted = arena_take(memory, m->columns * sizeof *sorted);
    a->groups = g;
    for (int64_t first = 0, end = 0; first < m->slices * m->tokens; first = end, g++) {
        do end++;
        while (end % m->tokens && (!tokens || tokens->owners[end] == tokens->owners[first]));
        *g = (group){.slice = first / m->tokens, .first_token = first % m->tokens, .tokens = end - first};
        const int64_t count = visible_columns(m, g, sorted);
        for (int64_t i = 0; i < count; i++) {
            if (tokens) __builtin_prefetch(row_of(&tokens->keys, 0, cell_of(m, g, sorted[smaller(i + 16, count - 1)])));
            sorted[i] |= (tokens ? position_of(&tokens->keys, cell_of(m, g, sorted[i])) : sorted[i]) << 32;
        }
        sort(sorted, count);
        fill_group(g, m, sorted, count, memory);
    }
    a->group_count = g - a->groups;
}
