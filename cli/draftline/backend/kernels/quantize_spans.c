// Quantizes activations to bytes for spans.c.
#include "spans.h"

#if HAS_SPAN_LOOP

enum { SPAN_VECTORS = SPAN / LANES };

// Adds up each run of a span.
INLINE void sum_runs(const vf x[SPAN_VECTORS], float *sums, const int runs) {
    const int each = SPAN_VECTORS / runs;
    for (int run = 0; run < runs; run += 4) {
        vf parts[4] = {0};
        EACH(i, 4) UP_TO(v, each, 4) parts[i] += x[(run + i) * each + v];
        const quad four = sum_each(parts);
        memcpy(sums + run, &four, sizeof four);
    }
}

// With VNNI, a run's whole dot product must fit in 16 bits. That calls for a coarser step only if the run's values are
// on average over half the span's largest, which is rare.
INLINE float finest_step(const float *x, const coding c) {
    const int runs = BLOCKS * c.runs;
    vf sizes[SPAN_VECTORS], peaks = splat(1e-25f);
    for (int v = 0; v < SPAN_VECTORS; v++) peaks = maximum(peaks, sizes[v] = magnitude(load(x + v * LANES)));
    const float step = highest_lane(peaks) / (suits_winograd(c) ? ODD_OFFSET : INT8_MAX);
    if (!HAS_VNNI) return step;
    float sums[2 * BLOCKS] = {0};
    sum_runs(sizes, sums, runs);
    const int limit = INT16_MAX / (c.zero ? c.zero : c.top) - SPAN / runs;
    const float for_sums = highest_lane(maximum(load(sums), load(sums + 2 * BLOCKS - LANES))) / limit;
    return step > for_sums ? step : for_sums;
}

INLINE void offset_for_winograd(activation_span *out) {
    const vi even = lane_numbers() % 2 == 0;
    const byte_lanes offsets = (byte_lanes)((even & same_bytes(EVEN_OFFSET)) | (~even & same_bytes(ODD_OFFSET)));
    for (int at = 0; at < SPAN; at += 4 * LANES) {
        const pair_lanes both = (pair_lanes)((byte_lanes)load(out->values + at) + offsets);
        const vi products = dot_add((vi){0}, (vu)(both >> 32), (vi)both); // in the even lanes
        store(out->values + at, (vf)both);
        EACH(b, LANES / 8) {
            const int32_t sum = products[8 * b] + products[8 * b + 2] + products[8 * b + 4] + products[8 * b + 6];
            out->starts[at / BLOCK + b] = BLOCK / 2 * EVEN_OFFSET * ODD_OFFSET - sum;
        }
    }
}

INLINE void prepare(const matrix *m, int64_t token, int64_t span, const float *x, const coding c) {
    activation_span *out = (activation_span *)m->prepared + span * m->tokens + token;
    const float per_step = 1 / (out->scale = finest_step(x, c));
    vf whole[SPAN_VECTORS], first_pairs[SPAN_VECTORS];
    for (int v = 0; v < SPAN_VECTORS; v++) {
        const vi values = round_to_int(load(x + v * LANES) * per_step);
        store_bytes(out->values + v * LANES, values);
        whole[v] = to_float(values), first_pairs[v] = to_float(values & (lane_numbers() % 4 < 2));
    }
    float sums[2 * BLOCKS], firsts[2 * BLOCKS];
    sum_runs(whole, sums, BLOCKS * c.runs);
    if (DOT_IN_16_BITS && c.zero) sum_runs(first_pairs, firsts, BLOCKS * c.runs);
    for (int run = 0; run < BLOCKS * c.runs; run++) {
        const int32_t sum = sums[run], first = DOT_IN_16_BITS && c.zero ? firsts[run] : 0;
        if (c.mins)
            out->sums[(run & 4) + (run & 1) * 2 + (run & 2) / 2] = sum;
        else if (DOT_IN_16_BITS)
            out->starts[run] = (uint16_t)(first * -c.zero) | (uint32_t)((sum - first) * -c.zero) << 16;
        else
            out->starts[run] = sum * -c.zero;
    }
    if (suits_winograd(c) && m->tokens > FEW_TOKENS) offset_for_winograd(out);
}

void prepare_q4_K(const matrix *m, int64_t token, int64_t span, const float *x) {
    prepare(m, token, span, x, (coding){Q4_K_CODING});
}

void prepare_q6_K(const matrix *m, int64_t token, int64_t span, const float *x) {
    prepare(m, token, span, x, (coding){Q6_K_CODING});
}

#endif
