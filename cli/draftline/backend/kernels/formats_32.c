// The formats with 32 evenly spaced weights to an F16 scale.
#include "emit.h"

// The scale, then 32 signed bytes.
INLINE void q8_0(const uint8_t *at, size_t stride, sink *s) {
    weight_block b;
    b.scales[0] = b.scales[1] = load_f16_column(at, stride);
    load_block(at + 2, stride, b.bytes);
    UNROLL for (int k = 0; k < 8; k++) b.bytes[k] ^= EACH_BYTE(WHOLE_BYTE_ZERO);
    emit(s, &b);
}
FORMAT(q8_0, 32, 34, WHOLE_BYTES);

// The scale, then the nibbles.
INLINE void q4_0(const uint8_t *at, size_t stride, sink *s) {
    weight_block b = {.scales = {load_f16_column(at, stride)}};
    load_nibbles(at + 2, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q4_0, 32, 18, .runs = 1, .zero = 8, .top = 15);

// The same with an F16 minimum after the scale.
INLINE void q4_1(const uint8_t *at, size_t stride, sink *s) {
    weight_block b = {.scales = {load_f16_column(at, stride)}, .mins = {load_f16_column(at + 2, stride)}};
    load_nibbles(at + 4, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q4_1, 32, 20, .runs = 1, .mins = true, .top = 15);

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
    weight_block b = {.scales = {load_f16_column(at, stride)}};
    load_five_bits(at + 2, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q5_0, 32, 22, .runs = 1, .zero = 16, .top = 31);

// The same with an F16 minimum after the scale. A Q5_K_M file has this where a row is no multiple of 256.
INLINE void q5_1(const uint8_t *at, size_t stride, sink *s) {
    weight_block b = {.scales = {load_f16_column(at, stride)}, .mins = {load_f16_column(at + 2, stride)}};
    load_five_bits(at + 4, stride, b.bytes);
    emit(s, &b);
}
FORMAT(q5_1, 32, 24, .runs = 1, .mins = true, .top = 31);
