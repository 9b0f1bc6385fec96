// Q4_K on AVX2 without VNNI: the commonest format on the commonest CPU has arithmetic of its own.
//
// Activations have one scale for 256 columns, as in llama.cpp. The 6-bit scales of the weights can then stay whole
// numbers, and do the widening of the 16-bit sums. The minimums become one small product with the blocks' sums.
#include "q4_k.h"

#if HAS_OWN_Q4_K

#ifndef MT
#define MT 8
#endif
#ifndef TG
#define TG 4
#endif
enum {
    BYTES = 144,    // of a span of one row
    STRIP_TOKENS = MT, TILE_TOKENS = TG, // whose sums the registers have room for
};

// A span of one token.
typedef struct {
    int8_t values[SPAN];
    int16_t sums[BLOCKS]; // in the order 0, 2, 1, 3, 4, 6, 5, 7, in which the minimums are quickest to unpack
    float scale;
} activation_span;

// A span of LANES rows, turned as load_columns does it.
typedef struct {
    vu nibbles[4 * BLOCKS]; // each eight hold two blocks, low then high
    vu scales[BLOCKS];      // in both halves of a lane
    vu mins[BLOCKS / 2];    // two to a lane
    vf units[2];
} weight_span;

static void quantize_span(const float *x, activation_span *out) {
    vf peaks[4] = {splat(1e-25f)};
    for (int i = 0; i < SPAN; i += BLOCK)
        UNROLL for (int v = 0; v < 4; v++) peaks[v] = maximum(peaks[v], magnitude(load(x + i + v * LANES)));
    out->scale = highest_lane(maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]))) / INT8_MAX;
    const float per_scale = 1 / out->scale;
    for (int b = 0; b < BLOCKS; b++, x += BLOCK) {
        __m256i whole[4];
        UNROLL for (int v = 0; v < 4; v++) whole[v] = (__m256i)round_to_int(load(x + v * LANES) * per_scale);
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
        store(out->values + b * BLOCK, (vf)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
        out->sums[(b & 4) + (b & 1) * 2 + (b & 2) / 2] = sum_lanes((vi)whole[0] + (vi)whole[1] + (vi)whole[2] + (vi)whole[3]);
    }
}

static void prepare(const matrix *m, int64_t token, const float *x) {
    for (int64_t span = 0; span < m->columns / SPAN; span++)
        quantize_span(x + span * SPAN, (activation_span *)m->prepared + span * m->tokens + token);
    m->units[token] = 1;
}

// Multiplies the two halves of each lane by those of `factors`, and adds them.
INLINE vi widen(vi pairs, vi factors) { return (vi)_mm256_madd_epi16((__m256i)pairs, (__m256i)factors); }

// Byte `which` of each lane, in both of its halves.
INLINE vu twice(vu x, int which) {
    const vu picks = 0x80008000 + 0x10001 * (which + (vu){0, 4, 8, 12, 0, 4, 8, 12});
    return (vu)_mm256_shuffle_epi8((__m256i)x, (__m256i)picks);
}

INLINE void turn_scales(const uint8_t *at, size_t stride, weight_span *out) {
    vu words[4];
    load_columns(at, stride, words);
    split_f16(words[0], out->units);
    UNROLL for (int i = 0; i < BLOCKS; i++) out->scales[i] = twice(six_bits(words, SCALES, i / 4), i % 4);
    UNROLL for (int i = 0; i < BLOCKS / 2; i++) out->mins[i] = six_bits(words, MINIMUMS, i / 2) >> 8 * (i % 2) & 0x00FF00FF;
}

// An eighth of the nibbles.
INLINE void turn_nibbles(const uint8_t *at, size_t stride, int eighth, weight_span *out) {
    load_columns(at + 16 + 16 * eighth, stride, out->nibbles + 4 * eighth);
}

// Sixteen products of at most 15 and 127 fit in 16 bits, and those of a span, times 63, in 32.
INLINE void add_block(const weight_span *w, const activation_span *x, int even, const int high, vi sums[][VECTORS],
                      const int vectors, const int tokens) {
    vi dots[STRIP_TOKENS][VECTORS] = {0};
    UNROLL for (int k = 0; k < 8; k++) {
        vu bytes[VECTORS] = {0};
        UP_TO(v, vectors, VECTORS) bytes[v] = w[v].nibbles[4 * even + k] >> 4 * high & EACH_BYTE(15);
        UP_TO(t, tokens, STRIP_TOKENS) UP_TO(v, vectors, VECTORS)
            dots[t][v] = dot_step(dots[t][v], bytes[v], x[t].values + (even + high) * BLOCK, k);
    }
    UP_TO(t, tokens, STRIP_TOKENS) UP_TO(v, vectors, VECTORS) sums[t][v] += widen(dots[t][v], (vi)w[v].scales[even + high]);
}

INLINE vf add_span(const weight_span *w, const activation_span *x, vi sum, vf total) {
    vi lowered = {0};
    UNROLL for (int i = 0; i < BLOCKS / 2; i++) lowered += widen((vi)w->mins[i], broadcast32(x->sums + 2 * i));
    vf unscaled = _mm256_fnmadd_ps(to_float(lowered), w->units[MINIMUMS], to_float(sum) * w->units[SCALES]);
    return multiply_add(unscaled, splat(x->scale), total);
}

