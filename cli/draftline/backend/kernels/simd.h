// The vector layer. Arithmetic, shifts and masks are the compiler's vector extensions. What those cannot
// say comes from one header for each instruction set; simd_avx2.h documents the functions.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define SIMD_HEADER "simd_avx2.h"
#else
#error "this CPU lacks AVX2"
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

// Subtracting zero, unlike adding it, changes no float, so the compiler makes it a plain broadcast.
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf choose(vi where, vf yes, vf no) { return (vf)((where & (vi)yes) | (~where & (vi)no)); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE void store(void *to, vf x) { memcpy(to, &x, sizeof x); }

INLINE vf load(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE int16_t load16(const void *from) {
    int16_t x;
    memcpy(&x, from, sizeof x);
    return x;
}

// An integer, because the address may lie past the end of an array.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

#include SIMD_HEADER
