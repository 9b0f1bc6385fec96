// The vector layer on AVX2.
#pragma once

#include <immintrin.h>

// What the registers have room for.
enum {
    NARROW = 6, // tokens, up to which a block is multiplied as it is unpacked
    GROUP = 3,  // tokens that share one load of an unpacked block, beyond that
};

// Stops the compiler from loading a value again for each use, or from reordering a sum until it spills.
#define KEEP_IN_REGISTER(x) __asm__("" : "+x"(x))

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vi round_to_int(vf x) { return (vi)_mm256_cvtps_epi32(x); }
INLINE vf load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

// The sum of the lanes of each of four vectors.
INLINE quad sum_each(const vf x[4]) {
    vf ab = _mm256_unpacklo_ps(x[0], x[1]) + _mm256_unpackhi_ps(x[0], x[1]);
    vf cd = _mm256_unpacklo_ps(x[2], x[3]) + _mm256_unpackhi_ps(x[2], x[3]);
    vf all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xEE);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

// Sixteen bytes of each of LANES rows, turned so that lane r of out[k] holds bytes 4k to 4k+3 of row r.
INLINE void load_columns(const uint8_t *at, size_t stride, vu out[4]) {
    __m256i rows[4];
    UNROLL for (int r = 0; r < 4; r++)
        rows[r] = _mm256_loadu2_m128i((const void *)(at + (r + 4) * stride), (const void *)(at + r * stride));
    __m256i a = _mm256_unpacklo_epi32(rows[0], rows[1]), b = _mm256_unpacklo_epi32(rows[2], rows[3]);
    __m256i c = _mm256_unpackhi_epi32(rows[0], rows[1]), d = _mm256_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (vu)_mm256_unpacklo_epi64(a, b);
    out[1] = (vu)_mm256_unpackhi_epi64(a, b);
    out[2] = (vu)_mm256_unpacklo_epi64(c, d);
    out[3] = (vu)_mm256_unpackhi_epi64(c, d);
}

// One F16 from each of LANES rows.
INLINE vf load_f16_column(const uint8_t *at, size_t stride) {
#define HALF(r) load16(at + r * stride)
    return _mm256_cvtph_ps(_mm_setr_epi16(HALF(0), HALF(1), HALF(2), HALF(3), HALF(4), HALF(5), HALF(6), HALF(7)));
#undef HALF
}

// The integer dot product. In each lane, four unsigned weights meet the same four signed activations.
//
// AVX2 has no instruction for that, only one that adds products in pairs, into 16 bits. Widening each
// result would double the multiplications, so sums stay in 16 bits to the end of a run, two to a lane,
// and quantize_16.c quantizes so that they fit. The widening multiplies by each sum's own integer scale.
#define DOT_IN_16_BITS 1
#define DOT_SIGNED_WEIGHTS 0

INLINE vi broadcast32(const void *from) { return (vi)_mm256_broadcast_ss(from); }

// Adds the products with activations 4k to 4k+3.
INLINE vi dot_step(vi sum, vu weights, const int8_t *activations, int k) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)weights, (__m256i)broadcast32(activations + 4 * k));
    sum = (vi)_mm256_add_epi16((__m256i)sum, pairs);
    KEEP_IN_REGISTER(sum);
    return sum;
}

INLINE vf dot_finish(vi sum, const void *scale) {
    return to_float((vi)_mm256_madd_epi16((__m256i)sum, (__m256i)broadcast32(scale)));
}
