// Computes attention's scores, softmax and weighted sum of values, for one segment of the KV cache.
//
// A chunk of keys or values is converted to floats once, for all the queries of a block. Keys are transposed on the
// way, so that both steps are the same small matrix product, with no sums across lanes.
#include "attention_segment.h"

#include <math.h>

enum {
    ROWS = LANES == 8 ? 3 : 6, // queries whose sums the registers have room for
    ACROSS = 4,                // vectors of sums for each of them
    Q8_0_NUMBERS = 32,
    Q8_0_BYTES = 34,
};

// The cache lines that are still to be prefetched. The loops below each ask for a few, so that memory is never idle.
typedef struct {
    const uintptr_t *next, *end;
} queue;

INLINE void ask(queue *q, const int lines) {
    UP_TO(i, lines, 2) if (q->next < q->end) prefetch_far(*q->next++);
}

// Lists a chunk's lines in the order of their addresses, which memory serves fastest.
static queue lines_of(const block *b, const by_head *cache, int64_t size, int64_t cell, destination to) {
    const int64_t end = smaller(cell + CHUNK, b->g->cells), bytes = cache->quantized ? size * 17 / 16 : 2 * size;
    uintptr_t *out = b->wanted;
    for (; cell < end && to.heads; cell++) {
        const uintptr_t start = (uintptr_t)row_of(cache, to.first_head, b->g->cell_rows[cell]);
        for (uintptr_t at = start & -64; at < start + to.heads * bytes; at += 64) *out++ = at;
    }
    return (queue){b->wanted, out};
}

// Loads a row's numbers from `d` on, and zeros beyond its end.
INLINE vf load_numbers(const uint8_t *row, int d, int size, const bool quantized) {
    if (quantized) {
        const uint8_t *piece = row + d / Q8_0_NUMBERS * Q8_0_BYTES;
        return to_float((vi)(load_bytes(piece + 2 + d % Q8_0_NUMBERS) << 24) >> 24) * load_f16(piece)[0];
    }
    if (d + LANES <= size) return load_f16(row + 2 * d);
    uint16_t last[LANES] = {0};
    if (d < size) memcpy(last, row + 2 * d, 2 * (size - d));
    return load_f16(last);
}

// The panel becomes [number][cell]. A head's rows lie a power of two apart, where L1 holds only about eight of them, so
// they are copied together first.
INLINE void convert_keys(const block *b, const by_head keys, const int32_t *rows, int cells, queue *q, const int size) {
    uint16_t copy[LANES * MAX_HEAD] __attribute__((aligned(64)));
    const int room = padded(size);
    for (float *panel = b->panel; cells; cells -= LANES, rows += LANES, panel += LANES) {
        for (int j = 0; j < LANES; j++) {
            const uint8_t *row = row_of(&keys, 0, rows[j]);
            ask(q, 1);
            if (!keys.quantized && size % (2 * LANES) == 0)
                for (int d = 0; d < size; d += 2 * LANES) store(copy + j * room + d, load(row + 2 * d));
            else
                for (int d = 0; d < room; d += LANES) store_f16(copy + j * room + d, load_numbers(row, d, size, keys.quantized));
        }
        for (int d = 0; d < size; d += 8) {
            vu pairs[4];
            ask(q, 1);
            load_columns((const uint8_t *)(copy + d), 2 * room, pairs);
            EACH(i, 4) {
                vf two[2];
                split_f16(pairs[i], two);
                EACH(half, 2) store(panel + (d + 2 * i + half) * CHUNK, two[half]);
            }
        }
    }
}

// The panel becomes [cell][number].
INLINE void convert_values(const block *b, const by_head values, const int32_t *rows, int cells, queue *q,
                           const int size) {
    const int room = padded(size);
    for (float *panel = b->panel; cells--; panel += room) {
        const uint8_t *row = row_of(&values, 0, *rows++);
        ask(q, 1);
        if (values.quantized)
            for (int d = 0; d < room; d += LANES) store(panel + d, load_numbers(row, d, size, true));
        else
            UNROLL_SOME for (int d = 0; d < room; d += LANES) store(panel + d, load_numbers(row, d, size, false));
    }
}

// Floats in rows. `stride` counts floats.
typedef struct {
    float *data;
    int64_t stride;
} table;

INLINE table from(table t, int64_t row, int64_t column) { return (table){t.data + row * t.stride + column, t.stride}; }

