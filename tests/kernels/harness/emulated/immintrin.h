// Stands in for the compiler's header on a CPU without AVX-512, which qemu does not emulate either.
// SIMDe implements the intrinsics in portable C. The few that its older releases lack are here.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <math.h>
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

typedef float sixteen_floats __attribute__((vector_size(64)));
typedef int32_t sixteen_ints __attribute__((vector_size(64)));

#undef _mm512_cvtph_ps
static inline __m512 _mm512_cvtph_ps(__m256i halves) {
    __m256 parts[2] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                       _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return _mm512_loadu_ps(parts);
}

#undef _mm512_cvtps_epi32
static inline __m512i _mm512_cvtps_epi32(__m512 x) {
    sixteen_ints whole;
    for (int i = 0; i < 16; i++) whole[i] = (int32_t)lrintf(x[i]);
    return (__m512i)whole;
}

#undef _mm512_reduce_max_ps
static inline float _mm512_reduce_max_ps(__m512 x) {
    float highest = x[0];
    for (int i = 1; i < 16; i++) highest = fmaxf(highest, x[i]);
    return highest;
}

#undef _mm512_reduce_add_epi32
static inline int32_t _mm512_reduce_add_epi32(__m512i x) {
    uint32_t sum = 0;
    for (int i = 0; i < 16; i++) sum += ((sixteen_ints)x)[i];
    return sum;
}

#undef _mm512_shuffle_ps
static inline __m512 _mm512_shuffle_ps(__m512 a, __m512 b, int picks) {
    sixteen_floats out;
    for (int i = 0; i < 16; i++) out[i] = (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> 2 * (i % 4) & 3)];
    return (__m512)out;
}

#undef _mm512_cvtepu16_epi32
static inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
    typedef uint16_t sixteen_halves __attribute__((vector_size(32)));
    return (__m512i)__builtin_convertvector((sixteen_halves)x, sixteen_ints);
}

#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _mm512_cvtepu8_epi32
static inline __m512i _mm512_cvtepu8_epi32(__m128i x) {
    typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
    return (__m512i)__builtin_convertvector((sixteen_bytes)x, sixteen_ints);
}

#undef _mm512_cvtepi8_epi32
static inline __m512i _mm512_cvtepi8_epi32(__m128i x) {
    typedef int8_t sixteen_bytes __attribute__((vector_size(16)));
    return (__m512i)__builtin_convertvector((sixteen_bytes)x, sixteen_ints);
}

#undef _mm512_cvtps_ph
static inline __m256i _mm512_cvtps_ph(__m512 x, int rounding) {
    const float *numbers = (const float *)&x;
    return _mm256_set_m128i(_mm256_cvtps_ph(_mm256_loadu_ps(numbers + 8), 0),
                            _mm256_cvtps_ph(_mm256_loadu_ps(numbers), 0));
}

#undef _mm512_i32gather_epi32
static inline __m512i _mm512_i32gather_epi32(__m512i indexes, const void *table, int scale) {
    sixteen_ints out;
    for (int i = 0; i < 16; i++) out[i] = *(const int32_t *)((const char *)table + scale * ((sixteen_ints)indexes)[i]);
    return (__m512i)out;
}
