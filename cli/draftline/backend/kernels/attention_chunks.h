// Computes attention's scores, softmax and weighted sum of values, for one chunk of the KV cache at a time.
#pragma once

#include <math.h>

#include "kernels.h"
#include "simd.h"

enum {
    CHUNK = LANES > 8 ? LANES : 8, // cells handled together; see copy_chunk
    SHARERS = 3,                   // queries that share one load of a key or value
    SLICE = 4,                     // vectors of a value that stay in registers
    GRAIN = 16,                    // keys and values are padded with zeros to a multiple of this
    MAX_HEAD = 1024,
};

#define LOG2_E 1.44269504f

typedef int64_t vl __attribute__((vector_size(8 * LANES)));

typedef struct {
    vf peaks;  // the highest score in each lane
    vl counts; // the softmax's total, in units of 2^-28
    float peak, slope;
    const uint16_t *mask;
} query;

INLINE int padded(int64_t size) { return pieces(size, GRAIN) * GRAIN; }

INLINE const uint8_t *row_of(const by_head *h, int64_t head, int64_t row) {
    return h->data + head * h->head_stride + row * h->row_stride;
}

// In the cache, a head's rows lie a power of two apart, so L1 holds only about eight of them at once.
INLINE void copy_chunk(const attention *a, by_head cache, int64_t head, int64_t cell, uint16_t *out, const int size) {
    const int32_t *listed = a->cell_rows;
    for (int j = 0; j < CHUNK; j++, out += padded(size)) {
        const uint8_t *row = row_of(&cache, head, listed ? larger(listed[cell + j], 0) : cell + j);
        const int64_t later = smaller(cell + j + CHUNK, a->cells - 1);
        const uint8_t *ahead = row_of(&cache, head, listed ? larger(listed[later], 0) : later);
        for (int at = 0; at < 2 * size; at += 64) prefetch((uintptr_t)ahead + at);
        int d = 0;
        for (; d + 2 * LANES <= size; d += 2 * LANES) store(out + d, load(row + 2 * d));
        for (; d + GRAIN <= size; d += GRAIN) memcpy(out + d, row + 2 * d, 2 * GRAIN);
        if (d < size) memcpy(memset(out + d, 0, 2 * GRAIN), row + 2 * d, 2 * (size - d));
    }
}

INLINE void score_chunk(const uint16_t *keys, const float *vectors, float *scores, const int size, const int rows) {
    DO_NOT_UNROLL for (int cell = 0; cell < CHUNK; cell += 4, keys += 4 * size) {
        vf dots[SHARERS][4] = {0};
        DO_NOT_UNROLL for (int d = 0; d < size; d += LANES) {
            vf parts[SHARERS] = {0};
            UP_TO(r, rows, SHARERS) {
                parts[r] = load(vectors + r * size + d);
                KEEP_IN_REGISTER(parts[r]);
            }
            UNROLL for (int j = 0; j < 4; j++) {
                vf key = load_f16(keys + j * size + d);
                UP_TO(r, rows, SHARERS) dots[r][j] = multiply_add(parts[r], key, dots[r][j]);
            }
        }
        UP_TO(r, rows, SHARERS) {
            quad four = sum_each(dots[r]);
            memcpy(scores + r * CHUNK + cell, &four, sizeof four);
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

// cap * tanh(x / cap)
INLINE vf capped(vf x, float cap) {
    vf decay = power_of_two(magnitude(x) * (-2 * LOG2_E / cap));
    return (vf)((vi)(cap * (1 - decay) / (1 + decay)) | ((vi)x & INT32_MIN));
}

INLINE void mask_chunk(query *q, int64_t cell, float *scores, float soft_cap) {
    UNROLL for (int i = 0; i < CHUNK; i += LANES) {
        vf bias = load_f16(q->mask + cell + i), score = load(scores + i);
        if (soft_cap) score = capped(score, soft_cap);
        score = choose(bias == -INFINITY, bias, multiply_add(bias, splat(q->slope), score));
        store(scores + i, score);
        q->peaks = maximum(q->peaks, score);
    }
}

INLINE vf weight_of(vf score, float peak) { return power_of_two((score - peak) * LOG2_E); }
INLINE vu count_of(vf weight) { return (vu)round_to_int(weight * 0x1p28f); }

// Turns scores into softmax weights of at most 1, and adds them to the query's fixed-point total.
INLINE void weigh_chunk(query *q, float *scores) {
    vu count = {0};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) {
        vf weights = weight_of(load(scores + i), q->peak);
        store(scores + i, weights);
        count += count_of(weights);
    }
    q->counts += __builtin_convertvector(count, vl);
}

INLINE void add_slice(const uint16_t *values, const float *weights, float *sums, const int size, const int rows,
                      const int vectors) {
    vf total[SHARERS][SLICE] = {0};
    UP_TO(r, rows, SHARERS) UP_TO(v, vectors, SLICE) total[r][v] = load(sums + r * size + v * LANES);
    DO_NOT_UNROLL for (int j = 0; j < CHUNK; j++)
        UP_TO(v, vectors, SLICE) {
            vf value = load_f16(values + j * size + v * LANES);
            UP_TO(r, rows, SHARERS) total[r][v] = multiply_add(splat(weights[r * CHUNK + j]), value, total[r][v]);
        }
    UP_TO(r, rows, SHARERS) UP_TO(v, vectors, SLICE) store(sums + r * size + v * LANES, total[r][v]);
}

INLINE void add_chunk(const uint16_t *values, const float *weights, float *sums, const int size, const int rows) {
    int d = 0;
    DO_NOT_UNROLL for (; d + SLICE * LANES <= size; d += SLICE * LANES)
        add_slice(values + d, weights, sums + d, size, rows, SLICE);
    DO_NOT_UNROLL for (; d < size; d += GRAIN) add_slice(values + d, weights, sums + d, size, rows, GRAIN / LANES);
}
