// Unpacks Q3_K and Q2_K. Each half of their 256 weights has 32 bytes, of which its block i has bits 2i and 2i+1.
#include "unpack.h"

INLINE vu two_bits(block b, int chunk, int k) {
    return word_of(b, chunk + 2 * b.half, k) >> 2 * b.quarter & EACH_BYTE(3);
}

// Q3_K is 32 bytes whose bit i is the third bit of block i, then the two halves, three words of scales, and
// their F16 unit.
INLINE vu q3_K_bytes(block b, int k) {
    return two_bits(b, 2, k) | (word_of(b, 0, k) >> (4 * b.half + b.quarter) & EACH_BYTE(1)) << 2;
}

// A scale is six bits, less 32. For its low four bits, the first eight scales use the low nibbles of the
// first two words, and the others the high nibbles. For the top two, each four scales in turn use two bits of
// every byte of the third word.
INLINE factors q3_K_factors(block b, int run) {
    const vu lows = extra_half(b, 2 * b.quarter) >> 4 * b.half,
             tops = extra_half(b, 8 + b.quarter % 2 * 2) >> 4 * b.half;
    const vu scales = (lows & EACH_BYTE(15)) | (move_bits(tops, b.quarter / 2 * 2, 4) & EACH_BYTE(48));
    return (factors){.scale = (unsigned_byte(scales, run) - 32) * extra_f16(b, 12)};
}
FORMAT(q3_K, 256, 110, EXTRAS_LAST, .runs = 2, .zero = 4, .top = 7);

// Q2_K is a byte for each run, with its scale in the low nibble and its minimum in the high one; then the two
// halves; then an F16 unit for the scales and one for the minimums.
INLINE vu q2_K_bytes(block b, int k) { return two_bits(b, 1, k); }

INLINE factors q2_K_factors(block b, int run) {
    const vu both = run_bytes(b, 0) >> 8 * (b.quarter % 2 * 2 + run);
    return (factors){to_float((vi)(both & 15)) * extra_f16(b, 0), to_float((vi)(both >> 4 & 15)) * -extra_f16(b, 2)};
}
FORMAT(q2_K, 256, 84, EXTRAS_LAST, .runs = 2, .mins = true, .top = 3);
