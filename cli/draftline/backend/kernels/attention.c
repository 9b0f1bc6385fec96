// Attention over an F16 cache, reading each key and value once for a whole block of queries.
//
// A query's result is the same whatever else is in the batch and wherever its cells lie in the cache,
// because no sum depends on that: a score adds up one key's products, the softmax's total is summed in
// integers, and values are added one cell after another, a hidden cell adding exactly zero.
#include <math.h>

#include "kernels.h"
#include "simd.h"

enum {
    ROWS = 128,                    // queries in a block, over all of its heads
    CHUNK = LANES > 8 ? LANES : 8, // cells handled together; see copy_chunk
    SHARERS = 3,                   // queries that share one load of a key or value
    SLICE = 4,                     // vectors of a value that stay in registers
    MAX_HEAD = 256,
};

typedef int64_t vl __attribute__((vector_size(8 * LANES)));

typedef struct {
    vf peaks;  // the highest score in each lane, and then the highest of those in all
    vl counts; // the softmax's total, in units of 2^-28
    const uint16_t *mask;
} query;

// A piece of work: some tokens, and some cache heads with all the query heads that share them.
typedef struct {
    int64_t first_token, tokens, first_head, heads;
    int64_t sharing, rows; // query heads, and queries, for each cache head
    int64_t first_cell, end_cell;
    query *queries;        // [head][row]
    float *vectors, *sums; // [head][row][head_size]
    float *scores;         // [chunk][head][row][CHUNK]
} block;

static int64_t sharing(const attention *a) { return a->query_heads / a->cache_heads; }
static int64_t most_rows(const attention *a) { return larger(ROWS, sharing(a)); }

static size_t thread_bytes(const attention *a) {
    return most_rows(a) * (sizeof(query) + pieces(2 * a->head_size + a->cells, 32) * 32 * sizeof(float));
}

bool attention_covers(const attention *a) {
    return a->head_size % 64 == 0 && a->head_size <= MAX_HEAD && a->cells % CHUNK == 0;
}

size_t attention_scratch(const attention *a, int threads) { return threads * thread_bytes(a); }

INLINE const uint8_t *row_of(const by_head *h, int64_t head, int64_t row) {
    return h->data + head * h->head_stride + row * h->row_stride;
}

// In the cache, a head's rows lie a power of two apart, so L1 holds only about eight of them at once.
INLINE void copy_chunk(const attention *a, by_head cache, int64_t head, int64_t cell, uint16_t *out, const int size) {
    const int32_t *listed = a->cell_rows;
    for (int j = 0; j < CHUNK; j++) {
        const uint8_t *row = row_of(&cache, head, listed ? larger(listed[cell + j], 0) : cell + j);
        for (int at = 0; at < 2 * size; at += 64) prefetch((uintptr_t)row + CHUNK * cache.row_stride + at);
        UNROLL for (int d = 0; d < size; d += 2 * LANES) store(out + j * size + d, load(row + 2 * d));
    }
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
    b->first_cell = 0, b->end_cell = a->cells;
    while (b->first_cell < b->end_cell && chunk_is_hidden(a, b, b->end_cell - CHUNK)) b->end_cell -= CHUNK;
    while (b->first_cell < b->end_cell && chunk_is_hidden(a, b, b->first_cell)) b->first_cell += CHUNK;
}

INLINE void score_chunk(const uint16_t *keys, const float *vectors, float *scores, const int size, const int rows) {
    DO_NOT_UNROLL for (int cell = 0; cell < CHUNK; cell += 4, keys += 4 * size) {
        vf dots[SHARERS][4] = {0};
        DO_NOT_UNROLL for (int d = 0; d < size; d += LANES) {
            vf parts[SHARERS];
            UNROLL for (int r = 0; r < rows; r++) {
                parts[r] = load(vectors + r * size + d);
                KEEP_IN_REGISTER(parts[r]);
            }
            UNROLL for (int j = 0; j < 4; j++) {
                vf key = load_f16(keys + j * size + d);
                UNROLL for (int r = 0; r < rows; r++) dots[r][j] = multiply_add(parts[r], key, dots[r][j]);
            }
        }
        UNROLL for (int r = 0; r < rows; r++) {
            quad four = sum_each(dots[r]);
            memcpy(scores + r * CHUNK + cell, &four, sizeof four);
        }
    }
}

INLINE void mask_chunk(query *q, int64_t cell, float *scores) {
    UNROLL for (int i = 0; i < CHUNK; i += LANES) {
        vf bias = load_f16(q->mask + cell + i);
        vf biased = choose(bias == -INFINITY, bias, load(scores + i) + bias);
        store(scores + i, biased);
        q->peaks = maximum(q->peaks, biased);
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

// Turns scores into weights of at most 1, and counts those.
INLINE void weigh_chunk(query *q, float *scores) {
    vu count = {0};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) {
        vf weights = power_of_two((load(scores + i) - q->peaks) * 1.44269504f);
        store(scores + i, weights);
        count += (vu)round_to_int(weights * 0x1p28f);
    }
    q->counts += __builtin_convertvector(count, vl);
}

INLINE void add_chunk(const uint16_t *values, const float *weights, float *sums, const int size, const int rows) {
    DO_NOT_UNROLL for (int d = 0; d < size; d += SLICE * LANES) {
        vf total[SHARERS][SLICE];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < SLICE; v++) total[r][v] = load(sums + r * size + d + v * LANES);
        DO_NOT_UNROLL for (int j = 0; j < CHUNK; j++)
            UNROLL for (int v = 0; v < SLICE; v++) {
                vf value = load_f16(values + j * size + d + v * LANES);
                UNROLL for (int r = 0; r < rows; r++)
                    total[r][v] = multiply_add(splat(weights[r * CHUNK + j]), value, total[r][v]);
            }
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int v = 0; v < SLICE; v++) store(sums + r * size + d + v * LANES, total[r][v]);
    }
}

