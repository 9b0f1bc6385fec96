// Computes attention over an F16 KV cache, reading each key and value once for a whole block of queries.
//
// Given its cells in one order, which cell_order.c sees to, a query's result is the same whatever else is in the
// batch and however the threads split the work, because no sum depends on that: a score adds up one key's products,
// the softmax's total is summed in integers, and values are added one cell after another, a hidden cell adding
// exactly zero.
#include "attention_chunks.h"

enum {
    OWN_ROWS = 128,      // queries in a block that one thread has to itself, over all of its heads
    SHARED_ROWS = 512,   // queries in a block that all the threads work on together
    SHARED_CELLS = 128,  // the fewest cells for which sharing a block is worth its two barriers
};

// Some tokens, and some cache heads with all the query heads that share them.
typedef struct {
    int64_t first_token, tokens, first_head, heads;
    int64_t sharing, rows; // query heads, and queries, for each cache head
    int64_t first_cell, end_cell;
    float *scores; // [chunk][head][row][CHUNK]
    // The calling thread's own:
    query *queries; // [head][row]
    float *vectors; // [head][row][padded size]: first the queries', and then the sums of values
    // The threads that work on the block. Each one's `queries` lie `own_bytes` after the previous one's.
    int thread, threads;
    size_t own_bytes;
} block;

typedef struct {
    int64_t first, end;
} range;

static range part_of(int64_t count, int64_t part, int64_t parts) {
    return (range){count * part / parts, count * (part + 1) / parts};
}

static int64_t sharing(const attention *a) { return a->query_heads / a->cache_heads; }
static int64_t own_rows(const attention *a) { return larger(OWN_ROWS, sharing(a)); }
static int64_t all_rows(const attention *a) { return a->tokens * a->query_heads; }
static int64_t most_rows(const attention *a) { return smaller(all_rows(a), larger(SHARED_ROWS, sharing(a))); }

static size_t own_bytes(const attention *a) {
    return whole_lines(most_rows(a) * (sizeof(query) + padded(larger(a->key_size, a->value_size)) * sizeof(float)));
}

static size_t score_bytes(const attention *a, int64_t rows) {
    return whole_lines(smaller(rows, all_rows(a)) * a->cells * sizeof(float));
}

bool attention_covers(const attention *a) {
    return larger(a->key_size, a->value_size) <= MAX_HEAD && a->cells % CHUNK == 0;
}

