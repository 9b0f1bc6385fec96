// Implements the kernels' SIMD functions on AVX2, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

#define INSTRUCTION_SET (HAS_VNNI ? "avx-vnni" : "avx2")

// What the registers have room for.
enum {
    NARROW = 4,      // tokens that are multiplied together as weights are unpacked
    FEW_VECTORS = 2, // vectors of rows that then share one load of activations
    GROUP = 4,       // tokens that share one load of a block that was unpacked before
};

// Stops the compiler from loading a value again for each use, or from reordering a sum until it spills.
#define KEEP_IN_REGISTER(x) __asm__("" : "+x"(x))

INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }
INLINE vi round_to_int(vf x) { return (vi)_mm256_cvtps_epi32(x); }
INLINE vf load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
// These load LANES numbers of 16 bits, or of 8, and widen each to its lane.
INLINE vu load_halves(const void *from) { return (vu)_mm256_cvtepu16_epi32(_mm_loadu_si128(from)); }
INLINE vu load_bytes(const void *from) { return (vu)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)); }
INLINE vi load_signed_bytes(const void *from) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)); }
INLINE void store_f16(void *to, vf x) { _mm_storeu_si128(to, _mm256_cvtps_ph(x, 0)); }

// Stores each lane as a signed byte.
INLINE void store_bytes(void *to, vi x) {
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
}

INLINE float highest_lane(vf x) {
    x = maximum(x, _mm256_permute2f128_ps(x, x, 1));
    x = maximum(x, _mm256_permute_ps(x, 0x4E));
    return maximum(x, _mm256_permute_ps(x, 0xB1))[0];
}

INLINE int32_t sum_lanes(vi x) {
    x += (vi)_mm256_permute2x128_si256((__m256i)x, (__m256i)x, 1);
    x += (vi)_mm256_shuffle_epi32((__m256i)x, 0x4E);
    return x[0] + x[1];
}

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

// Within each 16 bytes, takes the 16-bit numbers of `a` and `b` in turn: first their low four, then their high four.
INLINE void interleave(vu a, vu b, vu out[2]) {
    out[0] = (vu)_mm256_unpacklo_epi16((__m256i)a, (__m256i)b);
    out[1] = (vu)_mm256_unpackhi_epi16((__m256i)a, (__m256i)b);
}

// Stores each 16 bytes `stride` after the previous.
INLINE void store_apart(void *to, size_t stride, vu x) {
    _mm256_storeu2_m128i((void *)((uint8_t *)to + stride), to, (__m256i)x);
}

// Converts the two F16s in each lane to floats: the low ones go to out[0], and the high ones to out[1].
INLINE void split_f16(vu pairs, vf out[2]) {
    const __m256i evens_first =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i sorted = _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)pairs, evens_first), 0xD8);
    out[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    out[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

// Each byte of `picks` names one of the 16 bytes around it in `x`, or gives 0 if its top bit is set. Only on x86.
INLINE vu shuffle_bytes(vu x, vu picks) { return (vu)_mm256_shuffle_epi8((__m256i)x, (__m256i)picks); }

// Replaces each byte, which is below 16, with that entry of the table.
INLINE vu look_up(const uint8_t table[16], vu indexes) {
    return shuffle_bytes((vu)_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), indexes);
}

// Replaces each lane with that entry of the table.
INLINE vu gather(const uint32_t *table, vu indexes) {
    return (vu)_mm256_i32gather_epi32((const int *)table, (__m256i)indexes, 4);
}

// The integer dot product. In each lane, four unsigned weights meet the same four signed activations.
//
// Without VNNI there is no instruction for that, only one that adds products in pairs, into 16 bits. Widening
// each result would double the multiplications, so sums stay in 16 bits to the end of a run, two to a lane,
// and quantize_16.c quantizes so that they fit. The widening multiplies by each sum's own integer scale.
#define DOT_IN_16_BITS (!HAS_VNNI)
#define DOT_SIGNED_WEIGHTS 0

INLINE vi broadcast32(const void *from) { return (vi)_mm256_broadcast_ss(from); }

INLINE vi dot_add(vi sum, vu weights, vi activations) {
#if HAS_VNNI
    return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)activations);
#else
    sum = (vi)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations));
    KEEP_IN_REGISTER(sum);
    return sum;
#endif
}

// Multiplies the two 16-bit halves of each lane of `a` by those of `b`, and adds both products. Only on x86.
INLINE vi pair_add(vi sum, vi a, vi b) { return sum + (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

// Adds the products with activations 4k to 4k+3.
INLINE vi dot_step(vi sum, vu weights, const int8_t *activations, int k) {
    return dot_add(sum, weights, broadcast32(activations + 4 * k));
}

INLINE vf dot_finish(vi sum, vi scale) {
    return HAS_VNNI ? to_float(sum) * (vf)scale : to_float((vi)_mm256_madd_epi16((__m256i)sum, (__m256i)scale));
}
