// Weight formats and the ways to multiply them, as product.c sees them.
#pragma once

#include "blocks.h"
#include "kernels.h"

// One matrix, and the tokens that meet it: a whole product, or one expert's part of it.
typedef struct {
    const format *format;
    const uint8_t *weights;
    int64_t rows, columns, tokens;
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
    // Asks memory for the weights that an item begins with.
    void (*start_reading)(const matrix *m, int64_t item);
} method;

extern const method quantized_method, dense_method;

typedef struct arithmetic arithmetic; // see quantized.h

struct format {
    const char *name; // as ggml has it
    const method *method;
    int columns, bytes; // of its smallest whole piece
    coding coding;
    const arithmetic *arithmetic; // for quantized_method
};

// `count` rows from `first` on. Where the matrix ends before that, a copy in `spare` with rows of zeros after it.
static inline const uint8_t *rows_from(const matrix *m, int64_t first, int64_t count, uint8_t *spare) {
    const uint8_t *at = m->weights + first * m->row_bytes;
    if (first + count <= m->rows) return at;
    return memcpy(memset(spare, 0, count * m->row_bytes), at, (m->rows - first) * m->row_bytes);
}