// One walk through the cache: over the keys to score them, or over the values to add them up.
INLINE void walk(const attention *a, const block *b, const bool over_keys, const int size) {
    float *scores = b->scores;
    for (int64_t cell = b->first_cell; cell < b->end_cell; cell += CHUNK, scores += b->heads * b->rows * CHUNK)
        for (int64_t h = 0; h < b->heads; h++) {
            uint16_t chunk[CHUNK * MAX_HEAD] __attribute__((aligned(64)));
            int64_t first = h * b->rows, end = first + b->rows;
            copy_chunk(a, over_keys ? a->keys : a->values, b->first_head + h, cell, chunk, size);
            for (int64_t r = first; r < end && !over_keys; r++) weigh_chunk(b->queries + r, scores + r * CHUNK);
            for (int64_t r = first; r < end; r += SHARERS)
                UNROLL for (int n = SHARERS; n > 0; n--) {
                    if (n != smaller(SHARERS, end - r)) continue;
                    if (over_keys)
                        score_chunk(chunk, b->vectors + r * size, scores + r * CHUNK, size, n);
                    else
                        add_chunk(chunk, scores + r * CHUNK, b->sums + r * size, size, n);
                }
            for (int64_t r = first; r < end && over_keys; r++) mask_chunk(b->queries + r, cell, scores + r * CHUNK);
        }
}

INLINE int64_t token_of(const block *b, int64_t row) { return b->first_token + row % b->rows / b->sharing; }

INLINE int64_t head_of(const block *b, int64_t row) {
    return (b->first_head + row / b->rows) * b->sharing + row % b->sharing;
}

INLINE void run_block(const attention *a, const block *b, const int size) {
    int64_t rows = b->heads * b->rows;
    for (int64_t r = 0; r < rows; r++) {
        const float *given = (const float *)row_of(&a->queries, head_of(b, r), token_of(b, r));
        for (int d = 0; d < size; d += LANES) store(b->vectors + r * size + d, load(given + d) * a->scale);
        b->queries[r] = (query){splat(-INFINITY), {0}, (const void *)(a->mask + token_of(b, r) * a->mask_stride)};
    }
    walk(a, b, true, size);
    for (query *q = b->queries; q < b->queries + rows; q++) {
        vf peaks = q->peaks;
        for (int i = 0; i < LANES; i++) q->peaks = maximum(q->peaks, splat(peaks[i]));
    }
    memset(b->sums, 0, rows * size * sizeof(float));
    walk(a, b, false, size);
    for (int64_t r = 0; r < rows; r++) {
        int64_t count = 0;
        for (int i = 0; i < LANES; i++) count += b->queries[r].counts[i];
        float factor = count ? 0x1p28f / (float)count : 0;
        float *out = a->out + (token_of(b, r) * a->query_heads + head_of(b, r)) * size;
        for (int d = 0; d < size; d += LANES) store(out + d, load(b->sums + r * size + d) * factor);
    }
}

void attention_run(const attention *a, team *t, int thread, int threads) {
    // As many tokens as fit in a block; then neighbouring heads, which are neighbours in memory too.
    int64_t token_blocks = pieces(a->tokens, most_rows(a) / sharing(a));
    int64_t tokens = pieces(a->tokens, token_blocks);
    int64_t heads = larger(1, smaller(ROWS / (tokens * sharing(a)), a->cache_heads / threads));
    int64_t items = token_blocks * pieces(a->cache_heads, heads);

    block b = {.sharing = sharing(a), .queries = (void *)((uint8_t *)team_scratch(t) + thread * thread_bytes(a))};
    b.vectors = (float *)(b.queries + most_rows(a));
    b.sums = b.vectors + most_rows(a) * a->head_size;
    b.scores = b.sums + most_rows(a) * a->head_size;

    share work = {.team = t, .items = items, .thread = thread, .threads = threads};
    for (int64_t item; next_item(&work, &item);) {
        b.first_token = item % token_blocks * tokens;
        b.first_head = item / token_blocks * heads;
        b.tokens = smaller(tokens, a->tokens - b.first_token);
        b.heads = smaller(heads, a->cache_heads - b.first_head);
        b.rows = b.tokens * b.sharing;
        find_cells(a, &b);
        UNROLL for (int size = 64; size <= MAX_HEAD; size += 64)
            if (size == a->head_size) run_block(a, &b, size);
    }
}
