// Defines a weight format, and the interface that each method of multiplying by a weight matrix implements.
#pragma once

#include "blocks.h"
#include "kernels.h"

// One matrix, and the tokens to multiply by it: a whole product, or one expert's part. See `product`.
typedef struct {
    const format *format;
    const uint8_t *weights;
    const int32_t *listed_rows;
    uint8_t *copy;
    release_function *release;
    int64_t rows, columns, row_pieces, tokens;
    size_t row_bytes;
    uint8_t *prepared; // the tokens, in whatever form the method reads fastest
    float *out;
    size_t out_stride;        // in floats
    const int32_t *out_rows; // each token's row of `out`, or NULL if that is its number
} matrix;

matrix matrix_of(const product *p);

// The pieces of work in a matrix.
static inline int64_t tiles_of(const matrix *m) { return pieces(m->rows, TILE); }

static inline float *out_of(const matrix *m, int64_t token) {
    return m->out + (m->out_rows ? m->out_rows[token] : token) * m->out_stride;
}

// A way to multiply. `own` is scratch memory of the calling thread.
typedef struct {
    size_t (*prepared_bytes)(const matrix *m); // for each token
    size_t (*own_bytes)(const matrix *m);
    // Prepares one span of a token, which begins at `x`.
    void (*prepare)(const matrix *m, int64_t token, int64_t span, const float *x);
    void (*multiply)(const matrix *m, int64_t first_tile, int64_t count, void *own);
    // Prefetches the weights that a tile begins with.
    void (*start_reading)(const matrix *m, int64_t tile);
    // A method that reads faster from its own copy of the weights gives the copy's size, says whether it is filled, and
    // marks its rows from `first` on as stale. Other methods leave these NULL.
    size_t (*copy_bytes)(const matrix *m);
    bool (*is_packed)(const matrix *m);
    void (*forget_rows)(const matrix *m, int64_t first);
} method;

extern const method quantized_method, dense_method;

typedef struct arithmetic arithmetic; // see quantized.h

struct format {
    const char *name; // as ggml has it
    const method *method;
    int columns, bytes; // of its smallest whole piece
    int extras_first;   // the most extra bytes that come before its body: see packing.h
    coding coding;
    const arithmetic *arithmetic; // for quantized_method
};

// Returns `count` contiguous rows from `first` on. If they do not lie together, or the matrix ends early,
// they are gathered in `spare` and padded with rows of zeros.
static inline const uint8_t *rows_from(const matrix *m, int64_t first, int64_t count, uint8_t *spare) {
    if (first + count <= m->rows && !m->listed_rows) return m->weights + first * m->row_bytes;
    const int64_t there = smaller(count, m->rows - first);
    for (int64_t r = 0; r < there; r++) {
        const int64_t row = m->listed_rows ? m->listed_rows[first + r] : first + r;
        memcpy(spare + r * m->row_bytes, m->weights + row * m->row_bytes, m->row_bytes);
    }
    memset(spare + there * m->row_bytes, 0, (count - there) * m->row_bytes);
    return spare;
}
