// Reads the scales of Q4_K and Q5_K weights. Both formats begin with a word of two F16 units, one for the scales and
// one for the minimums, and then three words of 6-bit scales and minimums.
#pragma once

#include "unpack.h"

#define HAS_OWN_Q4_K (LANES == 8 && DOT_IN_16_BITS)

enum { SCALES, MINIMUMS };

// Returns the scales or minimums of a half's four blocks, a byte each. In the first half, these are the low
// six bits of each byte of word 1 (scales) or word 2 (minimums). In the second, they are a nibble of word 3
// plus the top two bits of those same bytes.
INLINE vu six_bits(block b, int kind) {
    const vu first = word_of(b, 0, 1 + kind);
    return b.half ? nibbles(word_of(b, 0, 3), kind) | (first >> 2 & EACH_BYTE(48)) : first & EACH_BYTE(63);
}
