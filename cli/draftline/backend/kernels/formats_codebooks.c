// Unpacks the IQ1, IQ2 and IQ3 formats, in which a number picks the sizes of four or eight weights from a codebook.
#include "codebooks.h" // written by codebooks.py
#include "unpack.h"

// A weight's byte is looked up by its rank in the codebook's entry, plus 8 if its sign bit is set.
#define SIGNED(zero, a, b, c, d, e, f, g, h)                                         \
    {zero + a, zero + b, zero + c, zero + d, zero + e, zero + f, zero + g, zero + h, \
     zero - a, zero - b, zero - c, zero - d, zero - e, zero - f, zero - g, zero - h}
static const uint8_t IQ2_VALUES[16] = SIGNED(43, 8, 25, 43, 0, 0, 0, 0, 0);
static const uint8_t IQ3_XXS_VALUES[16] = SIGNED(62, 4, 12, 20, 28, 36, 44, 52, 62);
static const uint8_t IQ3_S_VALUES[16] = SIGNED(15, 1, 3, 5, 7, 9, 11, 13, 15);

// Bit i of `signs` is the sign of a block's column i. The product has four copies of four bits, 7 apart, which puts
// bit j at bit 3 of byte j.
INLINE vu with_signs(const uint8_t values[16], vu ranks, vu signs, int k) {
    return look_up(values, ranks | ((signs >> 4 * k & 15) * 0x01020408 & EACH_BYTE(8)));
}

// Each byte has seven signs, and gets an eighth that makes their number even.
INLINE vu with_parity(vu sevens) {
    vu odd = sevens ^ sevens << 4;
    odd ^= odd << 2;
    return sevens | ((odd ^ odd << 1) & EACH_BYTE(128));
}

// A word has four times seven signs, and a scale in its top nibble.
INLINE vu signs_of_word(vu x) {
    return with_parity((x & 0x7F) | (x << 1 & 0x7F00) | (x << 2 & 0x7F0000) | (x << 3 & 0x7F000000));
}

INLINE vu byte_of(vu x, int which) { return x >> 8 * which & 255; }
INLINE factors odd_scale(vu half_of_it, vf unit) { return (factors){.scale = to_float((vi)(2 * half_of_it + 1)) * unit}; }

// This block's share of an array that begins at a word of the body, and has a word, two bytes or a byte for each
// block. Other blocks' bytes may be left above it.
INLINE vu own_word(block b, int first) { return word_at(b, first + number_of(b)); }
INLINE vu own_pair(block b, int first) { return word_at(b, first + 2 * b.half + b.quarter / 2) >> b.quarter % 2 * 16; }
INLINE vu own_byte(block b, int first) { return word_at(b, first + b.half) >> 8 * b.quarter; }
// One of this block's two words, in an array at the body's start.
INLINE vu one_of_two(block b, int which) { return word_of(b, 2 * b.half, 2 * b.quarter + which); }

// IQ2_XXS is an F16 unit, then two words for each block: four entries' numbers, and their signs.
INLINE vu iq2_xxs_bytes(block b, int k) {
    const vu entry = gather(IQ2_XXS_CODEBOOK, byte_of(one_of_two(b, 0), k / 2));
    return with_signs(IQ2_VALUES, nibbles(entry, k % 2), signs_of_word(one_of_two(b, 1)), k);
}
INLINE factors iq2_xxs_factors(block b, UNUSED int run) {
    return odd_scale(one_of_two(b, 1) >> 28, extra_f16(b, 0) * 0.125f);
}
PANEL_FORMAT(iq2_xxs, 256, 66, EXTRAS_FIRST, .runs = 1, .zero = 43, .top = 86);

// IQ2_XS is the unit, then 9 bits of an entry's number and 7 signs for each 8 columns, then a nibble for each run.
INLINE vu iq2_xs_bytes(block b, int k) {
    const vu both = one_of_two(b, k / 4), entry = gather(IQ2_XS_CODEBOOK, both >> k / 2 % 2 * 16 & 511);
    return with_signs(IQ2_VALUES, nibbles(entry, k % 2), with_parity(both >> 9 & 0x7F007F), k / 2 % 2 * 4 + k % 2);
}
INLINE factors iq2_xs_factors(block b, int run) {
    const vu scales = extra_half(b, 2 + 4 * b.half + b.quarter / 2 * 2);
    return odd_scale(scales >> (b.quarter % 2 * 8 + 4 * run) & 15, extra_f16(b, 0) * 0.125f);
}
PANEL_FORMAT(iq2_xs, 256, 74, UNIT_FIRST, .runs = 2, .zero = 43, .top = 86);

