// Q3_K and Q2_K. Each half of their 256 weights has 32 bytes, of which its block i has bits 2i and 2i+1.
#include "emit.h"

// 32 bytes in which bit i is the third bit of block i, the two halves, three words of scales, and their unit.
// A scale has six bits, less 32. The first eight have the low nibbles of the first two words and the others the
// high ones. Each four in turn have two bits of every byte of the third word.
INLINE void q3_K(const uint8_t *at, size_t stride, sink *s) {
    vf unit = load_f16_column(at + 108, stride);
    vu words[4], thirds[8], pairs[8];
    load_columns(at + 92, stride, words); // From a word earlier, so as not to read past the end.
    load_block(at, stride, thirds);
    DO_NOT_UNROLL for (int half = 0; half < 2; half++) {
        load_block(at + 32 + 32 * half, stride, pairs);
        UNROLL for (int i = 0; i < 4; i++) {
            vu scales = (words[1 + i / 2] & EACH_BYTE(15)) | (move_bits(words[3], i / 2 * 2, 4) & EACH_BYTE(48));
            weight_block b;
            UNROLL for (int run = 0; run < 2; run++)
                b.scales[run] = (unsigned_byte(scales, 2 * (i % 2) + run) - 32) * unit;
            UNROLL for (int k = 0; k < 8; k++)
                b.bytes[k] = (pairs[k] >> 2 * i & EACH_BYTE(3)) | (move_bits(thirds[k], i, 2) & EACH_BYTE(4));
            emit(s, &b);
        }
        UNROLL for (int k = 0; k < 8; k++) thirds[k] >>= 4;
        UNROLL for (int w = 1; w < 4; w++) words[w] >>= 4;
    }
}
FORMAT(q3_K, 256, 110, .runs = 2, .zero = 4, .top = 7);

// A byte for each run, with its scale in the low nibble and its minimum in the high one; the two halves; and a
// unit for the scales and one for the minimums.
INLINE void q2_K(const uint8_t *at, size_t stride, sink *s) {
    vf scale_unit = load_f16_column(at + 80, stride), min_unit = -load_f16_column(at + 82, stride);
    vu words[4], pairs[8];
    load_columns(at, stride, words);
    DO_NOT_UNROLL for (int half = 0; half < 2; half++) {
        load_block(at + 16 + 32 * half, stride, pairs);
        UNROLL for (int i = 0; i < 4; i++) {
            weight_block b;
            UNROLL for (int run = 0; run < 2; run++) {
                vu both = words[2 * half + i / 2] >> 8 * (2 * (i % 2) + run);
                b.scales[run] = to_float((vi)(both & 15)) * scale_unit;
                b.mins[run] = to_float((vi)(both >> 4 & 15)) * min_unit;
            }
            UNROLL for (int k = 0; k < 8; k++) b.bytes[k] = pairs[k] >> 2 * i & EACH_BYTE(3);
            emit(s, &b);
        }
    }
}
FORMAT(q2_K, 256, 84, .runs = 2, .mins = true, .top = 3);
