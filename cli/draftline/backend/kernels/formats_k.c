// Unpacks Q4_K, Q5_K and Q6_K. Each stores 256 weights, a small integer scale for every 16 or 32 of them, and an F16
// unit for those scales.
#include "q4_k.h"

INLINE factors six_bit_factors(block b, UNUSED int run) {
    vf units[2];
    split_f16(word_of(b, 0, 0), units);
    return (factors){unsigned_byte(six_bits(b, SCALES), b.quarter) * units[SCALES],
                     unsigned_byte(six_bits(b, MINIMUMS), b.quarter) * -units[MINIMUMS]};
}

// From `chunk` on, each 32 bytes hold two blocks, low nibbles then high.
INLINE vu paired_nibbles(block b, int chunk, int k) {
    return nibbles(word_of(b, chunk + 4 * b.half + b.quarter / 2 * 2, k), b.quarter % 2);
}

#if !HAS_OWN_Q4_K
INLINE vu q4_K_bytes(block b, int k) { return paired_nibbles(b, 1, k); }
#define q4_K_factors six_bit_factors
FORMAT(q4_K, 256, 144, EXTRAS_LAST, .runs = 1, .mins = true, .top = 15);
#endif

// Q5_K has 32 bytes before its nibbles. Bit i of each is the fifth bit of a weight of block i.
INLINE vu q5_K_bytes(block b, int k) {
    return paired_nibbles(b, 3, k) | (word_of(b, 1, k) >> (4 * b.half + b.quarter) & EACH_BYTE(1)) << 4;
}
#define q5_K_factors six_bit_factors
FORMAT(q5_K, 256, 176, EXTRAS_LAST, .runs = 1, .mins = true, .top = 31);

// Q6_K is 128 bytes of nibbles, 64 of top bits, 16 signed scales, and their F16 unit. Each half of the
// weights has 64 bytes of nibbles and 32 of top bits. A half's four blocks are the low nibbles and then the
// high ones, and its block i has bits 2i and 2i+1 of the top bits.
INLINE vu q6_K_bytes(block b, int k) {
    const vu tops = move_bits(word_of(b, 8 + 2 * b.half, k), 2 * b.quarter, 4) & EACH_BYTE(48);
    return nibbles(word_of(b, 4 * b.half + b.quarter % 2 * 2, k), b.quarter / 2) | tops;
}

INLINE factors q6_K_factors(block b, int run) {
    return (factors){.scale = signed_byte(run_bytes(b, 12), b.quarter % 2 * 2 + run) * extra_f16(b, 0)};
}
FORMAT(q6_K, 256, 210, EXTRAS_LAST, .runs = 2, .zero = 32, .top = 63);
