// Attention over an F16 cache, reading each key and value once for a whole block of queries.
//
// A query's result is the same whatever else is in the batch and wherever its cells lie in the cache,
// because no sum depends on that: a score adds up one key's products, the softmax's total is summed in
// integers, and values are added one cell after another, a hidden cell adding exactly zero.
#include <math.h>

#include "kernels.h"
#include "simd.h"

enum {
    ROWS = 48,       // queries in a block, over all of its heads
    SHARERS = 3,     // queries that share one load of a key or value
    CHUNK = 32,      // cells handled together
    SLICE = 4,       // vectors of a value that stay in registers
    MAX_HEAD = 256,
};

// A piece of work: some tokens, and some cache heads with all the query heads that share them.
typedef struct {
    int64_t first_token, tokens, first_head, heads;
    int64_t sharing, rows; // query heads, and queries, for each cache head
    int64_t first_cell, cells;
    float *queries, *sums; // [head][row][head_size]
    float *scores;         // [head][row][score_stride]
    int64_t score_stride;
} block;

static int64_t sharing(const attention *a) { return a->query_heads / a->cache_heads; }
static int64_t score_stride(const attention *a) { return a->cells + 16; } // off a power of two

static size_t thread_floats(const attention *a) {
    return larger(ROWS, sharing(a)) * (2 * a->head_size + score_stride(a));
}

bool attention_covers(const attention *a) {
    return a->head_size % 64 == 0 && a->head_size <= MAX_HEAD && a->cells % CHUNK == 0;
}

size_t attention_scratch(const attention *a, int threads) { return threads * thread_floats(a) * sizeof(float); }

INLINE const uint8_t *row_of(const by_head *h, int64_t head, int64_t row) {
    return h->data + head * h->head_stride + row * h->row_stride;
}

INLINE void prefetch_row(const uint8_t *row, size_t further, int64_t head_size) {
    for (int64_t at = 0; at < 2 * head_size; at += 64) prefetch((uintptr_t)row + further + at);
}

static bool chunk_is_hidden(const attention *a, const block *b, int64_t cell) {
    uint16_t shown = 0;
    for (int64_t t = b->tokens - 1; t >= 0 && !shown; t--) {
        const uint16_t *mask = (const uint16_t *)(a->mask + (b->first_token + t) * a->mask_stride) + cell;
        for (int i = 0; i < CHUNK; i++) shown |= mask[i] ^ 0xFC00; // minus infinity
    }
    return !shown;
}

// The cache is padded, a prompt is causal and a window slides: skip the ends that no query sees.
static void find_cells(const attention *a, block *b) {
    int64_t first = 0, end = a->cells;
    while (first < end && chunk_is_hidden(a, b, end - CHUNK)) end -= CHUNK;
    while (first < end && chunk_is_hidden(a, b, first)) first += CHUNK;
    b->first_cell = first;
    b->cells = end - first;
}

INLINE void score_four_keys(const attention *a, const uint8_t *keys, const float *queries, float *scores,
                            int64_t stride, const int rows) {
    vf dots[SHARERS][4] = {0};
    for (int64_t d = 0; d < a->head_size; d += LANES)
        UNROLL for (int j = 0; j < 4; j++) {
            vf key = load_f16(keys + j * a->keys.row_stride + 2 * d);
            UNROLL for (int r = 0; r < rows; r++)
                dots[r][j] = multiply_add(load(queries + r * a->head_size + d), key, dots[r][j]);
        }
    UNROLL for (int r = 0; r < rows; r++) {
        quad four = sum_each(dots[r]);
        memcpy(scores + r * stride, &four, sizeof four);
    }
}

static void score(const attention *a, const block *b) {
    for (int64_t cell = 0; cell < b->cells; cell += 4)
        for (int64_t h = 0; h < b->heads; h++) {
            const uint8_t *keys = row_of(&a->keys, b->first_head + h, b->first_cell + cell);
            for (int j = 8; j < 12; j++) prefetch_row(keys, j * a->keys.row_stride, a->head_size);
            for (int64_t r = 0; r < b->rows; r += SHARERS) {
                const float *queries = b->queries + (h * b->rows + r) * a->head_size;
                float *scores = b->scores + (h * b->rows + r) * b->score_stride + cell;
                switch (smaller(SHARERS, b->rows - r)) {
                case 1: score_four_keys(a, keys, queries, scores, b->score_stride, 1); break;
                case 2: score_four_keys(a, keys, queries, scores, b->score_stride, 2); break;
                default: score_four_keys(a, keys, queries, scores, b->score_stride, SHARERS);
                }
            }
        }
}

