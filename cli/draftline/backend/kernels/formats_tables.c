// Unpacks IQ4_NL, IQ4_XS and MXFP4, in which each four bits index a table of 16 unevenly spaced values.
#include "unpack.h"

#define B(value) (uint8_t)((value) + WHOLE_BYTE_ZERO)
static const uint8_t IQ4_VALUES[16] = {B(-127), B(-104), B(-83), B(-65), B(-49), B(-35), B(-22), B(-10),
                                       B(1),    B(13),   B(25),  B(38),  B(53),  B(69),  B(89),  B(113)};
#undef B

// IQ4_NL is an F16 scale, then the nibbles.
INLINE vu iq4_nl_bytes(block b, int k) { return look_up(IQ4_VALUES, chunk_nibbles(b, 4 * b.half + b.quarter, k)); }
INLINE factors iq4_nl_factors(block b, UNUSED int run) { return (factors){.scale = extra_f16(b, 0)}; }
FORMAT(iq4_nl, 32, 18, EXTRAS_FIRST, WHOLE_BYTES);

// IQ4_XS has eight blocks like IQ4_NL's. Each scale is a 6-bit number, less 32, times one F16. After that F16
// come the scales' top two bits, then their nibbles, then the blocks.
#define iq4_xs_bytes iq4_nl_bytes
INLINE factors iq4_xs_factors(block b, UNUSED int run) {
    const vu top = move_bits(extra_half(b, 2) >> 8 * b.half, 2 * b.quarter, 4) & 48;
    const vu low = extra_half(b, 4 + 2 * b.half) >> 4 * b.quarter & 15;
    return (factors){.scale = to_float((vi)(top | low) - 32) * extra_f16(b, 0)};
}
FORMAT(iq4_xs, 256, 136, EXTRAS_FIRST, WHOLE_BYTES);

// MXFP4 is a byte e, then 4-bit floats (E2M1) to be multiplied by 2^(e - 127). The table has twice their
// values, plus 12.
INLINE vu mxfp4_bytes(block b, int k) {
    static const uint8_t VALUES[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up(VALUES, chunk_nibbles(b, 0, k));
}

// The two smallest scales, which a float cannot hold in its usual form, count as 0.
INLINE factors mxfp4_factors(block b, UNUSED int run) {
    const vu exponent = load_bytes(b.at.extra);
    return (factors){.scale = (vf)((exponent - 1) << 23 & (vu)(exponent != 0))};
}
FORMAT(mxfp4, 32, 17, EXTRAS_FIRST, .runs = 1, .zero = 12, .top = 24);
