// The formats with 32 weights to an F16 scale.
#include "emit.h"

// The scale, then 32 signed bytes.
INLINE void q8_0(const uint8_t *at, size_t stride, sink *s) {
    weight_block b;
    b.scale = b.second = load_f16_column(at, stride);
    load_block(at + 2, stride, b.bytes);
    UNROLL for (int k = 0; k < 8; k++) b.bytes[k] ^= EACH_BYTE(DOT_SIGNED_WEIGHTS ? 0 : 128);
    emit(s, &b);
}
// Thirty-two products of whole bytes are too many for 16 bits.
FORMAT(q8_0, 32, 34, DOT_IN_16_BITS ? HALVES : WHOLE, DOT_SIGNED_WEIGHTS ? 0 : 128, 255);

// Sixteen bytes: columns 0 to 15 in their low nibbles, and 16 to 31 in the high ones.
INLINE void load_nibbles(const uint8_t *at, size_t stride, vu out[8]) {
    load_columns(at, stride, out);
    UNROLL for (int k = 0; k < 4; k++) {
        out[k + 4] = out[k] >> 4 & EACH_BYTE(15);
        out[k] &= EACH_BYTE(15);
    }
}

// The scale, then the nibbles.
INLINE void q4_0(const uint8_t *at, size_t stride, sink *s) {
    weight_block b = {.scale = load_f16_column(at, stride)};
    load_nibbles(at + 2, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q4_0, 32, 18, WHOLE, 8, 15);

// A word whose bit i is the fifth bit of column i, then the nibbles.
INLINE void load_five_bits(const uint8_t *at, size_t stride, vu out[8]) {
    vu words[4];
    load_columns(at, stride, words);
    load_nibbles(at + 4, stride, out);
    // The product has four copies of four bits, 7 apart, which puts bit j at bit 4 of byte j.
    UNROLL for (int k = 0; k < 8; k++) out[k] |= (words[0] >> 4 * k & 15) * 0x02040810 & EACH_BYTE(16);
}

// The scale, then those.
INLINE void q5_0(const uint8_t *at, size_t stride, sink *s) {
    weight_block b = {.scale = load_f16_column(at, stride)};
    load_five_bits(at + 2, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q5_0, 32, 22, WHOLE, 16, 31);

// The same with an F16 minimum after the scale. A Q5_K_M file has this where a row is no multiple of 256.
INLINE void q5_1(const uint8_t *at, size_t stride, sink *s) {
    weight_block b = {.scale = load_f16_column(at, stride), .second = load_f16_column(at + 2, stride)};
    load_five_bits(at + 4, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q5_1, 32, 24, MINS, 0, 31);
