// Q4_K and Q5_K: 256 weights in eight blocks, each with a 6-bit scale and a 6-bit minimum.
#include "emit.h"

// Two F16 multipliers, one for the scales and one for the minimums, then three words. Blocks 0 to 3 have a
// byte of the first word for their scale and one of the second for their minimum. Blocks 4 to 7 have a
// nibble of the third for each, and take their top bits from what the first four left over.
INLINE void load_scales(const uint8_t *at, size_t stride, vf scales[8], vf mins[8]) {
    vf scale_unit = load_f16_column(at, stride), min_unit = -load_f16_column(at + 2, stride);
    vu words[4];
    load_columns(at, stride, words);
    UNROLL for (int kind = 0; kind < 2; kind++) {
        vu first = words[1 + kind] & EACH_BYTE(63);
        vu last = (words[3] >> 4 * kind & EACH_BYTE(15)) | (words[1 + kind] >> 2 & EACH_BYTE(48));
        UNROLL for (int i = 0; i < 8; i++) {
            vf whole = to_float((vi)((i < 4 ? first : last) >> 8 * (i % 4) & 255));
            (kind ? mins : scales)[i] = whole * (kind ? min_unit : scale_unit);
        }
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
            weight_block b = {.scale = scales[i + high], .second = mins[i + high]};
            UNROLL for (int k = 0; k < 8; k++) {
                b.bytes[k] = nibbles[k] >> 4 * high & EACH_BYTE(15);
                if (five_bits) b.bytes[k] |= (high ? fifths[k] << 3 : fifths[k] << 4) & EACH_BYTE(16);
                if (five_bits && high) fifths[k] >>= 2;
            }
            emit(s, &b);
        }
    }
}

INLINE void q4_K(const uint8_t *at, size_t stride, sink *s) { with_mins(at, stride, s, false); }
FORMAT(q4_K, 256, 144, MINS, 0, 15);

INLINE void q5_K(const uint8_t *at, size_t stride, sink *s) { with_mins(at, stride, s, true); }
FORMAT(q5_K, 256, 176, MINS, 0, 31);
