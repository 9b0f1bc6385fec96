// Implements the kernels' SIMD functions on AVX-512, with or without VNNI.
#pragma once

#include <immintrin.h>

#define INSTRUCTION_SET (HAS_VNNI ? "avx512-vnni" : "avx512")

enum { NARROW = 8, FEW_VECTORS = 1, GROUP = HAS_VNNI ? 6 : 5 };

#ifdef EMULATED_AVX512
#define KEEP_IN_REGISTER(x) (void)(x)
#else
#define KEEP_IN_REGISTER(x) __asm__("" : "+v"(x))
#endif

INLINE vf multiply_add(vf a, vf b, vf c) { return (vf)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }
INLINE vf maximum(vf a, vf b) { return (vf)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE vi round_to_int(vf x) { return (vi)_mm512_cvtps_epi32((__m512)x); }
INLINE vf load_f16(const void *from) { return (vf)_mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE vu load_halves(const void *from) { return (vu)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)); }
INLINE vu load_bytes(const void *from) { return (vu)_mm512_cvtepu8_epi32(_mm_loadu_si128(from)); }
INLINE vi load_signed_bytes(const void *from) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(from)); }
INLINE void store_f16(void *to, vf x) { _mm256_storeu_si256(to, _mm512_cvtps_ph((__m512)x, 0)); }
INLINE void store_bytes(void *to, vi x) { _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((__m512i)x)); }
INLINE float highest_lane(vf x) { return _mm512_reduce_max_ps((__m512)x); }
INLINE int32_t sum_lanes(vi x) { return _mm512_reduce_add_epi32((__m512i)x); }

INLINE quad sum_each(const vf x[4]) {
    __m512 a = (__m512)x[0], b = (__m512)x[1], c = (__m512)x[2], d = (__m512)x[3];
    __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xEE);
    return (_mm512_extractf32x4_ps(all, 0) + _mm512_extractf32x4_ps(all, 1)) +
           (_mm512_extractf32x4_ps(all, 2) + _mm512_extractf32x4_ps(all, 3));
}

// Transposes the 4 x 4 words within each 128 bits.
INLINE void transpose(const __m512i rows[4], vu out[4]) {
    __m512i a = _mm512_unpacklo_epi32(rows[0], rows[1]), b = _mm512_unpacklo_epi32(rows[2], rows[3]);
    __m512i c = _mm512_unpackhi_epi32(rows[0], rows[1]), d = _mm512_unpackhi_epi32(rows[2], rows[3]);
    out[0] = (vu)_mm512_unpacklo_epi64(a, b);
    out[1] = (vu)_mm512_unpackhi_epi64(a, b);
    out[2] = (vu)_mm512_unpacklo_epi64(c, d);
    out[3] = (vu)_mm512_unpackhi_epi64(c, d);
}

INLINE void load_columns(const uint8_t *at, size_t stride, vu out[4]) {
    __m512i rows[4];
    UNROLL for (int r = 0; r < 4; r++) {
#define QUARTER(q) _mm_loadu_si128((const void *)(at + (r + 4 * q) * stride))
        rows[r] = _mm512_inserti32x4(_mm512_castsi128_si512(QUARTER(0)), QUARTER(1), 1);
        rows[r] = _mm512_inserti32x4(_mm512_inserti32x4(rows[r], QUARTER(2), 2), QUARTER(3), 3);
#undef QUARTER
    }
    transpose(rows, out);
}

INLINE void interleave(vu a, vu b, vu out[2]) {
    out[0] = (vu)_mm512_unpacklo_epi16((__m512i)a, (__m512i)b);
    out[1] = (vu)_mm512_unpackhi_epi16((__m512i)a, (__m512i)b);
}

INLINE void store_apart(void *to, size_t stride, vu x) {
#define QUARTER(q) _mm_storeu_si128((void *)((uint8_t *)to + q * stride), _mm512_extracti32x4_epi32((__m512i)x, q))
    QUARTER(0), QUARTER(1), QUARTER(2), QUARTER(3);
#undef QUARTER
}

INLINE void split_f16(vu pairs, vf out[2]) {
    typedef uint16_t halves __attribute__((vector_size(32)));
    UNROLL for (int i = 0; i < 2; i++)
        out[i] = (vf)_mm512_cvtph_ps((__m256i)__builtin_convertvector(pairs >> 16 * i, halves));
}

INLINE vu shuffle_bytes(vu x, vu picks) { return (vu)_mm512_shuffle_epi8((__m512i)x, (__m512i)picks); }

INLINE vu look_up(const uint8_t table[16], vu indexes) {
    return shuffle_bytes((vu)_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), indexes);
}

INLINE vu gather(const uint32_t *table, vu indexes) { return (vu)_mm512_i32gather_epi32((__m512i)indexes, table, 4); }

#define DOT_IN_16_BITS (!HAS_VNNI)
#define DOT_SIGNED_WEIGHTS 0

INLINE vi broadcast32(const void *from) { return load32(from) + (vi){0}; }

// Given intrinsics, gcc 12 copies a sum from register to register around each VNNI instruction.
INLINE vi dot_add(vi sum, vu weights, vi activations) {
#if !HAS_VNNI
    sum = (vi)_mm512_add_epi16((__m512i)sum, _mm512_maddubs_epi16((__m512i)weights, (__m512i)activations));
    KEEP_IN_REGISTER(sum);
#elif defined(EMULATED_AVX512)
    sum = (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)activations);
#else
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(activations));
#endif
    return sum;
}

INLINE vi pair_add(vi sum, vi a, vi b) {
#if HAS_VNNI && !defined(EMULATED_AVX512)
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return (vi)((vu)sum + (vu)_mm512_madd_epi16((__m512i)a, (__m512i)b));
#endif
}

INLINE vi dot_step(vi sum, vu weights, const int8_t *activations, int k) {
    return dot_add(sum, weights, broadcast32(activations + 4 * k));
}

#if HAS_VNNI && !defined(EMULATED_AVX512)
// gcc 12 never folds the broadcast into the instruction, which is faster where nothing shares it.
#define HAS_LONE_DOT_STEP
INLINE vi lone_dot_step(vi sum, vu weights, const int8_t *activations, int k) {
    const int8_t(*four)[4] = (const void *)(activations + 4 * k);
    __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(*four));
    return sum;
}
#endif

INLINE vf dot_finish(vi sum, vi scale) {
    return HAS_VNNI ? to_float(sum) * (vf)scale : to_float((vi)_mm512_madd_epi16((__m512i)sum, (__m512i)scale));
}
