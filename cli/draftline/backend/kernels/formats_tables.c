// The formats whose nibbles are indexes into a table of 16 unevenly spaced values.
#include "emit.h"

INLINE void emit_from_table(const uint8_t *nibbles, size_t stride, const uint8_t table[16], vf scale, sink *s) {
    weight_block b = {.scales = {scale, scale}};
    load_nibbles(nibbles, stride, b.bytes);
    UNROLL for (int k = 0; k < 8; k++) b.bytes[k] = look_up(table, b.bytes[k]);
    emit(s, &b);
}

#define B(value) (uint8_t)((value) + WHOLE_BYTE_ZERO)
static const uint8_t IQ4_VALUES[16] = {B(-127), B(-104), B(-83), B(-65), B(-49), B(-35), B(-22), B(-10),
                                       B(1),    B(13),   B(25),  B(38),  B(53),  B(69),  B(89),  B(113)};
#undef B

// An F16 scale, then the nibbles.
INLINE void iq4_nl(const uint8_t *at, size_t stride, sink *s) {
    emit_from_table(at + 2, stride, IQ4_VALUES, load_f16_column(at, stride), s);
}
FORMAT(iq4_nl, 32, 18, WHOLE_BYTES);

// Eight such blocks, whose scales are 6-bit multiples, less 32, of one F16. After that F16 come the scales'
// top two bits, then their nibbles, then the blocks.
INLINE void iq4_xs(const uint8_t *at, size_t stride, sink *s) {
    vf unit = load_f16_column(at, stride);
    vu words[4];
    load_columns(at, stride, words);
    vu tops = words[0] >> 12, nibbles = words[1];
    DO_NOT_UNROLL for (int i = 0; i < 8; i++, tops >>= 2, nibbles >>= 4)
        emit_from_table(at + 8 + 16 * i, stride, IQ4_VALUES, to_float((vi)((tops & 48) | (nibbles & 15)) - 32) * unit, s);
}
FORMAT(iq4_xs, 256, 136, WHOLE_BYTES);

// A byte e, then 4-bit floats (E2M1) to be multiplied by 2^(e - 127). The table has twice their values, plus 12.
// The two smallest scales, which a float cannot hold in its usual form, count as 0.
INLINE void mxfp4(const uint8_t *at, size_t stride, sink *s) {
    static const uint8_t VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    vu words[4];
    load_columns(at, stride, words);
    vu exponent = words[0] & 255;
    emit_from_table(at + 1, stride, VALUES, (vf)((exponent - 1) << 23 & (vu)(exponent != 0)), s);
}
FORMAT(mxfp4, 32, 17, .runs = 1, .zero = 12, .top = 24);
