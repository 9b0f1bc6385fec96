// Reads memory and multiplies bytes as fast as the CPU can, for benchmarks to compare the kernels with.
#include "kernels.h"
#include "simd.h"

EXPORT const char *dl_instruction_set(void) { return INSTRUCTION_SET; }

// Makes the compiler forget what it knows of a vector, so that it can neither share nor drop the work on it.
#if defined(EMULATED_AVX512)
#define FORGET(x) __asm__ volatile("" : "+m"(x))
#elif defined(__aarch64__)
#define FORGET(x) __asm__ volatile("" : "+w"(x))
#else
#define FORGET(x) __asm__ volatile("" : "+v"(x))
#endif

// Reads `streams` stretches of `stretch` bytes, a multiple of 64, side by side.
EXPORT void dl_read(const uint8_t *at, size_t stretch, int streams) {
    vi seen = {0};
    for (size_t offset = 0; offset < stretch; offset += 64)
        for (int s = 0; s < streams; s++)
            UNROLL for (size_t i = 0; i < 64; i += sizeof seen) seen ^= (vi)load(at + s * stretch + offset + i);
    FORGET(seen);
}

// Multiplies and adds bytes that are already in registers, as fast as this instruction set can. Returns how many.
EXPORT int64_t dl_multiply(int64_t rounds) {
    enum { SUMS = 12 }; // enough to hide the latency of any CPU's instruction
    static const int8_t ACTIVATIONS[16] = {3, 5, 7, 11};
    vi sums[SUMS] = {0};
    vu weights = (vu){0} + 0x01020304;
    for (int64_t round = 0; round < rounds; round++)
        UNROLL for (int i = 0; i < SUMS; i++) {
            FORGET(weights);
#ifdef HAS_PAIRED_DOT
            sums[i] = (vi)vmmlaq_s32((int32x4_t)sums[i], (int8x16_t)weights, vld1q_s8(ACTIVATIONS));
#else
            sums[i] = dot_step(sums[i], weights, ACTIVATIONS, 0);
#endif
        }
    UNROLL for (int i = 0; i < SUMS; i++) FORGET(sums[i]);
#ifdef HAS_PAIRED_DOT
    rounds *= 2;
#endif
    return rounds * SUMS * sizeof weights;
}
