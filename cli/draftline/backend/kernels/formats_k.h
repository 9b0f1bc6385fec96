// Reads the bytes and scales of Q4_K, Q5_K and Q6_K. Each stores 256 weights, a small integer scale for every 16 or 32
// of them, and an F16 unit for those scales.
#pragma once

#include "unpack.h"

// On x86, Q4_K and Q6_K have the inner loop of spans.c.
#define HAS_SPAN_LOOP (LANES > 4)

enum { SCALES, MINIMUMS };

// Q4_K and Q5_K begin with a word of two F16 units, one for the scales and one for the minimums, and then three words
// of 6-bit scales and minimums.
//
// This returns the scales or minimums of a half's four blocks, a byte each. In the first half, these are the low
// six bits of each byte of word 1 (scales) or word 2 (minimums). In the second, they are a nibble of word 3
// plus the top two bits of those same bytes.
INLINE vu six_bits(block b, int kind) {
    const vu first = word_of(b, 0, 1 + kind);
    return b.half ? nibbles(word_of(b, 0, 3), kind) | (first >> 2 & EACH_BYTE(48)) : first & EACH_BYTE(63);
}

// From `chunk` on, each 32 bytes hold two blocks, low nibbles then high.
INLINE vu paired_nibbles(block b, int chunk, int k) {
    return nibbles(word_of(b, chunk + 4 * b.half + b.quarter / 2 * 2, k), b.quarter % 2);
}

INLINE vu q4_K_bytes(block b, int k) { return paired_nibbles(b, 1, k); }

// Q6_K is 128 bytes of nibbles, 64 of top bits, 16 signed scales, and their F16 unit. Each half of the
// weights has 64 bytes of nibbles and 32 of top bits. A half's four blocks are the low nibbles and then the
// high ones, and its block i has bits 2i and 2i+1 of the top bits.
enum { Q6_K_SCALES_CHUNK = 12 };

INLINE vu q6_K_bytes(block b, int k) {
    const vu tops = move_bits(word_of(b, 8 + 2 * b.half, k), 2 * b.quarter, 4) & EACH_BYTE(48);
    return nibbles(word_of(b, 4 * b.half + b.quarter % 2 * 2, k), b.quarter / 2) | tops;
}

#define Q4_K_CODING .runs = 1, .mins = true, .top = 15
#define Q6_K_CODING .runs = 2, .zero = 32, .top = 63
