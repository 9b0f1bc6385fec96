// Unpacks Q5_K for the shared inner loop, and Q4_K and Q6_K too where they have no loop of their own.
#include "formats_k.h"

INLINE factors six_bit_factors(block b, UNUSED int run) {
    vf units[2];
    split_f16(word_of(b, 0, 0), units);
    return (factors){unsigned_byte(six_bits(b, SCALES), b.quarter) * units[SCALES],
                     unsigned_byte(six_bits(b, MINIMUMS), b.quarter) * -units[MINIMUMS]};
}

// Q5_K has 32 bytes before its nibbles. Bit i of each is the fifth bit of a weight of block i.
INLINE vu q5_K_bytes(block b, int k) {
    return paired_nibbles(b, 3, k) | (word_of(b, 1, k) >> (4 * b.half + b.quarter) & EACH_BYTE(1)) << 4;
}
#define q5_K_factors six_bit_factors
FORMAT(q5_K, 256, 176, EXTRAS_LAST, .runs = 1, .mins = true, .top = 31);

#if !HAS_SPAN_LOOP
#define q4_K_factors six_bit_factors
FORMAT(q4_K, 256, 144, EXTRAS_LAST, Q4_K_CODING);

INLINE factors q6_K_factors(block b, int run) {
    return (factors){.scale = signed_byte(run_bytes(b, Q6_K_SCALES_CHUNK), b.quarter % 2 * 2 + run) * extra_f16(b, 0)};
}
FORMAT(q6_K, 256, 210, EXTRAS_LAST, Q6_K_CODING);
#endif
