// Computes attention's scores, softmax and weighted sum of values, for one segment of the KV cache.
//
// A chunk of keys is transposed once for all the queries of a block. Then both steps are the same small matrix product,
// with no sums across lanes.
#include "attention_segment.h"

#include <math.h>

enum {
    ROWS = 6,                     // queries that share one load of a key or value
    SUMS = LANES == 8 ? 12 : 24,  // vectors that the registers have room for
    ACROSS = CHUNK / LANES,       // the most of those for one query
    Q8_0_NUMBERS = 32,
    Q8_0_BYTES = 34,
};

// What is still to be prefetched. The loops below each ask for a little, so that memory is never idle.
typedef struct {
    const uintptr_t *next, *end;
} queue;

INLINE void ask(queue *q) {
    if (q->next < q->end) prefetch_bytes(*q->next++, WANTED_BYTES);
}

// Lists a chunk in the order of its addresses, which memory serves fastest.
static queue queue_of(const block *b, const by_head *cache, int64_t size, int64_t cell, destination to) {
    const int64_t end = smaller(cell + CHUNK, b->g->cells);
    const size_t bytes = to.heads * (cache->quantized ? size / Q8_0_NUMBERS * Q8_0_BYTES : 2 * size);
    uintptr_t *out = b->wanted;
    for (; cell < end && bytes; cell++) {
        const uintptr_t start = (uintptr_t)row_of(cache, to.first_head, b->g->cell_rows[cell]);
        for (uintptr_t at = start & -64; at < start + bytes; at += WANTED_BYTES) *out++ = at;
    }
    return (queue){b->wanted, out};
}

INLINE void decode_q8_0(const uint8_t *row, int size, uint16_t *out) {
    for (int d = 0; d < size; d += Q8_0_NUMBERS, row += Q8_0_BYTES)
        EACH(v, Q8_0_NUMBERS / LANES)
            store_f16(out + d + v * LANES, to_float(load_signed_bytes(row + 2 + v * LANES)) * load_f16(row)[0]);
}

// Finds a head's rows for some cells, as F16s in whole vectors. They are copied if the cache does not have them so, or
// if `copies` says to.
INLINE void find_rows(const block *b, const by_head *cache, int64_t head, int cell, int cells, bool copies,
                      const uint16_t **rows, const int size) {
    const by_head one = {row_of(cache, head, 0), cache->row_stride, 0, cache->quantized};
    const int32_t *listed = b->g->cell_rows + cell;
    const int room = in_vectors(size);
    uint16_t *copy = b->copies;
    for (int i = 0; i < cells; i++) rows[i] = (const uint16_t *)row_of(&one, 0, listed[i]);
    for (int i = 0; i < cells && (one.quantized || copies || size < room); rows[i++] = copy, copy += room) {
        if (size < room) memset(copy + size, 0, (room - size) * sizeof *copy);
        if (one.quantized)
            decode_q8_0((const uint8_t *)rows[i], size, copy);
        else
            memcpy(copy, rows[i], size * sizeof *copy);
    }
}

// Makes the panel [number][cell]. Three interleavings transpose the 8 x 8 F16s in each 16 bytes of eight vectors.
INLINE void transpose_keys(const uint16_t *const *rows, int cells, uint16_t *panel, queue *q, const int size) {
    for (int cell = 0; cell < cells; cell += 8)
        DO_NOT_UNROLL for (int d = 0; d < size; d += 2 * LANES) {
            vu x[4][8];
            EACH(i, 2) ask(q);
            EACH(i, 8) x[0][i] = (vu)load(rows[cell + i] + d);
            EACH(turn, 3) EACH(i, 4) interleave(x[turn][i], x[turn][i + 4], x[turn + 1] + 2 * i);
            EACH(i, 8) store_apart(panel + (d + i) * CHUNK + cell, 8 * CHUNK * sizeof *panel, x[3][i]);
        }
}

// Floats in rows. `stride` counts floats.
typedef struct {
    float *data;
    int64_t stride;
} table;

INLINE table from(table t, int64_t row, int64_t column) { return (table){t.data + row * t.stride + column, t.stride}; }

// out = left x right, or with `adds`, out += left x right. Each result takes its `depth` terms in order.
typedef struct {
    table left, out;
    const uint16_t *const *right; // rows of F16s
    int rows, depth, columns;
    bool adds;
} small_product;

INLINE void multiply_some(const small_product *p, int row, int column, queue *q, const int rows, const int vectors) {
    const table left = from(p->left, row, 0), out = from(p->out, row, column);
    vf sums[ROWS][ACROSS] = {0};
    if (p->adds) UP_TO(r, rows, ROWS) UP_TO(v, vectors, ACROSS) sums[r][v] = load(from(out, r, v * LANES).data);
    DO_NOT_UNROLL for (int i = 0; i < p->depth; i++) {
        vf numbers[ACROSS] = {0};
        ask(q);
        UP_TO(v, vectors, ACROSS) numbers[v] = load_f16(p->right[i] + column + v * LANES);
        UP_TO(r, rows, ROWS) UP_TO(v, vectors, ACROSS)
            sums[r][v] = multiply_add(splat(left.data[r * left.stride + i]), numbers[v], sums[r][v]);
    }
    UP_TO(r, rows, ROWS) UP_TO(v, vectors, ACROSS) store(from(out, r, v * LANES).data, sums[r][v]);
}

