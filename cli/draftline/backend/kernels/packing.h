// Defines the packed order in which the kernels keep quantized weights. Only the places of the file's bytes change.
//
// A file stores one row after another. The kernels want a tile of rows side by side, so that a vector holds
// four bytes of each. A piece (what ggml calls a block) is a body, in chunks of 16 bytes, and up to 14 extra
// bytes around it. One chunk of a tile becomes four lines, one for each of its words.
// Those go to four planes that lie far apart, because a core reads several streams faster than one. The extra
// bytes are a fifth stream, with two bytes of each row side by side.
#pragma once

#include "formats.h"

enum {
    LINE = 4 * TILE,
    PLANES = 4,
};

// A place in packed weights: a piece of LANES rows.
typedef struct {
    const uint8_t *body, *extra;
    size_t plane; // bytes from one plane to the next
} place;

INLINE int chunks_of(int piece_bytes) { return piece_bytes / 16; }
INLINE int extras_of(int piece_bytes) { return piece_bytes % 16; }

INLINE place after_pieces(place p, int64_t count, int piece_bytes) {
    return (place){p.body + count * chunks_of(piece_bytes) * LINE, p.extra + count * extras_of(piece_bytes) * TILE,
                   p.plane};
}

// Moves from the start of a tile to the row that is `rows` further on in it.
INLINE place after_rows(place p, int rows, int piece_bytes) {
    return (place){p.body + 4 * rows, p.extra + (extras_of(piece_bytes) == 1 ? rows : 2 * rows), p.plane};
}

// The bytes that `tiles` tiles of a matrix take.
size_t packed_bytes(const matrix *m, int64_t tiles);

// Returns where a tile begins, in a packed matrix of `tiles` tiles.
place tile_in(const matrix *m, const uint8_t *packed, int64_t tiles, int64_t tile);

// Packs one tile. `rows` is its TILE rows as the file has them.
void pack_tile(const matrix *m, const uint8_t *rows, place to);
