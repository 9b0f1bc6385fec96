// Multiplies a pass's tokens by weights that are stored as floats: F32, F16 or BF16.
//
// Each pair of a row and a token has one vector of sums, which takes the columns in order. So the bits do not
// depend on which other rows and tokens share the registers.
#include "formats.h"

enum {
    ROWS = 4,                     // rows that share one load of activations
    TOKENS = LANES == 8 ? 3 : 5,  // tokens that share one load of weights, with 16 or 32 registers
};

typedef enum { F32, F16, BF16 } kind;

extern const format f32_format, f16_format, bf16_format;

INLINE vf load_weights(const uint8_t *at, const kind k) {
    return k == F32 ? load(at) : k == F16 ? load_f16(at) : load_bf16(at);
}

// A token takes an odd number of cache lines, so that tokens fall in different cache sets. Zeros pad it.
static size_t prepared_bytes(const matrix *m) { return (pieces(m->columns * sizeof(float), 64) | 1) * 64; }
static size_t own_bytes(const matrix *m) { return TILE * m->row_bytes; }

static void prepare(const matrix *m, int64_t token, int64_t span, const float *x) {
    const size_t bytes = smaller(SPAN, m->columns - span * SPAN) * sizeof *x;
    uint8_t *to = memcpy(m->prepared + token * prepared_bytes(m) + span * SPAN * sizeof *x, x, bytes);
    memset(to + bytes, 0, -bytes % 64);
}

INLINE void add_columns(const uint8_t *at, size_t row_bytes, const uint8_t *x, size_t token_bytes,
                        vf sums[TOKENS][ROWS], const kind k, const int tokens) {
    vf inputs[TOKENS];
    UNROLL for (int t = 0; t < tokens; t++) {
        inputs[t] = load(x + t * token_bytes);
        KEEP_IN_REGISTER(inputs[t]);
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
        vf weights = load_weights(at + r * row_bytes, k);
        UNROLL for (int t = 0; t < tokens; t++) sums[t][r] = multiply_add(weights, inputs[t], sums[t][r]);
    }
}

// Multiplies ROWS rows by some tokens while it prefetches from `ahead`. Returns where the prefetching got to.
INLINE uintptr_t multiply_rows(const matrix *m, const uint8_t *at, int64_t row, int64_t token, uintptr_t ahead,
                               size_t ahead_step, const kind k, const int tokens) {
    const size_t bytes = k == F32 ? 4 : 2, token_bytes = prepared_bytes(m), row_bytes = m->row_bytes;
    const uint8_t *x = m->prepared + token * token_bytes;
    vf sums[TOKENS][ROWS] = {0};
    int64_t left = m->columns;
    for (; left >= LANES; left -= LANES, at += LANES * bytes, x += sizeof(vf), ahead += ahead_step) {
        prefetch_bytes(ahead, ROWS * LANES * bytes);
        add_columns(at, row_bytes, x, token_bytes, sums, k, tokens);
    }
    if (left) {
        uint8_t last[ROWS][sizeof(vf)] = {0};
        for (int r = 0; r < ROWS; r++) memcpy(last[r], at + r * row_bytes, left * bytes);
        add_columns(last[0], sizeof last[0], x, token_bytes, sums, k, tokens);
    }
    UNROLL for (int t = 0; t < tokens; t++) {
        quad results = sum_each(sums[t]);
        for (int r = 0; r < smaller(ROWS, m->rows - row); r++) out_of(m, token + t)[row + r] = results[r];
    }
    return ahead;
}

INLINE void multiply_as(const matrix *m, int64_t first, int64_t count, void *own, const kind k) {
    const size_t ahead_step = pieces(ROWS * LANES * m->format->bytes, pieces(m->tokens, TOKENS));
    for (int64_t row = first * TILE; count--; row += TILE) {
        const uint8_t *at = rows_from(m, row, TILE, own);
        uintptr_t ahead = (uintptr_t)at + TILE * m->row_bytes;
        for (int64_t t = 0; t < m->tokens; t += TOKENS)
            for (int64_t r = 0; r < smaller(TILE, m->rows - row); r += ROWS)
                UNROLL for (int n = TOKENS; n > 0; n--)
                    if (n == smaller(TOKENS, m->tokens - t))
                        ahead = multiply_rows(m, at + r * m->row_bytes, row + r, t, ahead, ahead_step, k, n);
    }
}

static void multiply(const matrix *m, int64_t first, int64_t count, void *own) {
    if (m->format == &f32_format) multiply_as(m, first, count, own, F32);
    if (m->format == &f16_format) multiply_as(m, first, count, own, F16);
    if (m->format == &bf16_format) multiply_as(m, first, count, own, BF16);
}

static void start_reading(const matrix *m, int64_t tile) {
    for (int r = 0; r < ROWS; r++) prefetch_bytes((uintptr_t)m->weights + (tile * TILE + r) * m->row_bytes, 512);
}

const method dense_method = {prepared_bytes, own_bytes, prepare, multiply, start_reading, NULL, NULL, NULL};

const format f32_format = {"f32", &dense_method, .columns = 1, .bytes = 4};
const format f16_format = {"f16", &dense_method, .columns = 1, .bytes = 2};
const format bf16_format = {"bf16", &dense_method, .columns = 1, .bytes = 2};
