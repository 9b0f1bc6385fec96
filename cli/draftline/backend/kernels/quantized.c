// The product with quantized weights: the order in which rows are read, and where their results go.
#include "quantized.h"

enum { STEPS = 16 }; // rows of a stretch whose results are stored together

static bool is_narrow(const matrix *m) { return m->tokens <= m->format->arithmetic->narrow; }
static size_t spare_bytes(const matrix *m) { return whole_lines(TILE * m->row_bytes); }

static size_t prepared_bytes(const matrix *m) { return pieces(m->columns, SPAN) * m->format->arithmetic->span_bytes; }
static void prepare(const matrix *m, int64_t token, const float *x) { m->format->arithmetic->prepare(m, token, x); }

// Room for the rows at the end of the matrix, and then for a tile's totals.
static size_t own_bytes(const matrix *m) { return spare_bytes(m) + m->tokens * TILE * sizeof(float); }

static int64_t items(const matrix *m) { return pieces(m->rows, is_narrow(m) ? LANES : TILE); }

// Few tokens: memory sets the pace. A core reads several long streams faster than one, so each lane walks
// through its own stretch of the matrix. Stretches have an odd length, to fall in different cache sets.
static int64_t stretch_of(const matrix *m) { return m->rows < LANES ? 0 : (m->rows / LANES - 1) | 1; }

// Results are kept for some steps, as a store to each lane's own cache line at every step would stall them.
static void run_stretches(const matrix *m, int64_t first, int steps) {
    const int64_t stretch = stretch_of(m);
    vf totals[STEPS][NARROW];
    for (int i = 0; i < steps; i++) {
        strip rows = {m->weights + (first + i) * m->row_bytes, stretch * m->row_bytes, m->columns};
        m->format->arithmetic->multiply_strip(m, rows, totals[i]);
        for (int64_t t = 0; t < m->tokens; t++) totals[i][t] *= m->units[t];
    }
    for (int64_t t = 0; t < m->tokens; t++)
        for (int r = 0; r < LANES; r++) {
            float *out = m->out[t] + r * stretch + first;
            for (int i = 0; i < steps; i++) out[i] = totals[i][t][r];
        }
}

// The rows that the stretches leave over.
static void run_rest(const matrix *m, int64_t row, uint8_t *spare) {
    vf totals[NARROW];
    m->format->arithmetic->multiply_strip(m, (strip){rows_from(m, row, LANES, spare), m->row_bytes, m->columns}, totals);
    for (int64_t t = 0; t < m->tokens; t++) store_some(m->out[t] + row, totals[t] * m->units[t], m->rows - row);
}

// Many tokens: arithmetic sets the pace.
static void run_tile(const matrix *m, int64_t row, uint8_t *own) {
    vf(*totals)[VECTORS] = memset(own + spare_bytes(m), 0, m->tokens * sizeof *totals);
    m->format->arithmetic->multiply_tile(m, rows_from(m, row, TILE, own), totals);
    for (int64_t t = 0; t < m->tokens; t++)
        for (int64_t r = row; r < smaller(row + TILE, m->rows); r += LANES)
            store_some(m->out[t] + r, totals[t][(r - row) / LANES] * m->units[t], m->rows - r);
}

static void multiply(const matrix *m, int64_t item, int64_t count, void *own) {
    for (const int64_t end = item + count; item < end; item += count) {
        count = 1;
        if (!is_narrow(m))
            run_tile(m, item * TILE, own);
        else if (item >= stretch_of(m))
            run_rest(m, item * LANES, own);
        else
            run_stretches(m, item, count = smaller(STEPS, smaller(end, stretch_of(m)) - item));
    }
}

static void start_reading(const matrix *m, int64_t item) {
    for (int r = 0; r < LANES && is_narrow(m); r++)
        prefetch_bytes((uintptr_t)m->weights + (r * stretch_of(m) + item) * m->row_bytes, DISTANCE);
}

const method quantized_method = {prepared_bytes, own_bytes, prepare, items, multiply, start_reading};