size_t attention_scratch(const attention *a, int threads) {
    return threads * own_bytes(a) + larger(threads * score_bytes(a, own_rows(a)), score_bytes(a, SHARED_ROWS));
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

INLINE int64_t chunks_of(const block *b) { return (b->end_cell - b->first_cell) / CHUNK; }
INLINE int64_t token_of(const block *b, int64_t row) { return b->first_token + row % b->rows / b->sharing; }
INLINE float *scores_of(const block *b, int64_t chunk) { return b->scores + chunk * b->heads * b->rows * CHUNK; }

INLINE int64_t head_of(const block *b, int64_t row) {
    return (b->first_head + row / b->rows) * b->sharing + row % b->sharing;
}

INLINE const query *query_of(const block *b, int thread, int64_t row) {
    return (const query *)((const uint8_t *)b->queries + (thread - b->thread) * (ptrdiff_t)b->own_bytes) + row;
}

// As in Press et al., arXiv 2108.12409. Heads beyond a power of two get the slopes between the others'.
static float alibi_slope(const attention *a, int64_t head) {
    const int64_t whole = (int64_t)1 << (63 - __builtin_clzll(a->query_heads));
    const float steps = head < whole ? head + 1 : head - whole + 0.5f;
    return power_of_two(splat(-a->max_bias * steps / whole))[0];
}

INLINE void score_keys(const attention *a, const block *b, range chunks, const int size) {
    const int room = padded(size);
    for (int64_t r = 0; r < b->heads * b->rows; r++) {
        const int64_t head = head_of(b, r), token = token_of(b, r);
        float *vector = b->vectors + r * room;
        memset(vector + size, 0, (room - size) * sizeof *vector);
        memcpy(vector, row_of(&a->queries, head, token), size * sizeof *vector);
        for (int d = 0; d < room; d += LANES) store(vector + d, load(vector + d) * a->scale);
        b->queries[r] = (query){.peaks = splat(a->sinks ? a->sinks[head] : -INFINITY),
                                .slope = a->max_bias > 0 ? alibi_slope(a, head) : 1,
                                .mask = (const void *)(a->mask + token * a->mask_stride)};
    }
    for (int64_t c = chunks.first; c < chunks.end; c++)
        for (int64_t h = 0; h < b->heads; h++) {
            uint16_t keys[CHUNK * MAX_HEAD] __attribute__((aligned(64)));
            const int64_t cell = b->first_cell + c * CHUNK, first = h * b->rows, end = first + b->rows;
            float *scores = scores_of(b, c);
            copy_chunk(a, a->keys, b->first_head + h, cell, keys, size);
            for (int64_t r = first; r < end; r += SHARERS)
                UNROLL for (int n = SHARERS; n > 0; n--) if (n == smaller(SHARERS, end - r))
                    score_chunk(keys, b->vectors + r * room, scores + r * CHUNK, room, n);
            for (int64_t r = first; r < end; r++) mask_chunk(b->queries + r, cell, scores + r * CHUNK, a->soft_cap);
        }
}

static void weigh(const block *b, range chunks) {
    const int64_t rows = b->heads * b->rows;
    for (int64_t r = 0; r < rows; r++) {
        vf peaks = splat(-INFINITY);
        for (int i = 0; i < b->threads; i++) peaks = maximum(peaks, query_of(b, i, r)->peaks);
        b->queries[r].peak = highest_lane(peaks);
    }
    for (int64_t c = chunks.first; c < chunks.end; c++)
        for (int64_t r = 0; r < rows; r++) weigh_chunk(b->queries + r, scores_of(b, c) + r * CHUNK);
}

static float per_total(const attention *a, const block *b, int64_t row) {
    int64_t count = a->sinks ? count_of(weight_of(splat(a->sinks[head_of(b, row)]), b->queries[row].peak))[0] : 0;
    for (int thread = 0; thread < b->threads; thread++)
        for (int i = 0; i < LANES; i++) count += query_of(b, thread, row)->counts[i];
    return count ? 0x1p28f / (float)count : 0;
}

// Computes elements `start` to `start + size` of the results of the queries in `rows`.
INLINE void add_values(const attention *a, const block *b, range rows, int64_t start, const int size) {
    const int room = padded(size);
    const int64_t first_head = rows.first / b->rows;
    const by_head part = {a->values.data + 2 * start, a->values.row_stride, a->values.head_stride};
    memset(b->vectors + rows.first * room, 0, (rows.end - rows.first) * room * sizeof(float));
    for (int64_t c = 0; c < chunks_of(b); c++)
        for (int64_t h = first_head; h * b->rows < rows.end; h++) {
            uint16_t values[CHUNK * MAX_HEAD] __attribute__((aligned(64)));
            const int64_t first = larger(h * b->rows, rows.first), end = smaller((h + 1) * b->rows, rows.end);
            copy_chunk(a, part, b->first_head + h, b->first_cell + c * CHUNK, values, size);
            for (int64_t r = first; r < end; r += SHARERS)
                UNROLL for (int n = SHARERS; n > 0; n--) if (n == smaller(SHARERS, end - r))
                    add_chunk(values, scores_of(b, c) + r * CHUNK, b->vectors + r * room, room, n);
        }
    for (int64_t r = rows.first; r < rows.end; r++) {
        float *out = a->out + (token_of(b, r) * a->query_heads + head_of(b, r)) * a->value_size + start;
        const float factor = per_total(a, b, r);
        for (int d = 0; d < size; d += LANES) store_some(out + d, load(b->vectors + r * room + d) * factor, size - d);
    }
}

// The two commonest sizes of a head have code of their own.
#define BY_SIZE(size, step, ...) \
    ((size) == 64 ? step(__VA_ARGS__, 64) : (size) == 128 ? step(__VA_ARGS__, 128) : step(__VA_ARGS__, size))

// Threads that share a block split its cells for the scores and the softmax. For the values, whose sums must go in
// order, they split the queries, and then each value into slices until every thread has some.
static void run_block(const attention *a, const block *b, team *t) {
    const range chunks = part_of(chunks_of(b), b->thread, b->threads);
    BY_SIZE(a->key_size, score_keys, a, b, chunks);
    if (b->threads > 1) team_barrier(t, b->threads);
    weigh(b, chunks);
    if (b->threads > 1) team_barrier(t, b->threads);

    const int64_t rows = b->heads * b->rows, grains = padded(a->value_size) / GRAIN;
    const int64_t slices = smaller(pieces(b->threads, rows), grains);
    const int64_t slice = b->thread % slices, groups = pieces(b->threads - slice, slices);
    const range own = part_of(rows, b->thread / slices, groups), sliced = part_of(grains, slice, slices);
    const int64_t start = sliced.first * GRAIN, size = smaller(sliced.end * GRAIN, a->value_size) - start;
    if (own.first < own.end) BY_SIZE(size, add_values, a, b, own, start);
}

void attention_run(const attention *a, team *t, int thread, int threads) {
    uint8_t *scratch = team_scratch(t), *scores = scratch + threads * own_bytes(a);
    block b = {.sharing = sharing(a), .queries = (query *)(scratch + thread * own_bytes(a)), .own_bytes = own_bytes(a)};
    b.vectors = (float *)(b.queries + most_rows(a));

    // If the cache's heads are too few to keep the threads evenly busy, all work on one block.
    if (a->cache_heads % threads && a->cache_heads < 4 * threads && all_rows(a) <= SHARED_ROWS) {
        b.tokens = a->tokens, b.heads = a->cache_heads, b.rows = b.tokens * b.sharing;
        b.scores = (float *)scores, b.thread = thread, b.threads = threads;
        find_cells(a, &b);
        if (b.end_cell - b.first_cell >= SHARED_CELLS) {
            run_block(a, &b, t);
            return;
        }
    }

    // As many tokens as fit in a block and leave one for each thread; then neighbouring heads, which are
    // neighbours in memory too.
    const int64_t wanted = larger(pieces(a->tokens, own_rows(a) / b.sharing), pieces(threads, a->cache_heads));
    const int64_t token_blocks = smaller(wanted, a->tokens), tokens = pieces(a->tokens, token_blocks);
    const int64_t heads = larger(1, smaller(OWN_ROWS / (tokens * b.sharing), a->cache_heads / threads));
    b.scores = (float *)(scores + thread * score_bytes(a, own_rows(a))), b.thread = 0, b.threads = 1;
    share work = {
        .team = t, .items = token_blocks * pieces(a->cache_heads, heads), .thread = thread, .threads = threads};
    while (next_items(&work))
        for (int64_t item = work.next; item < work.end; item++) {
            const range own = part_of(a->tokens, item % token_blocks, token_blocks);
            b.first_token = own.first, b.tokens = own.end - own.first, b.rows = b.tokens * b.sharing;
            b.first_head = item / token_blocks * heads, b.heads = smaller(heads, a->cache_heads - b.first_head);
            find_cells(a, &b);
            run_block(a, &b, t);
        }
}
