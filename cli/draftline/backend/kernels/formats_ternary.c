// Unpacks TQ2_0 and TQ1_0, in which a weight is -1, 0 or 1 times the F16 at the end of its 256.
#include "unpack.h"

// Each half of TQ2_0 has 32 bytes, of which its block i has bits 2i and 2i+1.
INLINE vu tq2_0_bytes(block b, int k) { return word_of(b, 2 * b.half, k) >> 2 * b.quarter & EACH_BYTE(3); }
INLINE factors tq2_0_factors(block b, UNUSED int run) { return (factors){.scale = extra_f16(b, 0)}; }
FORMAT(tq2_0, 256, 66, EXTRAS_LAST, .runs = 1, .zero = 1, .top = 3);

// A byte is a fraction of 256, and this returns one of its first five digits in base 3.
INLINE vu ternary_digit(vu x, int which) {
    static const int16_t POWERS[5] = {1, 3, 9, 27, 81};
    half_lanes digits[2];
    EACH(i, 2) digits[i] = (((half_lanes)(x >> 8 * i) & 255) * POWERS[which] & 255) * 3;
    return (vu)(digits[0] >> 8 | (digits[1] & 0x300));
}

// TQ1_0 has 32 bytes whose digit i is block i, then 16 whose digits are the next five runs of 16 columns, then four
// with four digits each.
INLINE vu tq1_0_bytes(block b, int k) {
    if (number_of(b) < 5) return ternary_digit(word_of(b, 0, k), number_of(b));
    const int run = 2 * number_of(b) + k / 4 - 10;
    return run < 5 ? ternary_digit(word_of(b, 2, k % 4), run) : ternary_digit(extra_word(b, 0), k % 4);
}
INLINE factors tq1_0_factors(block b, UNUSED int run) { return (factors){.scale = extra_f16(b, 4)}; }
PANEL_FORMAT(tq1_0, 256, 54, EXTRAS_LAST, .runs = 1, .zero = 1, .top = 2);