static void multiply(const small_product *given, queue *wanted) {
    const small_product p = *given;
    queue q = *wanted;
    for (int row = 0, count; row < p.rows; row += count) {
        const int left = p.rows - row;
        count = left > 2 * ROWS ? ROWS : left > ROWS ? left / 2 : left;
        UNROLL for (int n = ROWS; n > 0; n--) {
            const int vectors = n * ACROSS <= SUMS ? ACROSS : ACROSS / 2;
            if (n != count) continue;
            int column = 0;
            for (; column + vectors * LANES <= p.columns; column += vectors * LANES)
                multiply_some(&p, row, column, &q, n, vectors);
            for (; column < p.columns; column += GRAIN) multiply_some(&p, row, column, &q, n, GRAIN / LANES);
        }
    }
    *wanted = q;
}

// cap * tanh(x / cap), for scores that are scaled by LOG2_E.
INLINE vf capped(vf x, float cap) {
    const vf decay = power_of_two(magnitude(x) * (-2 / cap));
    return (vf)((vi)(cap * LOG2_E * (1 - decay) / (1 + decay)) | ((vi)x & INT32_MIN));
}

// As in Press et al., arXiv 2108.12409. Heads beyond a power of two get the slopes between the others'.
static float alibi_slope(const attention *a, int64_t head) {
    const int64_t whole = (int64_t)1 << (63 - __builtin_clzll(a->query_heads));
    const float steps = head < whole ? head + 1 : head - whole + 0.5f;
    return power_of_two(splat(-a->max_bias * steps / whole))[0];
}

// Turns a query's scores into softmax weights of at most 1.
INLINE void weigh(float *scores, const uint16_t *mask, int cells, float slope, float soft_cap, float *ending) {
    vf peaks = splat(-INFINITY);
    for (int i = 0; i < cells; i += LANES) {
        const vf score = soft_cap ? capped(load(scores + i), soft_cap) : load(scores + i);
        const vf masked = multiply_add(load_f16(mask + i), splat(slope * LOG2_E), score);
        store(scores + i, masked);
        peaks = maximum(peaks, masked);
    }
    const float peak = highest_lane(peaks);
    vi counts = {0};
    for (int i = 0; i < cells; i += LANES) {
        const vf weights = power_of_two(load(scores + i) - peak);
        store(scores + i, weights);
        counts += round_to_int(weights * 0x1p23f);
    }
    memset(ending, 0, GRAIN * sizeof *ending);
    ending[TOTAL] = sum_lanes(counts) * 0x1p-23f, ending[PEAK] = peak;
}

INLINE void score_chunk(const block *b, int cell, int cells, table scores, queue *q, const int size) {
    const uint16_t *rows[CHUNK], *numbers[MAX_HEAD];
    for (int d = 0; d < size; d++) numbers[d] = b->panel + d * CHUNK;
    for (int64_t h = 0; h < b->heads; h++) {
        const table queries = from((table){b->queries, padded(size)}, h * b->rows, 0);
        find_rows(b, &b->a->keys, b->first_head + h, cell, cells, false, rows, size);
        transpose_keys(rows, cells, b->panel, q, size);
        multiply(&(small_product){queries, from(scores, h * b->rows, 0), numbers, b->rows, size, cells, false}, q);
    }
}

// A head's rows lie a power of two apart, where L1 holds only about eight of them. So many queries get a copy.
INLINE void add_chunk(const block *b, int cell, int cells, table weights, table sums, bool adds, queue *q,
                      const int size) {
    const uint16_t *rows[CHUNK];
    for (int64_t h = 0, row = 0; h < b->heads; h++, row += b->rows) {
        find_rows(b, &b->a->values, b->first_head + h, cell, cells, b->rows > 2 * ROWS, rows, size);
        const small_product p = {from(weights, row, 0), from(sums, row, 0), rows, b->rows, cells, padded(size), adds};
        multiply(&p, q);
    }
}

// The two commonest sizes of a head have code of their own.
#define BY_SIZE(size, step, ...) \
    ((size) == 64 ? step(__VA_ARGS__, 64) : (size) == 128 ? step(__VA_ARGS__, 128) : step(__VA_ARGS__, size))

void attend_segment(const block *b, int64_t segment, destination next, float *partials) {
    const attention *a = b->a;
    const group *g = b->g;
    const int first = g->starts[segment], end = g->starts[segment + 1];
    const table scores = {b->scores, g->longest}, sums = {partials, partial_size(a)};
    const destination here = {segment, b->first_head, b->heads};
    for (int cell = first; cell < end; cell += CHUNK) {
        queue q = cell + CHUNK < end ? queue_of(b, &a->keys, a->key_size, cell + CHUNK, here)
                                     : queue_of(b, &a->values, a->value_size, first, here);
        BY_SIZE(a->key_size, score_chunk, b, cell, smaller(CHUNK, end - cell), from(scores, 0, cell - first), &q);
    }
    for (int query = 0; query < b->heads * b->rows; query++)
        weigh(from(scores, query, 0).data, g->mask + token_of(b, query) * g->cells + first, end - first,
              a->max_bias > 0 ? alibi_slope(a, head_of(b, query)) : 1, a->soft_cap,
              from(sums, query, padded(a->value_size)).data);
    for (int cell = first; cell < end; cell += CHUNK) {
        queue q = cell + CHUNK < end ? queue_of(b, &a->values, a->value_size, cell + CHUNK, here)
                                     : queue_of(b, &a->keys, a->key_size, g->starts[next.segment], next);
        BY_SIZE(a->value_size, add_chunk, b, cell, smaller(CHUNK, end - cell), from(scores, 0, cell - first), sums,
                cell > first, &q);
    }
}