// 2 to the power x, for x <= 0; exactly 0 where that is too small to matter.
INLINE vf power_of_two(vf x) {
    vi matters = x > -64;
    x = maximum(x, splat(-64));
    vi whole = round_to_int(x);
    vf rest = x - to_float(whole), series = splat(1.5403530e-4f);
    // Taylor's series: ln(2)^n / n!, from n = 6 down.
    static const float TERMS[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
    UNROLL for (int i = 0; i < 6; i++) series = multiply_add(series, rest, splat(TERMS[i]));
    return (vf)((vi)((vu)series + ((vu)whole << 23)) & matters);
}

// Turns scores into weights of at most 1, and returns their total.
static float weigh(float *scores, const uint16_t *mask, int64_t cells) {
    vf peaks = splat(-INFINITY);
    for (int64_t i = 0; i < cells; i += LANES) {
        vf bias = load_f16(mask + i);
        vf biased = choose(bias == -INFINITY, bias, load(scores + i) + bias);
        store(scores + i, biased);
        peaks = maximum(peaks, biased);
    }
    float peak = -INFINITY;
    for (int i = 0; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;

    // Weights are counted in units of 2^-30, in two halves of 15 bits so that a lane cannot overflow.
    int64_t total = 0;
    for (int64_t start = 0; start < cells; start += 1 << 15) {
        vi high = {0}, low = {0};
        for (int64_t i = start; i < smaller(cells, start + (1 << 15)); i += LANES) {
            vf weights = power_of_two((load(scores + i) - peak) * 1.44269504f);
            store(scores + i, weights);
            vi units = round_to_int(weights * 0x1p30f);
            high += units >> 15;
            low += units & 0x7FFF;
        }
        for (int i = 0; i < LANES; i++) total += (int64_t)high[i] * 0x8000 + low[i];
    }
    return (float)total * 0x1p-30f;
}

INLINE void add_chunk(const uint16_t *values, int64_t size, const float *weights, int64_t stride, float *sums,
                      const int rows) {
    for (int64_t d = 0; d < size; d += SLICE * LANES) {
        vf total[SHARERS][SLICE];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < SLICE; v++) total[r][v] = load(sums + r * size + d + v * LANES);
        for (int j = 0; j < CHUNK; j++)
            UNROLL for (int v = 0; v < SLICE; v++) {
                vf value = load_f16(values + j * size + d + v * LANES);
                UNROLL for (int r = 0; r < rows; r++)
                    total[r][v] = multiply_add(splat(weights[r * stride + j]), value, total[r][v]);
            }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < SLICE; v++) store(sums + r * size + d + v * LANES, total[r][v]);
    }
}

static void add_values(const attention *a, const block *b) {
    int64_t size = a->head_size;
    memset(b->sums, 0, b->heads * b->rows * size * sizeof(float));
    for (int64_t cell = 0; cell < b->cells; cell += CHUNK)
        for (int64_t h = 0; h < b->heads; h++) {
            // In the cache, a head's rows lie a power of two apart, and would evict each other from L1.
            uint16_t values[CHUNK * MAX_HEAD] __attribute__((aligned(64)));
            for (int j = 0; j < CHUNK; j++) {
                const uint8_t *row = row_of(&a->values, b->first_head + h, b->first_cell + cell + j);
                prefetch_row(row, CHUNK * a->values.row_stride, size);
                for (int64_t d = 0; d < size; d += 2 * LANES)
                    store((float *)(values + j * size + d), load((const float *)(row + 2 * d)));
            }
            for (int64_t r = 0; r < b->rows; r += SHARERS) {
                const float *weights = b->scores + (h * b->rows + r) * b->score_stride + cell;
                float *sums = b->sums + (h * b->rows + r) * size;
                switch (smaller(SHARERS, b->rows - r)) {
                case 1: add_chunk(values, size, weights, b->score_stride, sums, 1); break;
                case 2: add_chunk(values, size, weights, b->score_stride, sums, 2); break;
                default: add_chunk(values, size, weights, b->score_stride, sums, SHARERS);
                }
            }
        }
}

INLINE int64_t token_of(const block *b, int64_t row) { return b->first_token + row % b->rows / b->sharing; }

INLINE int64_t head_of(const block *b, int64_t row) {
    return (b->first_head + row / b->rows) * b->sharing + row % b->sharing;
}

static void run_block(const attention *a, block *b) {
    int64_t size = a->head_size, rows = b->heads * b->rows;
    find_cells(a, b);
    for (int64_t r = 0; r < rows; r++) {
        const float *query = (const float *)row_of(&a->queries, head_of(b, r), token_of(b, r));
        for (int64_t d = 0; d < size; d += LANES) store(b->queries + r * size + d, load(query + d) * a->scale);
    }
    score(a, b);
    float totals[rows];
    for (int64_t r = 0; r < rows; r++) {
        const uint16_t *mask = (const uint16_t *)(a->mask + token_of(b, r) * a->mask_stride);
        totals[r] = weigh(b->scores + r * b->score_stride, mask + b->first_cell, b->cells);
    }
    add_values(a, b);
    for (int64_t r = 0; r < rows; r++) {
        float *out = a->out + (token_of(b, r) * a->query_heads + head_of(b, r)) * size;
        float factor = totals[r] > 0 ? 1 / totals[r] : 0;
        for (int64_t d = 0; d < size; d += LANES) store(out + d, load(b->sums + r * size + d) * factor);
    }
}

void attention_run(const attention *a, team *t, int thread, int threads) {
    // As many tokens as fit in a block; then neighbouring heads, which are neighbours in memory too.
    int64_t token_blocks = pieces(a->tokens, larger(1, ROWS / sharing(a)));
    int64_t tokens = pieces(a->tokens, token_blocks);
    int64_t heads = larger(1, smaller(ROWS / (tokens * sharing(a)), a->cache_heads / threads));
    float *scratch = (float *)team_scratch(t) + thread * thread_floats(a);
    int64_t floats = larger(ROWS, sharing(a)) * a->head_size;

    share work = {.team = t, .items = token_blocks * pieces(a->cache_heads, heads), .thread = thread, .threads = threads};
    for (int64_t item; next_item(&work, &item);) {
        block b = {
            .first_token = item % token_blocks * tokens,
            .first_head = item / token_blocks * heads,
            .sharing = sharing(a),
            .queries = scratch,
            .sums = scratch + floats,
            .scores = scratch + 2 * floats,
            .score_stride = score_stride(a),
        };
        b.tokens = smaller(tokens, a->tokens - b.first_token);
        b.heads = smaller(heads, a->cache_heads - b.first_head);
        b.rows = b.tokens * b.sharing;
        run_block(a, &b);
    }
}
