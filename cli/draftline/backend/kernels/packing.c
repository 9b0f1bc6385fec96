// Copies quantized weights from the file's row-by-row order into the interleaved order that the kernels read fastest.
#include "packing.h"

// The size is padded so that the planes begin in different cache sets.
static size_t plane_bytes(const matrix *m, int64_t tiles) {
    const size_t bytes = tiles * m->row_pieces * chunks_of(m->format->bytes) * LINE;
    return pieces(bytes, 4096) * 4096 + 13 * LINE;
}

size_t packed_bytes(const matrix *m, int64_t tiles) {
    return whole_lines(PLANES * plane_bytes(m, tiles) + tiles * TILE * m->row_pieces * extras_of(m->format->bytes));
}

place tile_in(const matrix *m, const uint8_t *packed, int64_t tiles, int64_t tile) {
    const size_t plane = plane_bytes(m, tiles);
    return after_pieces((place){packed, packed + PLANES * plane, plane}, tile * m->row_pieces,
                        m->format->bytes);
}

INLINE void pack_extras(const uint8_t *from, size_t stride, int count, uint8_t *to) {
    if (count == 1)
        for (int r = 0; r < TILE; r++) to[r] = from[r * stride];
    for (int at = 0; at + 2 <= count; at += 2)
        for (int r = 0; r < TILE; r++) memcpy(to + at * TILE + 2 * r, from + r * stride + at, 2);
}

void pack_tile(const matrix *m, const uint8_t *rows, place to) {
    const int bytes = m->format->bytes, chunks = chunks_of(bytes), extras = extras_of(bytes);
    const int body_at = smaller(m->format->extras_first, extras);
    const size_t stride = m->row_bytes;
    uint8_t *body = (uint8_t *)to.body, *extra = (uint8_t *)to.extra;
    for (const uint8_t *piece = rows; piece < rows + stride; piece += bytes, extra += extras * TILE) {
        // Prefetch half of the next tile. The other half is prefetched while this one is multiplied.
        for (int r = 0; r < TILE / 2; r++) prefetch_bytes((uintptr_t)piece + (TILE + r) * stride, bytes);
        pack_extras(piece, stride, body_at, extra);
        pack_extras(piece + body_at + 16 * chunks, stride, extras - body_at, extra + body_at * TILE);
        for (int chunk = 0; chunk < chunks; chunk++, body += LINE)
            UNROLL for (int r = 0; r < TILE; r += LANES) {
                vu words[PLANES];
                load_columns(piece + r * stride + body_at + 16 * chunk, stride, words);
                UNROLL for (int i = 0; i < PLANES; i++) store(body + i * to.plane + 4 * r, (vf)words[i]);
            }
    }
}
