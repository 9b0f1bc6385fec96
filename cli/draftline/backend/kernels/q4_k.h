// How Q4_K and Q5_K begin: a word with two F16 units, for the scales and for the minimums, and three words of those.
#pragma once

#include "emit.h"

#define HAS_OWN_Q4_K (LANES == 8 && DOT_IN_16_BITS)

enum { SCALES, MINIMUMS };

// A byte for each of blocks 0 to 3, or 4 to 7. The first four have a byte of one word for their scale and one of the
// next for their minimum. The others have a nibble of the last word for each, and the bits that the first left over.
INLINE vu six_bits(const vu words[4], int kind, int half) {
    if (!half) return words[1 + kind] & EACH_BYTE(63);
    return (words[3] >> 4 * kind & EACH_BYTE(15)) | (words[1 + kind] >> 2 & EACH_BYTE(48));
}
