// The vector layer on 64-bit ARM with the dot-product extension.
#pragma once

#include <arm_neon.h>

enum { NARROW = 6, GROUP = 4 };

#define KEEP_IN_REGISTER(x) (void)(x)

INLINE vf multiply_add(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf maximum(vf a, vf b) { return (vf)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vi round_to_int(vf x) { return (vi)vcvtnq_s32_f32((float32x4_t)x); }
INLINE vf load_f16(const void *from) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE float highest_lane(vf x) { return vmaxvq_f32((float32x4_t)x); }
INLINE int32_t sum_lanes(vi x) { return vaddvq_s32((int32x4_t)x); }

INLINE quad sum_each(const vf x[4]) {
    return (quad)vpaddq_f32(vpaddq_f32((float32x4_t)x[0], (float32x4_t)x[1]),
                            vpaddq_f32((float32x4_t)x[2], (float32x4_t)x[3]));
}

INLINE void load_columns(const uint8_t *at, size_t stride, vu out[4]) {
    uint32x4_t rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = vreinterpretq_u32_u8(vld1q_u8(at + r * stride));
    uint32x4x2_t even = vzipq_u32(rows[0], rows[2]), odd = vzipq_u32(rows[1], rows[3]);
    UNROLL for (int half = 0; half < 2; half++) {
        out[2 * half] = (vu)vzip1q_u32(even.val[half], odd.val[half]);
        out[2 * half + 1] = (vu)vzip2q_u32(even.val[half], odd.val[half]);
    }
}

INLINE vf load_f16_column(const uint8_t *at, size_t stride) {
    int16x4_t halves = {load16(at), load16(at + stride), load16(at + 2 * stride), load16(at + 3 * stride)};
    return (vf)vcvt_f32_f16(vreinterpret_f16_s16(halves));
}

// Both sides of this dot product are signed, which suits every format: the others' bytes are below 128.
#define DOT_IN_16_BITS 0
#define DOT_SIGNED_WEIGHTS 1

INLINE vi broadcast32(const void *from) { return load32(from) + (vi){0}; }

INLINE vi dot_step(vi sum, vu weights, const int8_t *activations, int k) {
    int8x16_t sixteen = vld1q_s8(activations + k / 4 * 16);
#define BY_LANE(lane) (vi)vdotq_laneq_s32((int32x4_t)sum, (int8x16_t)weights, sixteen, lane)
    return k % 4 == 0 ? BY_LANE(0) : k % 4 == 1 ? BY_LANE(1) : k % 4 == 2 ? BY_LANE(2) : BY_LANE(3);
#undef BY_LANE
}

INLINE vf dot_finish(vi sum, const void *scale) { return to_float(sum) * (vf)broadcast32(scale); }
