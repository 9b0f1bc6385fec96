// Quantizes activations to bytes for a dot product that sums in 16 bits, as on x86 without VNNI.
#include "blocks.h"

#if DOT_IN_16_BITS

// A run's sums are kept in 16 bits, one for columns 0 and 1 of every four and one for columns 2 and 3.
// Each of those two groups gets the finest step at which nothing can overflow, whatever the weights:
//   - a value fits in a byte;
//   - top * |a pair's sum| fits in 16 bits, as the instruction saturates there;
//   - the largest |weight| * the group's sum of |values| fits. On the way there a sum may wrap.
// For Q8_0 that step is about 1.4 times llama.cpp's on evenly spread values. But only 8 values share it, not
// 32, so on a trained model's activations, which have outliers, ours is the more accurate.
typedef struct {
    int vectors;           // in a run
    float per_pair, per_sum; // the reciprocals of the two limits, less what rounding can add
} limits;

INLINE limits limits_of(coding c, const int vectors) {
    int largest = c.zero ? c.zero : c.top;
    return (limits){vectors, 1.0f / (INT16_MAX / c.top - 1), 1.0f / (INT16_MAX / largest - 2 * vectors)};
}

// A run of 16 has no use for wider vectors, so AVX-512 uses these too.
typedef float eight __attribute__((vector_size(32)));
typedef int32_t eight_ints __attribute__((vector_size(32)));

INLINE eight absolute(eight x) { return (eight)((eight_ints)x & INT32_MAX); }
INLINE eight higher(eight a, eight b) { return _mm256_max_ps(a, b); }
INLINE eight eight_at(const float *x) { return _mm256_loadu_ps(x); }
INLINE eight_ints rounded(eight x) { return (eight_ints)_mm256_cvtps_epi32(x); }
INLINE eight swap_in_pairs(eight x) { return _mm256_permute_ps(x, 0xB1); }
INLINE eight swap_halves(eight x) { return _mm256_permute2f128_ps(x, x, 1); }

// Here and below, each lane gets the result of the group that it belongs to.
INLINE eight group_sums(eight x) {
    x += swap_in_pairs(x);
    return x + swap_halves(x);
}

INLINE eight finest_steps(const float *x, limits l) {
    eight steps = {0}, sums = {0};
    UNROLL for (int v = 0; v < l.vectors; v++) {
        eight values = eight_at(x + v * 8), pairs = absolute(values + swap_in_pairs(values));
        steps = higher(steps, higher(absolute(values) * (1.0f / INT8_MAX), pairs * l.per_pair));
        sums += absolute(values);
    }
    steps = higher(steps, swap_in_pairs(steps));
    return higher(higher(steps, swap_halves(steps)), group_sums(sums) * l.per_sum);
}

// Returns the span's unit. Each of its steps is a whole number of units that fits in 15 bits.
INLINE float span_unit(const float *x, int64_t columns, limits l) {
    eight steps = _mm256_set1_ps(1e-25f);
    for (int64_t i = 0; i < columns; i += l.vectors * 8) steps = higher(steps, finest_steps(x + i, l));
    return (steps[0] > steps[2] ? steps[0] : steps[2]) / (INT16_MAX - 7);
}

INLINE uint32_t both_groups(eight x) {
    eight_ints whole = rounded(x);
    return ((uint32_t)whole[0] & 0xFFFF) | (uint32_t)whole[2] << 16;
}

INLINE void quantize_run(const float *x, float unit, coding c, limits l, activation_block *out, int run) {
    eight units = _mm256_floor_ps(finest_steps(x, l) * (1 / unit)) + 1, per_step = 1 / (units * unit);
    eight_ints total = {0};
    UNROLL for (int v = 0; v < l.vectors; v += 2) {
        eight_ints a = rounded(eight_at(x + v * 8) * per_step), b = rounded(eight_at(x + (v + 1) * 8) * per_step);
        __m256i words = _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)a, (__m256i)b), 0xD8);
        __m128i bytes = _mm_packs_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        memcpy(out->values + 16 * run + v * 8, &bytes, sizeof bytes);
        total += a + b;
    }
    eight sums = group_sums(_mm256_cvtepi32_ps((__m256i)total));
    out->runs[run].two_scales = both_groups(units);
    if (c.mins)
        out->runs[run].sum = sums[0] * units[0] + sums[2] * units[2];
    else
        out->runs[run].start = both_groups(sums * (float)-c.zero);
}

INLINE void quantize(const float *x, int blocks, coding c, activation_block *out, const int runs) {
    limits l = limits_of(c, BLOCK / runs / 8);
    const float unit = out->unit[0] = span_unit(x, blocks * BLOCK, l);
    for (int block = 0; block < blocks; block++)
        UNROLL for (int run = 0; run < runs; run++)
            quantize_run(x + block * BLOCK + 16 * run, unit, c, l, out + block, run);
}

void quantize_blocks(const float *x, int blocks, coding c, activation_block *out) {
    c.runs == 2 ? quantize(x, blocks, c, out, 2) : quantize(x, blocks, c, out, 1);
}

#endif
