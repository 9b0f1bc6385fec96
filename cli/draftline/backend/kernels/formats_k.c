// The K formats: 256 weights, whose blocks or runs have small whole numbers as scales, and one F16 unit for those.
#include "q4_k.h"

INLINE void load_scales(const uint8_t *at, size_t stride, vf scales[8], vf mins[8]) {
    vu words[4];
    vf units[2];
    load_columns(at, stride, words);
    split_f16(words[0], units);
    UNROLL for (int i = 0; i < 8; i++) {
        scales[i] = unsigned_byte(six_bits(words, SCALES, i / 4), i % 4) * units[SCALES];
        mins[i] = unsigned_byte(six_bits(words, MINIMUMS, i / 4), i % 4) * -units[MINIMUMS];
    }
}

// Each 32 bytes of nibbles hold two blocks, low then high. Q5_K has 32 bytes before them, in which bit i
// is the fifth bit of block i.
INLINE void with_mins(const uint8_t *at, size_t stride, sink *s, const bool five_bits) {
    vf scales[8], mins[8];
    vu fifths[8], nibbles[8];
    load_scales(at, stride, scales, mins);
    if (five_bits) load_block(at + 16, stride, fifths);
    at += five_bits ? 48 : 16;
    DO_NOT_UNROLL for (int i = 0; i < 8; i += 2, at += 32) {
        load_block(at, stride, nibbles);
        UNROLL for (int high = 0; high < 2; high++) {
            weight_block b = {.scales = {scales[i + high]}, .mins = {mins[i + high]}};
            UNROLL for (int k = 0; k < 8; k++) {
                b.bytes[k] = nibbles[k] >> 4 * high & EACH_BYTE(15);
                if (five_bits) b.bytes[k] |= move_bits(fifths[k], high, 4) & EACH_BYTE(16);
                if (five_bits && high) fifths[k] >>= 2;
            }
            emit(s, &b);
        }
    }
}

#if !HAS_OWN_Q4_K
INLINE void q4_K(const uint8_t *at, size_t stride, sink *s) { with_mins(at, stride, s, false); }
FORMAT(q4_K, 256, 144, .runs = 1, .mins = true, .top = 15);
#endif

INLINE void q5_K(const uint8_t *at, size_t stride, sink *s) { with_mins(at, stride, s, true); }
FORMAT(q5_K, 256, 176, .runs = 1, .mins = true, .top = 31);

// 128 bytes of nibbles, 64 of top bits, 16 signed scales, and their unit. Each half of the weights has half of
// each. Its four blocks are the low nibbles of its 64 bytes and then the high ones, and block i has bits 2i and
// 2i+1 of its 32 bytes of top bits.
INLINE void q6_K(const uint8_t *at, size_t stride, sink *s) {
    vf unit = load_f16_column(at + 208, stride);
    vu scales[4], tops[8], nibbles[2][8];
    load_columns(at + 192, stride, scales);
    DO_NOT_UNROLL for (int half = 0; half < 2; half++) {
        load_block(at + 128 + 32 * half, stride, tops);
        UNROLL for (int i = 0; i < 4; i++) {
            if (i < 2) load_block(at + 64 * half + 32 * i, stride, nibbles[i]);
            weight_block b;
            UNROLL for (int run = 0; run < 2; run++)
                b.scales[run] = signed_byte(scales[2 * half + i / 2], 2 * (i % 2) + run) * unit;
            UNROLL for (int k = 0; k < 8; k++)
                b.bytes[k] = (nibbles[i % 2][k] >> 4 * (i / 2) & EACH_BYTE(15)) |
                             (move_bits(tops[k], 2 * i, 4) & EACH_BYTE(48));
            emit(s, &b);
        }
    }
}
FORMAT(q6_K, 256, 210, .runs = 2, .zero = 32, .top = 63);