// IQ2_S is the unit, the low bytes of 32 entries' numbers, the signs, the numbers' top two bits, and a nibble for each run.
INLINE vu iq2_s_bytes(block b, int k) {
    const vu number = byte_of(own_word(b, 0), k / 2) | (own_byte(b, 16) >> k / 2 * 2 & 3) << 8;
    return with_signs(IQ2_VALUES, nibbles(gather(IQ2_S_CODEBOOK, number), k % 2), own_word(b, 8), k);
}
INLINE factors iq2_s_factors(block b, int run) {
    return odd_scale(own_byte(b, 18) >> 4 * run & 15, extra_f16(b, 0) * 0.125f);
}
PANEL_FORMAT(iq2_s, 256, 82, EXTRAS_FIRST, .runs = 2, .zero = 43, .top = 86);

// IQ3_XXS is the unit, 64 entries' numbers, and a word of signs for each block.
INLINE vu iq3_xxs_bytes(block b, int k) {
    const vu entry = gather(IQ3_XXS_CODEBOOK, byte_of(one_of_two(b, k / 4), k % 4));
    return with_signs(IQ3_XXS_VALUES, entry, signs_of_word(own_word(b, 16)), k);
}
INLINE factors iq3_xxs_factors(block b, UNUSED int run) {
    return odd_scale(own_word(b, 16) >> 28, extra_f16(b, 0) * 0.25f);
}
PANEL_FORMAT(iq3_xxs, 256, 98, EXTRAS_FIRST, .runs = 1, .zero = 62, .top = 124);

// IQ3_S is the unit, the low bytes of 64 entries' numbers, their ninth bits, the signs, and a nibble for each block.
// The last two blocks' signs are among the extra bytes.
INLINE vu iq3_s_bytes(block b, int k) {
    const vu number = byte_of(one_of_two(b, k / 4), k % 4) | (own_byte(b, 16) >> k & 1) << 8;
    const vu signs = number_of(b) < 6 ? own_word(b, 18) : extra_word(b, 2 + b.quarter % 2 * 4);
    return with_signs(IQ3_S_VALUES, gather(IQ3_S_CODEBOOK, number), signs, k);
}
INLINE factors iq3_s_factors(block b, UNUSED int run) {
    return odd_scale(extra_half(b, 10 + 2 * b.half) >> 4 * b.quarter & 15, extra_f16(b, 0));
}
PANEL_FORMAT(iq3_s, 256, 110, UNIT_FIRST, .runs = 1, .zero = 15, .top = 30);

// In IQ1 a weight is -1, 0 or 1, and a bit for a whole entry adds an eighth to that or takes it away. These are eighths.
INLINE vu iq1_bytes(block b, int k, vu top_bits, vu takes_away) {
    static const uint8_t VALUES[16] = {2, 10, 18, 0, 0, 8, 16};
    const vu entry = gather(IQ1_S_CODEBOOK, byte_of(own_word(b, 0), k / 2) | (top_bits & 7) << 8);
    return look_up(VALUES, nibbles(entry, k % 2) | (-(takes_away & 1) & EACH_BYTE(4)));
}

// IQ1_S is the unit, the low bytes of 32 entries' numbers, and 16 bits for each block: three more bits of each
// number, three of a scale, and the one for the eighth.
INLINE vu iq1_s_bytes(block b, int k) { return iq1_bytes(b, k, own_pair(b, 8) >> k / 2 * 3, own_pair(b, 8) >> 15); }
INLINE factors iq1_s_factors(block b, UNUSED int run) {
    return odd_scale(own_pair(b, 8) >> 12 & 7, extra_f16(b, 0) * 0.125f);
}
PANEL_FORMAT(iq1_s, 256, 50, EXTRAS_FIRST, .runs = 1, .zero = 9, .top = 18);

// IQ1_M is the low bytes, then a nibble for each entry with three more bits and the one for the eighth. Last come four
// times 16 bits, each with four runs' scales of three bits, and then a nibble of the unit.
INLINE vu iq1_m_bytes(block b, int k) {
    const vu nibble = own_pair(b, 8) >> k / 2 * 4;
    return iq1_bytes(b, k, nibble, nibble >> 3);
}
INLINE factors iq1_m_factors(block b, int run) {
    vu bits = {0};
    EACH(i, 4) bits |= extra_half(b, 2 * i) >> 12 << 4 * i;
    vf unit[2];
    split_f16(bits, unit);
    const vu scales = extra_half(b, 4 * b.half + b.quarter / 2 * 2);
    return odd_scale(scales >> (b.quarter % 2 * 6 + 3 * run) & 7, unit[0] * 0.125f);
}
PANEL_FORMAT(iq1_m, 256, 56, EXTRAS_LAST, .runs = 2, .zero = 9, .top = 18);
