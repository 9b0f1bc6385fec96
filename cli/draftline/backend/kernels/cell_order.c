// Sorts each request's KV cache cells by position, so that attention adds them in the same order wherever they lie.
#include "cell_order.h"

#include <stdlib.h>
#include <string.h>

enum {
    POSITION_BITS = 24,
    PADDING = 16,    // a group's cells are a multiple of this, which attention's chunks divide
    HIDDEN = 0xFC00, // minus infinity
};

bool order_covers(const attention *a) { return a->key_size >= POSITION_BITS && a->cells % PADDING == 0; }

static void *take(cell_order *o, size_t bytes) {
    void *taken = o->next;
    o->next += whole_lines(bytes);
    return taken;
}

bool order_begin(cell_order *o, const int64_t *written, int64_t tokens, int64_t cells) {
    // At worst, every token is a group that sees every cell. Only what is used is taken from the system.
    const size_t of_group = whole_lines(cells * sizeof(int32_t)) + whole_lines(cells * sizeof(uint16_t));
    const size_t bytes = whole_lines(tokens * sizeof *written) + whole_lines(tokens * sizeof(group)) +
                         whole_lines(cells * sizeof *o->sorting) + tokens * of_group;
    if (bytes > o->bytes) {
        void *grown = aligned_alloc(CACHE_LINE, bytes);
        if (!grown) return false;
        free(o->memory);
        o->memory = grown, o->bytes = bytes;
    }
    o->next = o->memory, o->count = 0;
    o->written = memcpy(take(o, tokens * sizeof *written), written, tokens * sizeof *written);
    o->groups = take(o, tokens * sizeof(group));
    o->sorting = take(o, cells * sizeof *o->sorting);
    return true;
}

void order_free(cell_order *o) { free(o->memory); }

static uint16_t *first_key(const attention *a, int64_t cell) {
    return (uint16_t *)(a->keys.data + cell * a->keys.row_stride);
}

void order_mark(const cell_order *o, const attention *a, const pass_tokens *tokens) {
    for (int64_t t = 0; t < tokens->count; t++) {
        uint16_t *key = first_key(a, o->written[t]);
        for (int bit = 0; bit < POSITION_BITS; bit++) key[bit] = (key[bit] & ~1) | (tokens->positions[t] >> bit & 1);
    }
}

static int64_t cell_of(const attention *a, int64_t column) { return a->cell_rows ? a->cell_rows[column] : column; }

static uint64_t position_of(const attention *a, int64_t column) {
    const uint16_t *key = first_key(a, cell_of(a, column));
    uint32_t position = 0;
    for (int bit = 0; bit < POSITION_BITS; bit++) position |= (uint32_t)(key[bit] & 1) << bit;
    return position;
}

static const uint16_t *mask_of(const attention *a, int64_t token) {
    return (const uint16_t *)(a->mask + token * a->mask_stride);
}

// Lists the columns of the mask that any of a group's tokens sees. Returns how many there are.
static int64_t visible_columns(const attention *a, const group *g, uint64_t *columns) {
    int64_t count = 0;
    for (int64_t first = 0; first < a->cells; first += PADDING) {
        uint16_t shown[PADDING] = {0};
        for (int64_t t = g->first_token; t < g->first_token + g->tokens; t++)
            for (int i = 0; i < PADDING; i++) shown[i] |= mask_of(a, t)[first + i] ^ HIDDEN;
        for (int i = 0; i < PADDING; i++)
            if (shown[i]) columns[count++] = first + i;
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

static void fill_group(cell_order *o, const attention *a, group *g) {
    uint64_t *keys = o->sorting; // each has a position in its high 32 bits, and a column in the low
    const int64_t count = visible_columns(a, g, keys);
    for (int64_t i = 0; i < count; i++) {
        __builtin_prefetch(first_key(a, cell_of(a, keys[smaller(i + PADDING, count - 1)])));
        keys[i] |= position_of(a, keys[i]) << 32;
    }
    sort(keys, count);

    g->cells = pieces(count, PADDING) * PADDING;
    int32_t *rows = take(o, g->cells * sizeof *rows);
    uint16_t *mask = take(o, g->tokens * g->cells * sizeof *mask);
    g->cell_rows = rows, g->mask = mask;
    for (int64_t i = 0; i < g->cells; i++) rows[i] = cell_of(a, (uint32_t)keys[smaller(i, count - 1)]);
    for (int64_t t = 0; t < g->tokens; t++, mask += g->cells) {
        const uint16_t *given = mask_of(a, g->first_token + t);
        for (int64_t i = 0; i < g->cells; i++) mask[i] = i < count ? given[(uint32_t)keys[i]] : HIDDEN;
    }
}

void order_add_slice(cell_order *o, const attention *a, int64_t slice, const pass_tokens *tokens) {
    const int32_t *owners = tokens->owners + slice * a->tokens;
    for (int64_t first = 0, end = 0; first < a->tokens; first = end) {
        while (end < a->tokens && owners[end] == owners[first]) end++;
        group *g = o->groups + o->count++;
        *g = (group){.slice = slice, .first_token = first, .tokens = end - first};
        fill_group(o, a, g);
    }
}

attention attention_of_group(attention a, const group *g) {
    a.queries.data += g->first_token * a.queries.row_stride;
    a.out += g->first_token * a.query_heads * a.value_size;
    a.tokens = g->tokens, a.cells = g->cells, a.cell_rows = g->cell_rows;
    a.mask = (const uint8_t *)g->mask, a.mask_stride = g->cells * sizeof *g->mask;
    return a;
}
