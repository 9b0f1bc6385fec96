// Implements the kernels' SIMD functions on 64-bit ARM with the dot-product extension, with or without i8mm.
#pragma once

#include <arm_neon.h>

#ifdef __ARM_FEATURE_MATMUL_INT8
#define INSTRUCTION_SET "neon-i8mm"
#else
#define INSTRUCTION_SET "neon"
#endif

enum { NARROW = 6, FEW_VECTORS = 1, GROUP = 4 };

#define KEEP_IN_REGISTER(x) (void)(x)

INLINE vf multiply_add(vf a, vf b, vf c) { return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE vf maximum(vf a, vf b) { return (vf)vmaxnmq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE vi round_to_int(vf x) { return (vi)vcvtnq_s32_f32((float32x4_t)x); }
INLINE vf load_f16(const void *from) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }
INLINE vu load_halves(const void *from) { return (vu)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }
INLINE vu load_bytes(const void *from) {
    return (vu)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8((uint32_t)load32(from)))));
}
INLINE vi load_signed_bytes(const void *from) { return (vi)(load_bytes(from) << 24) >> 24; }
INLINE void store_f16(void *to, vf x) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x))); }
INLINE void store_bytes(void *to, vi x) {
    const int16x4_t halves = vmovn_s32((int32x4_t)x);
    const int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(to, &bytes, LANES);
}
INLINE float highest_lane(vf x) { return vmaxvq_f32((float32x4_t)x); }
INLINE int32_t sum_lanes(vi x) { return vaddvq_s32((int32x4_t)x); }

INLINE quad sum_each(const vf x[4]) {
    return (quad)vpaddq_f32(vpaddq_f32((float32x4_t)x[0], (float32x4_t)x[1]),
                            vpaddq_f32((float32x4_t)x[2], (float32x4_t)x[3]));
}

INLINE void load_columns(const uint8_t *at, size_t stride, vu out[4]) {
    uint32x4_t rows[4];
    UNROLL for (int r = 0; r < 4; r++) rows[r] = vreinterpretq_u32_u8(vld1q_u8((const void *)(at + r * stride)));
    uint32x4x2_t even = vzipq_u32(rows[0], rows[2]), odd = vzipq_u32(rows[1], rows[3]);
    UNROLL for (int half = 0; half < 2; half++) {
        out[2 * half] = (vu)vzip1q_u32(even.val[half], odd.val[half]);
        out[2 * half + 1] = (vu)vzip2q_u32(even.val[half], odd.val[half]);
    }
}

INLINE void interleave(vu a, vu b, vu out[2]) {
    out[0] = (vu)vzip1q_u16((uint16x8_t)a, (uint16x8_t)b);
    out[1] = (vu)vzip2q_u16((uint16x8_t)a, (uint16x8_t)b);
}

INLINE void store_apart(void *to, UNUSED size_t stride, vu x) { store(to, (vf)x); }

INLINE void split_f16(vu pairs, vf out[2]) {
    UNROLL for (int i = 0; i < 2; i++)
        out[i] = (vf)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)(pairs >> 16 * i))));
}

INLINE vu look_up(const uint8_t table[16], vu indexes) { return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indexes); }

INLINE vu gather(const uint32_t *table, vu at) { return (vu){table[at[0]], table[at[1]], table[at[2]], table[at[3]]}; }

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

#ifdef __ARM_FEATURE_MATMUL_INT8
// One instruction of i8mm multiplies eight columns of two tokens by those of two rows. These sums are whole
// numbers, so they equal dot_step's, and a token's bits do not depend on whether it had a partner.
#define HAS_PAIRED_DOT
INLINE void paired_dot(vi *rows_01, vi *rows_23, const vu weights[2], const int8_t *one, const int8_t *other) {
    const int8x16_t tokens = vcombine_s8(vld1_s8(one), vld1_s8(other));
    const uint32x4x2_t rows = vzipq_u32((uint32x4_t)weights[0], (uint32x4_t)weights[1]);
    *rows_01 = (vi)vmmlaq_s32((int32x4_t)*rows_01, tokens, (int8x16_t)rows.val[0]);
    *rows_23 = (vi)vmmlaq_s32((int32x4_t)*rows_23, tokens, (int8x16_t)rows.val[1]);
}

// The four rows' sums for the first token, or for the second.
INLINE vi one_of_pair(vi rows_01, vi rows_23, int second) {
    const int64x2_t low = (int64x2_t)rows_01, high = (int64x2_t)rows_23;
    return (vi)(second ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
}
#endif

INLINE vf dot_finish(vi sum, vi scale) { return to_float(sum) * (vf)scale; }
