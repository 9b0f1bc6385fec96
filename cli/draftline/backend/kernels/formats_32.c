// Unpacks Q8_0, Q5_1, Q5_0, Q4_1 and Q4_0, in which 32 weights share one F16 scale.
#include "unpack.h"

INLINE factors scale_only(block b, UNUSED int run) { return (factors){.scale = extra_f16(b, 0)}; }
INLINE factors scale_and_min(block b, UNUSED int run) { return (factors){extra_f16(b, 0), extra_f16(b, 2)}; }

// Q8_0 is the scale, then 32 signed bytes.
INLINE vu q8_0_bytes(block b, int k) { return word_of(b, 0, k) ^ EACH_BYTE(WHOLE_BYTE_ZERO); }
#define q8_0_factors scale_only
FORMAT(q8_0, 32, 34, EXTRAS_FIRST, WHOLE_BYTES);

// Q4_0 is the scale, then the nibbles.
INLINE vu q4_0_bytes(block b, int k) { return chunk_nibbles(b, 0, k); }
#define q4_0_factors scale_only
FORMAT(q4_0, 32, 18, EXTRAS_FIRST, .runs = 1, .zero = 8, .top = 15);

// Q4_1 is Q4_0 with an F16 minimum after the scale.
#define q4_1_bytes q4_0_bytes
#define q4_1_factors scale_and_min
FORMAT(q4_1, 32, 20, EXTRAS_FIRST, .runs = 1, .mins = true, .top = 15);

// The nibbles have a word before them, whose bit i is the fifth bit of column i.
INLINE vu five_bits(block b, int word_at, int k) {
    // The product has four copies of four bits, 7 apart, which puts bit j at bit 4 of byte j.
    const vu fifths = (extra_half(b, word_at + k / 4 * 2) >> k % 4 * 4 & 15) * 0x02040810;
    return chunk_nibbles(b, 0, k) | (fifths & EACH_BYTE(16));
}

// Q5_0 is the scale, the word of fifth bits, then the nibbles.
INLINE vu q5_0_bytes(block b, int k) { return five_bits(b, 2, k); }
#define q5_0_factors scale_only
FORMAT(q5_0, 32, 22, EXTRAS_FIRST, .runs = 1, .zero = 16, .top = 31);

// Q5_1 is Q5_0 with an F16 minimum after the scale. Q5_K_M uses it where a row is no multiple of 256.
INLINE vu q5_1_bytes(block b, int k) { return five_bits(b, 4, k); }
#define q5_1_factors scale_and_min
FORMAT(q5_1, 32, 24, EXTRAS_FIRST, .runs = 1, .mins = true, .top = 31);
