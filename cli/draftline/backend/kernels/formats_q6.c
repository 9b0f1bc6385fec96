// Q6_K: 256 weights, with a signed byte as the scale of each 16.
#include "emit.h"

// 128 bytes of nibbles, 64 of top bits, 16 scales, and their F16 multiplier. Each half of the weights has
// half of each. Its four blocks are the low nibbles of its 64 bytes and then the high ones, and block i
// has bits 2i and 2i+1 of its 32 bytes of top bits.
INLINE void q6_K(const uint8_t *at, size_t stride, sink *s) {
    vf unit = load_f16_column(at + 208, stride);
    vu scales[4], tops[8], nibbles[2][8];
    load_columns(at + 192, stride, scales);
    DO_NOT_UNROLL for (int half = 0; half < 2; half++) {
        load_block(at + 128 + 32 * half, stride, tops);
        UNROLL for (int i = 0; i < 4; i++) {
            if (i < 2) load_block(at + 64 * half + 32 * i, stride, nibbles[i]);
            vu pair = scales[2 * half + i / 2] >> 16 * (i % 2);
            weight_block b = {
                .scale = to_float((vi)(pair << 24) >> 24) * unit,
                .second = to_float((vi)(pair << 16) >> 24) * unit,
            };
            UNROLL for (int k = 0; k < 8; k++) {
                vu top = i == 3 ? tops[k] >> 2 : tops[k] << (4 - 2 * i % 6);
                b.bytes[k] = (nibbles[i % 2][k] >> 4 * (i / 2) & EACH_BYTE(15)) | (top & EACH_BYTE(48));
            }
            emit(s, &b);
        }
    }
}
FORMAT(q6_K, 256, 210, HALVES, 32, 63);
