// Emulates the one instruction that AVX-VNNI adds to AVX2, for a CPU that lacks it. qemu does not emulate it.
#pragma once

#include <immintrin.h>

#define EMULATED_VNNI
#define _mm256_dpbusd_avx_epi32 emulated_dpbusd

static inline __m256i emulated_dpbusd(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
    __v8si out = (__v8si)sums;
    for (int i = 0; i < 32; i++) out[i / 4] += ((__v32qu)unsigned_bytes)[i] * (signed char)((__v32qi)signed_bytes)[i];
    return (__m256i)out;
}
