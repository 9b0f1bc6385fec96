// Multiplies a pass's tokens by a quantized weight matrix, one tile (a few dozen rows) at a time.
//
// A tile is packed when it is first used. If the matrix has a lasting copy, the tile is kept there. If memory is
// too short for that, it is packed again in every pass, into scratch memory. The bits are the same.
#include "quantized.h"

static size_t prepared_bytes(const matrix *m) {
    return pieces(m->columns, SPAN) * m->format->arithmetic->prepared_bytes;
}
static void prepare(const matrix *m, int64_t token, int64_t span, const float *x) {
    m->format->arithmetic->prepare(m, token, span, x);
}

// A copy begins with a byte for each tile, which says whether it is there yet.
static size_t copy_bytes(const matrix *m) { return whole_lines(tiles_of(m)) + packed_bytes(m, tiles_of(m)); }
static bool is_packed(const matrix *m) { return m->copy[tiles_of(m) - 1]; }
static void forget_rows(const matrix *m, int64_t first) {
    memset(m->copy + first / TILE, 0, tiles_of(m) - first / TILE);
}
static place in_copy(const matrix *m, int64_t tile) {
    return tile_in(m, m->copy + whole_lines(tiles_of(m)), tiles_of(m), tile);
}

// A thread's scratch memory holds a tile's totals, the tile as the file has it, and the tile packed.
static size_t totals_bytes(const matrix *m) { return whole_lines(m->tokens * sizeof(tile_totals)); }
static size_t spare_bytes(const matrix *m) { return whole_lines(TILE * m->row_bytes); }
static size_t own_bytes(const matrix *m) { return totals_bytes(m) + spare_bytes(m) + packed_bytes(m, 1); }

// With few tokens, prefetching leads by a span, which may be read in any order, and then some.
static size_t lead(const matrix *m) {
    return SPAN / m->format->columns * chunks_of(m->format->bytes) * LINE + DISTANCE;
}

static void multiply(const matrix *m, int64_t first, int64_t count, void *own) {
    const arithmetic *how = m->format->arithmetic;
    const bool few = m->tokens <= how->few;
    tile_totals *totals = own;
    uint8_t *spare = (uint8_t *)own + totals_bytes(m);
    place tile = m->copy ? in_copy(m, first) : tile_in(m, spare + spare_bytes(m), 1, 0);
    bool packed_some = false;
    for (int64_t row = first * TILE; row < (first + count) * TILE; row += TILE) {
        const place next = after_pieces(tile, m->row_pieces, m->format->bytes);
        lookahead ahead = {few ? (uintptr_t)tile.body + lead(m) : (uintptr_t)next.body, tile.plane};
        if (!m->copy || !m->copy[row / TILE]) {
            pack_tile(m, rows_from(m, row, TILE, spare), tile);
            if (m->copy) m->copy[row / TILE] = packed_some = true;
            ahead = (lookahead){(uintptr_t)m->weights + (row + TILE * 3 / 2) * m->row_bytes,
                                TILE / 2 / PLANES * m->row_bytes};
        }
        for (int64_t t = 0; t < m->tokens; t++) prefetch_bytes((uintptr_t)(out_of(m, t) + row), TILE * sizeof(float));
        memset(totals, 0, m->tokens * sizeof *totals);
        (few ? how->multiply_few : how->multiply_many)(m, tile, ahead, totals);
        for (int64_t t = 0; t < m->tokens; t++)
            UNROLL for (int r = 0; r < TILE; r += LANES)
                store_some(out_of(m, t) + row + r, totals[t][r / LANES], m->rows - row - r);
        if (m->copy) tile = next;
    }
    if (packed_some && m->release)
        m->release(m->weights + first * TILE * m->row_bytes,
                   smaller(count * TILE, m->rows - first * TILE) * m->row_bytes);
}

static void start_reading(const matrix *m, int64_t first) {
    if (!m->copy) return;
    const place tile = in_copy(m, first);
    look_ahead(&(lookahead){(uintptr_t)tile.body, tile.plane}, lead(m) / LINE);
    if (extras_of(m->format->bytes)) prefetch_bytes((uintptr_t)tile.extra, DISTANCE / 2);
}

const method quantized_method = {prepared_bytes, own_bytes,  prepare,   multiply,
                                 start_reading,  copy_bytes, is_packed, forget_rows};
