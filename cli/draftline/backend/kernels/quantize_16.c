// Quantizes activations for a dot product that sums in 16 bits, as on AVX2.
#include "blocks.h"

#if DOT_IN_16_BITS

// A run's sums are kept in 16 bits, one for columns 0 and 1 of every four and one for columns 2 and 3.
// Each of those two groups gets the finest step at which nothing can overflow, whatever the weights:
//   - a value fits in a byte;
//   - top * |a pair's sum| fits in 16 bits, as the instruction saturates there;
//   - the largest |weight| * the group's sum of |values| fits. On the way there a sum may wrap.
// For Q8_0 that step is about 1.4 times llama.cpp's on evenly spread values. But only 8 values share it, not
// 32, and a trained model's activations have outliers: there the result is the closer of the two.
typedef struct {
    int vectors;           // in a run
    float per_pair, per_sum; // the reciprocals of the two limits, less what rounding can add
} limits;

INLINE limits limits_of(coding c, const int vectors) {
    int largest = c.zero ? c.zero : c.top;
    return (limits){vectors, 1.0f / (INT16_MAX / c.top - 1), 1.0f / (INT16_MAX / largest - 2 * vectors)};
}

INLINE vf swap_in_pairs(vf x) { return _mm256_permute_ps(x, 0xB1); }
INLINE vf swap_halves(vf x) { return _mm256_permute2f128_ps(x, x, 1); }

// Here and below, each lane gets the result of the group that it belongs to.
INLINE vf group_sums(vf x) {
    x += swap_in_pairs(x);
    return x + swap_halves(x);
}

INLINE vf finest_steps(const float *x, limits l) {
    vf steps = {0}, sums = {0};
    UNROLL for (int v = 0; v < l.vectors; v++) {
        vf values = load(x + v * LANES), pairs = magnitude(values + swap_in_pairs(values));
        steps = maximum(steps, maximum(magnitude(values) * (1.0f / INT8_MAX), pairs * l.per_pair));
        sums += magnitude(values);
    }
    steps = maximum(steps, swap_in_pairs(steps));
    return maximum(maximum(steps, swap_halves(steps)), group_sums(sums) * l.per_sum);
}

// A step is a whole number of units, up to 15 bits' worth, and the unit is the token's.
INLINE float token_unit(const float *x, int64_t columns, limits l) {
    vf steps = splat(1e-25f);
    for (int64_t i = 0; i < columns; i += l.vectors * LANES) steps = maximum(steps, finest_steps(x + i, l));
    return (steps[0] > steps[2] ? steps[0] : steps[2]) / (INT16_MAX - 7);
}

INLINE uint32_t both_groups(vf x) {
    vu whole = (vu)round_to_int(x);
    return (whole[0] & 0xFFFF) | whole[2] << 16;
}

INLINE void quantize_run(const float *x, float unit, coding c, limits l, activation_block *out, int run) {
    vf units = _mm256_floor_ps(finest_steps(x, l) * (1 / unit)) + 1, per_step = 1 / (units * unit);
    vi total = {0};
    UNROLL for (int v = 0; v < l.vectors; v += 2) {
        vi a = round_to_int(load(x + v * LANES) * per_step), b = round_to_int(load(x + (v + 1) * LANES) * per_step);
        __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xD8);
        __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        memcpy(out->values + 16 * run + v * LANES, &bytes, sizeof bytes);
        total += a + b;
    }
    vf sums = group_sums(to_float(total));
    out->runs[run].two_scales = both_groups(units);
    if (c.scaling == MINS)
        out->runs[run].sum = sums[0] * units[0] + sums[2] * units[2];
    else
        out->runs[run].start = both_groups(sums * (float)-c.zero);
}

INLINE float quantize(const float *x, int64_t columns, coding c, activation_block *out, int64_t gap, const int runs) {
    limits l = limits_of(c, BLOCK / runs / LANES);
    float unit = token_unit(x, columns, l);
    for (int64_t block = 0; block < columns / BLOCK; block++)
        UNROLL for (int run = 0; run < runs; run++)
            quantize_run(x + block * BLOCK + 16 * run, unit, c, l, out + block + block / BLOCKS * gap, run);
    return unit;
}

float quantize_token(const float *x, int64_t columns, coding c, activation_block *out, int64_t gap) {
    return c.scaling == HALVES ? quantize(x, columns, c, out, gap, 2) : quantize(x, columns, c, out, gap, 1);
}

#endif
