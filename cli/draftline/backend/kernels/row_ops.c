// Computes the small operations between products. A row is a whole number of vectors.
#include "row_ops.h"

#include <math.h>

#define EACH_VECTOR(result) \
    for (int i = 0; i < count; i += LANES) store(out + i, result)

static void normalize(const float *x, float *out, int count, float epsilon) {
    vf squares[4] = {0};
    for (int i = 0; i < count; i += LANES) squares[0] = multiply_add(load(x + i), load(x + i), squares[0]);
    const float factor = 1 / sqrtf(sum_each(squares)[0] / count + epsilon);
    EACH_VECTOR(load(x + i) * factor);
}

static void rotate(const row_op *op, const float *x, const float *turns, float *out) {
    const int half = op->rotated / 2;
    for (int i = 0; i < half && op->by_halves; i += LANES) {
        const vf a = load(x + i), b = load(x + half + i), cosine = load(turns + i), sine = load(turns + half + i);
        store(out + i, multiply_add(a, cosine, -b * sine));
        store(out + half + i, multiply_add(b, cosine, a * sine));
    }
    for (int i = 0; i < op->rotated && !op->by_halves; i += LANES) {
        const pair_lanes both = (pair_lanes)load(turns + i), numbers = (pair_lanes)load(x + i);
        const vf cosines = (vf)(both << 32 | (both & UINT32_MAX));
        const vf sines = (vf)((both >> 32 << 32 | both >> 32) ^ 0x80000000);
        store(out + i, multiply_add((vf)numbers, cosines, (vf)(numbers << 32 | numbers >> 32) * sines));
    }
    for (int i = op->rotated; i < op->row; i += LANES) store(out + i, load(x + i));
}

INLINE vf sigmoid(vf x) {
    const vf decay = power_of_two(magnitude(x) * -LOG2_E);
    return choose(x < 0, decay, splat(1)) / (1 + decay);
}

INLINE vf silu(vf x) { return x * sigmoid(x); }
// GELU's usual approximation by tanh (Hendrycks and Gimpel, arXiv 1606.08415), written as a sigmoid.
INLINE vf gelu(vf x) { return x * sigmoid(x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f))); }

// `column` counts within the token, and `a` and `b` point to `count` numbers of one row.
static void run_on_row(const row_op *op, const uintptr_t regions[REGIONS], int64_t token, int column, int count,
                       const float *a, const float *b) {
    void *start = address_of(&op->out, regions, op->cells ? op->cells[token] : token);
    float *out = (float *)start + column;
    switch (op->kind) {
    case ADD: EACH_VECTOR(load(a + i) + load(b + i)); break;
    case MULTIPLY: EACH_VECTOR(load(a + i) * load(b + i)); break;
    case WEIGH: EACH_VECTOR(load(a + i) * b[0]); break;
    case SCALE: EACH_VECTOR(load(a + i) * op->number); break;
    case SWIGLU: EACH_VECTOR(silu(load(a + i)) * load(b + i)); break;
    case GEGLU: EACH_VECTOR(gelu(load(a + i)) * load(b + i)); break;
    case NORMALIZE: normalize(a, out, count, op->number); break;
    case ROTATE: rotate(op, a, b, out); break;
    case STORE:
        for (int i = 0; i < count; i += LANES) store_f16((uint16_t *)start + column + i, load(a + i));
        break;
    case PREPARE: {
        matrix m = *op->prepared;
        m.prepared = start;
        for (int i = 0; i < count; i += SPAN) m.format->method->prepare(&m, token, (column + i) / SPAN, a + i);
    }
    }
}

void run_row_ops(const row_op *op, const uintptr_t regions[REGIONS], int64_t token, int first, int end) {
    for (; op; op = op->next) {
        const int last = smaller(end, op->width);
        for (int column = first, row = first / op->row, count; column < last; column += count, row++) {
            const int offset = column - row * op->row;
            const float *in[2] = {0};
            for (int i = 0; i < 2 && op->in[i].at; i++) {
                const uint8_t *start = address_of(op->in[i].at, regions, token);
                in[i] = (const float *)(start + row * op->in[i].row_stride) + (i && op->kind == WEIGH ? 0 : offset);
            }
            run_on_row(op, regions, token, column, count = smaller(op->row - offset, last - column), in[0], in[1]);
        }
    }
}
