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
    float *units;      // for each token, what its results must be multiplied by
    float **out;       // for each token
} matrix;

// A way to multiply. `own` is scratch memory of the calling thread.
typedef struct {
    size_t (*prepared_bytes)(const matrix *m); // for each token
    size_t (*own_bytes)(const matrix *m);
    void (*prepare)(const matrix *m, int64_t token, const float *x);
    // How many pieces of work there are.
    int64_t (*items)(const matrix *m);
    void (*multiply)(const matrix *m, int64_t first_item, int64_t count, void *own);
    // Prefetches the weights that an item begins with.
    void (*start_reading)(const matrix *m, int64_t item);
    // A method that reads faster from its own copy of the weights gives the copy's size, and marks the copy's
    // rows from `first` on as stale. Other methods leave both NULL.
    size_t (*copy_bytes)(const matrix *m);
    void (*forget_rows)(const matrix *m, int64_t first);
} method;

extern const method quantized_method, dense_method;

typedef struct arithmetic arithmetic; // see quantized.h

struct format {
    const char *name; // as ggml has it
    const method *method;
    int columns, bytes; // of its smallest whole piece
    bool extras_first;  // see packing.h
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
