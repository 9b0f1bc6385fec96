// Defines the SIMD vector types, and includes the functions for the instruction set that is being compiled for.
// Arithmetic, shifts and masks are the compiler's vector extensions. simd_avx2.h documents the other functions.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNUSED __attribute__((unused))
#ifdef __clang__
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
// An unrolled loop whose count is known only once its function is inlined. gcc may unroll before that, so it is
// given the most that the count can be.
#define UP_TO(i, count, most) UNROLL for (int i = 0; i < (most); i++) if (i < (count))
// Makes the compiler load from L1 again what it would otherwise keep until it runs out of registers.
#define LOAD_AFRESH() __asm__("" ::: "memory")
#define DO_NOT_UNROLL _Pragma("GCC unroll 1")

// The compiler's flags choose the instruction set: see instruction_sets.py. The tests define EMULATED_AVX512
// and EMULATED_VNNI to run a set that the machine lacks on emulated intrinsics.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(EMULATED_VNNI)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

#if defined(__AVX512BW__) || defined(EMULATED_AVX512)
#define LANES 16
#define SIMD_HEADER "simd_avx512.h"
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define LANES 4
#define SIMD_HEADER "simd_neon.h"
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define LANES 8
#define SIMD_HEADER "simd_avx2.h"
#else
#error "this CPU has neither AVX2 nor the dot product of NEON"
#endif

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint8_t byte_lanes __attribute__((vector_size(4 * LANES)));
typedef int16_t half_lanes __attribute__((vector_size(4 * LANES)));
typedef uint64_t pair_lanes __attribute__((vector_size(4 * LANES)));
typedef float quad __attribute__((vector_size(16)));

// Subtracting zero, unlike adding it, changes no float, so the compiler makes it a plain broadcast.
INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vf choose(vi where, vf yes, vf no) { return (vf)((where & (vi)yes) | (~where & (vi)no)); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & INT32_MAX); }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE void store(void *to, vf x) { memcpy(to, &x, sizeof x); }

// Stores the first `count` lanes, or all if there are no more.
INLINE void store_some(float *to, vf x, int64_t count) {
    if (count >= LANES)
        store(to, x);
    else
        for (int i = 0; i < count; i++) to[i] = x[i];
}

INLINE vf load(const void *from) {
    vf x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE vi lane_numbers(void) {
    static const int32_t NUMBERS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)load(NUMBERS);
}

INLINE int32_t load32(const void *from) {
    int32_t x;
    memcpy(&x, from, sizeof x);
    return x;
}

// Prefetches into L2, which can wait for more lines than L1. The address may lie past an array's end.
INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

INLINE void prefetch_bytes(uintptr_t address, const int bytes) {
    UP_TO(line, (bytes + 63) / 64, 16) prefetch(address + 64 * line);
}

#include SIMD_HEADER

INLINE vf load_bf16(const void *from) { return (vf)(load_halves(from) << 16); }

#define LOG2_E 1.44269504f

// 2 to the power x, for x <= 0; exactly 0 where that is too small to matter, or x is not a number.
INLINE vf power_of_two(vf x) {
    const vi matters = x > -64, whole = round_to_int(x);
    const vf rest = x - to_float(whole);
    // Taylor's series: ln(2)^n / n!, from n = 6 down.
    static const float TERMS[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1};
    vf series = splat(1.5403530e-4f);
    EACH(i, 6) series = multiply_add(series, rest, splat(TERMS[i]));
    return (vf)((vi)((vu)series + ((vu)whole << 23)) & matters);
}

// lone_dot_step is dot_step for activations that only one vector uses. A set may have a faster way to do it.
#ifndef HAS_LONE_DOT_STEP
#define lone_dot_step dot_step
#endif
