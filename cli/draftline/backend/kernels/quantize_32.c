// Quantizes activations to bytes for a dot product that sums in 32 bits: each run's largest value becomes 127.
#include "blocks.h"

#if !DOT_IN_16_BITS

typedef int8_t lane_bytes __attribute__((vector_size(LANES)));

INLINE void quantize_run(const float *x, const int length, coding c, activation_block *out, int run) {
    vf peaks = splat(1e-25f);
    UNROLL for (int i = 0; i < length; i += LANES) peaks = maximum(peaks, magnitude(load(x + i)));
    float step = highest_lane(peaks) / INT8_MAX;
    vi total = {0};
    UNROLL for (int i = 0; i < length; i += LANES) {
        vi values = round_to_int(load(x + i) * (1 / step));
        lane_bytes narrowed = __builtin_convertvector(values, lane_bytes);
        memcpy(out->values + 16 * run + i, &narrowed, LANES);
        total += values;
    }
    out->runs[run].scale = step;
    if (c.mins)
        out->runs[run].sum = (float)sum_lanes(total) * step;
    else
        out->runs[run].start = (uint32_t)sum_lanes(total) * -c.zero;
}

float quantize_token(const float *x, int64_t columns, coding c, activation_block *out, int64_t gap) {
    for (int64_t block = 0; block < columns / BLOCK; block++, x += BLOCK) {
        activation_block *to = out + block + block / BLOCKS * gap;
        if (c.runs == 2) {
            quantize_run(x, 16, c, to, 0);
            quantize_run(x + 16, 16, c, to, 1);
        } else {
            quantize_run(x, BLOCK, c, to, 0);
        }
    }
    return 1;
}

#endif