// Keeps the compiler from holding in registers what should go through L1, or it runs out of them.
#define THROUGH_MEMORY() __asm__("" ::: "memory")

// Each span is multiplied while the next is turned, as the two use different parts of the core.
INLINE void multiply_strip_by(strip w, const activation_span *x, vf *totals, const int tokens) {
    weight_span both[2], *now = both, *next = both + 1;
    turn_scales(w.at, w.stride, now);
    for (int i = 0; i < BLOCKS; i++) turn_nibbles(w.at, w.stride, i, now);
    UP_TO(t, tokens, STRIP_TOKENS) totals[t] = (vf){0};
    for (; w.columns > 0; w.columns -= SPAN, x += tokens) {
        streams ahead = {(uintptr_t)w.at + BYTES, w.stride, 0};
        const bool more = w.columns > SPAN;
        w.at += BYTES;
        vi sums[STRIP_TOKENS][VECTORS] = {0};
        DO_NOT_UNROLL for (int even = 0; even < BLOCKS; even += 2)
            UNROLL for (int high = 0; high < 2; high++) {
                ask_streams(&ahead, SPAN, BYTES);
                if (more) turn_nibbles(w.at, w.stride, even + high, next);
                THROUGH_MEMORY();
                add_block(now, x, even, high, sums, 1, tokens);
            }
        if (more) turn_scales(w.at, w.stride, next);
        UP_TO(t, tokens, STRIP_TOKENS) totals[t] = add_span(now, x + t, sums[t][0], totals[t]);
        weight_span *done = now;
        now = next, next = done;
    }
}

static void multiply_strip(const matrix *m, strip w, vf *totals) {
    UNROLL for (int n = 1; n <= STRIP_TOKENS; n++)
        if (n == m->tokens) multiply_strip_by(w, (const activation_span *)m->prepared, totals, n);
}

INLINE void multiply_group(const weight_span w[VECTORS], const vu (*bytes)[8][VECTORS], const activation_span *x, vf (*totals)[VECTORS],
                           lookahead *ahead, const int tokens) {
    vi sums[STRIP_TOKENS][VECTORS] = {0};
    DO_NOT_UNROLL for (int b = 0; b < BLOCKS; b++) {
        if (ahead->step) look_ahead(ahead);
        vi dots[STRIP_TOKENS][VECTORS] = {0};
        UNROLL for (int k = 0; k < 8; k++) {
            vu kept[VECTORS] = {bytes[b][k][0], bytes[b][k][1]};
            KEEP_IN_REGISTER(kept[0]); KEEP_IN_REGISTER(kept[1]);
            UP_TO(t, tokens, TILE_TOKENS) UP_TO(v, VECTORS, VECTORS) dots[t][v] = dot_step(dots[t][v], kept[v], x[t].values + b * BLOCK, k);
        }
        UP_TO(t, tokens, TILE_TOKENS) UP_TO(v, VECTORS, VECTORS) sums[t][v] += widen(dots[t][v], (vi)w[v].scales[b]);
    }
    UP_TO(t, tokens, TILE_TOKENS) UP_TO(v, VECTORS, VECTORS) totals[t][v] = add_span(w + v, x + t, sums[t][v], totals[t][v]);
}

static void multiply_tile(const matrix *m, const uint8_t *at, vf (*totals)[VECTORS]) {
    enum { LOOKING_GROUPS = 3 };
    const activation_span *x = (const activation_span *)m->prepared;
    lookahead ahead = {(uintptr_t)at + TILE * m->row_bytes, 0};
    for (int64_t left = m->columns; left > 0; left -= SPAN, at += BYTES, x += m->tokens) {
        weight_span w[VECTORS];
        vu bytes[BLOCKS][8][VECTORS];
        for (int v = 0; v < VECTORS; v++) {
            const uint8_t *rows = at + v * LANES * m->row_bytes;
            turn_scales(rows, m->row_bytes, w + v);
            for (int b = 0; b < BLOCKS; b += 2) {
                vu nibbles[8];
                load_block(rows + 16 + 16 * b, m->row_bytes, nibbles);
                UNROLL for (int k = 0; k < 16; k++) bytes[b + k / 8][k % 8][v] = nibbles[k % 8] >> k / 8 * 4 & EACH_BYTE(15);
            }
        }
        for (int64_t t = 0; t < m->tokens; t += TILE_TOKENS) {
            ahead.step = t < LOOKING_GROUPS * TILE_TOKENS ? TILE * BYTES / (BLOCKS * LOOKING_GROUPS) : 0;
            UNROLL for (int n = TILE_TOKENS; n > 0; n--)
                if (n == smaller(TILE_TOKENS, m->tokens - t)) multiply_group(w, bytes, x + t, totals + t, &ahead, n);
        }
    }
}

static const arithmetic ARITHMETIC = {STRIP_TOKENS, sizeof(activation_span), prepare, multiply_strip, multiply_tile, NULL};
const format q4_K_format = {"q4_K", &quantized_method, SPAN, BYTES, .arithmetic = &ARITHMETIC};

#endif