INLINE void multiply_some(table left, table right, table out, int depth, bool adds, queue *q, const int rows,
                          const int vectors) {
    vf sums[ROWS][ACROSS] = {0};
    if (adds) UP_TO(r, rows, ROWS) UP_TO(v, vectors, ACROSS) sums[r][v] = load(from(out, r, v * LANES).data);
    DO_NOT_UNROLL for (int i = 0; i < depth; i++, right.data += right.stride) {
        ask(q, 1);
        vf factors[ROWS] = {0};
        UP_TO(r, rows, ROWS) factors[r] = splat(left.data[r * left.stride + i]);
        UP_TO(v, vectors, ACROSS) {
            const vf numbers = load(right.data + v * LANES);
            UP_TO(r, rows, ROWS) sums[r][v] = multiply_add(factors[r], numbers, sums[r][v]);
        }
    }
    UP_TO(r, rows, ROWS) UP_TO(v, vectors, ACROSS) store(from(out, r, v * LANES).data, sums[r][v]);
}

// out = left x right, or with `adds`, out += left x right. Each result takes its `depth` terms in order.
static void multiply(table left, table right, table out, int rows, int depth, int columns, bool adds, queue *wanted) {
    queue q = *wanted;
    for (int c = 0, vectors; c < columns; c += vectors * LANES) {
        vectors = columns - c >= ACROSS * LANES ? ACROSS : 1;
        for (int r = 0, count; r < rows; r += count) {
            count = rows - r > 2 * ROWS ? ROWS : rows - r > ROWS ? (rows - r) / 2 : rows - r;
            UNROLL for (int n = ROWS; n > 0; n--) {
                if (n != count) continue;
                if (vectors == ACROSS)
                    multiply_some(from(left, r, 0), from(right, 0, c), from(out, r, c), depth, adds, &q, n, ACROSS);
                else
                    multiply_some(from(left, r, 0), from(right, 0, c), from(out, r, c), depth, adds, &q, n, 1);
            }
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

// The two commonest sizes of a head have code of their own.
#define BY_SIZE(size, step, ...) \
    ((size) == 64 ? step(__VA_ARGS__, 64) : (size) == 128 ? step(__VA_ARGS__, 128) : step(__VA_ARGS__, size))

INLINE by_head one_head(by_head cache, int64_t head) { return cache.data += head * cache.head_stride, cache; }

void attend_segment(const block *b, int64_t segment, destination next, float *partials) {
    const attention *a = b->a;
    const group *g = b->g;
    const int first = g->starts[segment], end = g->starts[segment + 1], room = padded(a->value_size);
    const table queries = {b->queries, padded(a->key_size)}, scores = {b->scores, g->longest};
    const table sums = {partials, partial_size(a)};
    const destination here = {segment, b->first_head, b->heads};

    for (int cell = first; cell < end; cell += CHUNK) {
        const int cells = smaller(CHUNK, end - cell);
        queue q = cell + CHUNK < end ? lines_of(b, &a->keys, a->key_size, cell + CHUNK, here)
                                     : lines_of(b, &a->values, a->value_size, first, here);
        for (int64_t h = 0; h < b->heads; h++) {
            BY_SIZE(a->key_size, convert_keys, b, one_head(a->keys, b->first_head + h), g->cell_rows + cell, cells, &q);
            multiply(from(queries, h * b->rows, 0), (table){b->panel, CHUNK}, from(scores, h * b->rows, cell - first),
                     b->rows, a->key_size, cells, false, &q);
        }
    }
    for (int query = 0; query < b->heads * b->rows; query++)
        weigh(from(scores, query, 0).data, g->mask + token_of(b, query) * g->cells + first, end - first,
              a->max_bias > 0 ? alibi_slope(a, head_of(b, query)) : 1, a->soft_cap, from(sums, query, room).data);
    for (int cell = first; cell < end; cell += CHUNK) {
        const int cells = smaller(CHUNK, end - cell);
        queue q = cell + CHUNK < end ? lines_of(b, &a->values, a->value_size, cell + CHUNK, here)
                                     : lines_of(b, &a->keys, a->key_size, g->starts[next.segment], next);
        for (int64_t h = 0; h < b->heads; h++) {
            BY_SIZE(a->value_size, convert_values, b, one_head(a->values, b->first_head + h), g->cell_rows + cell, cells, &q);
            multiply(from(scores, h * b->rows, cell - first), (table){b->panel, room}, from(sums, h * b->rows, 0), b->rows,
                     cells, room, cell > first, &q);
        }
    }
}
