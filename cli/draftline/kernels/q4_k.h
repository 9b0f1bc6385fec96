// How Q4_K and Q5_K begin: a word with two F16 units, for the scales and for the minimums, and three words of those.
#pragma once

#include "unpack.h"

#define HAS_OWN_Q4_K (LANES == 8 && DOT_IN_16_BITS)

enum { SCALES, MINIMUMS };

// A byte for each block of a half. Those of the first half have a byte of one word for their scale, and one of the
// next for their minimum. The others have a nibble of the last word for each, and the bits that the first left over.
INLINE vu six_bits(block b, int kind) {
    const vu first = word_of(b, 0, 1 + kind);
    return b.half ? nibbles(word_of(b, 0, 3), kind) | (first >> 2 & EACH_BYTE(48)) : first & EACH_BYTE(63);
}
