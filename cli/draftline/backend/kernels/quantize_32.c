// Quantizes activations to bytes for a dot product that sums in 32 bits: each run's largest value becomes 127.
#include "blocks.h"

#if !DOT_IN_16_BITS

INLINE void quantize_run(const float *x, const int length, coding c, activation_block *out, int run) {
    vf peaks = splat(1e-25f);
    UNROLL for (int i = 0; i < length; i += LANES) peaks = maximum(peaks, magnitude(load(x + i)));
    float step = highest_lane(peaks) / INT8_MAX;
    vi total = {0};
    UNROLL for (int i = 0; i < length; i += LANES) {
        vi values = round_to_int(load(x + i) * (1 / step));
        store_bytes(out->values + 16 * run + i, values);
        total += values;
    }
    out->runs[run].scale = step;
    if (c.mins)
        out->runs[run].sum = (float)sum_lanes(total) * step;
    else
        out->runs[run].start = (uint32_t)sum_lanes(total) * -c.zero;
}

void quantize_blocks(const float *x, int blocks, coding c, activation_block *out) {
    for (; blocks--; x += BLOCK, out++)
        if (c.runs == 2)
            EACH(run, 2) quantize_run(x + 16 * run, 16, c, out, run);
        else
            quantize_run(x, BLOCK, c, out, 0);
}

#endif
