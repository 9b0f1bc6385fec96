// Multiplies by Q4_K weights on AVX2 without VNNI. The commonest format on the commonest CPU has its own inner loop.
//
// Activations have one scale for 256 columns, as in llama.cpp. The 6-bit scales of the weights can then stay whole
// numbers, and do the widening of the 16-bit sums. The minimums become one small product with the blocks' sums.
#include "q4_k.h"

#if HAS_OWN_Q4_K

enum {
    BYTES = 144,     // of a span of one row: a chunk of scales, then two chunks of nibbles for each two blocks
    AT_ONCE = 5,     // tokens whose sums for a tile the registers have room for
};

// A span of one token.
typedef struct {
    int8_t values[SPAN];
    int16_t sums[BLOCKS]; // in the order 0, 2, 1, 3, 4, 6, 5, 7, in which the minimums are quickest to unpack
    float scale;
} activation_span;

// The unpacked scales and minimums of one span of LANES rows.
typedef struct {
    vu scales[BLOCKS];   // in both halves of a lane
    vu mins[BLOCKS / 2]; // two to a lane
    vf units[2];
} span_scales;

static void quantize_span(const float *x, activation_span *out) {
    vf peaks[4] = {splat(1e-25f)};
    for (int i = 0; i < SPAN; i += BLOCK)
        UNROLL for (int v = 0; v < 4; v++) peaks[v] = maximum(peaks[v], magnitude(load(x + i + v * LANES)));
    out->scale = highest_lane(maximum(maximum(peaks[0], peaks[1]), maximum(peaks[2], peaks[3]))) / INT8_MAX;
    const float per_scale = 1 / out->scale;
    for (int b = 0; b < BLOCKS; b++, x += BLOCK) {
        __m256i whole[4];
        UNROLL for (int v = 0; v < 4; v++) whole[v] = (__m256i)round_to_int(load(x + v * LANES) * per_scale);
        __m256i bytes =
            _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]), _mm256_packs_epi32(whole[2], whole[3]));
        store(out->values + b * BLOCK,
              (vf)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
        out->sums[(b & 4) + (b & 1) * 2 + (b & 2) / 2] =
            sum_lanes((vi)whole[0] + (vi)whole[1] + (vi)whole[2] + (vi)whole[3]);
    }
}

static void prepare(const matrix *m, int64_t token, const float *x) {
    for (int64_t span = 0; span < m->columns / SPAN; span++)
        quantize_span(x + span * SPAN, (activation_span *)m->prepared + span * m->tokens + token);
    m->units[token] = 1;
}

// Multiplies the two halves of each lane by those of `by`, and adds them.
INLINE vi widen(vi pairs, vi by) { return (vi)_mm256_madd_epi16((__m256i)pairs, (__m256i)by); }

// Byte `which` of each lane, in both of its halves.
INLINE vu twice(vu x, int which) {
    const vu picks = 0x80008000 + 0x10001 * (which + (vu){0, 4, 8, 12, 0, 4, 8, 12});
    return (vu)_mm256_shuffle_epi8((__m256i)x, (__m256i)picks);
}

INLINE block block_of(place at, int vector, int number) {
    return (block){after_rows(at, vector * LANES, BYTES), number / 4, number % 4};
}

INLINE void unpack_scales(place at, int vector, span_scales *out) {
    split_f16(word_of(block_of(at, vector, 0), 0, 0), out->units);
    UNROLL for (int i = 0; i < BLOCKS; i++) {
        const block b = block_of(at, vector, i);
        out->scales[i] = twice(six_bits(b, SCALES), b.quarter);
        if (b.quarter < 2) out->mins[2 * b.half + b.quarter] = six_bits(b, MINIMUMS) >> 8 * b.quarter & 0x00FF00FF;
    }
}

// A span of a tile. With many tokens its nibbles are split once for all of them, and with few as they are used.
typedef struct {
    place at;
    span_scales scales[VECTORS];
    vu bytes[BLOCKS][8][VECTORS];
} span;

INLINE vu nibbles_of(place at, int even, const int high, int k, int vector) {
    return nibbles(word_of(block_of(at, vector, 0), 1 + even, k), high);
}

// Nothing overflows: 16 products of at most 15 x 127 fit in 16 bits, and a span's, times 63, fit in 32.
INLINE void add_block(const span *w, const activation_span *x, int even, const int high, vi sums[][VECTORS],
                      const bool split, const int tokens) {
    const int number = even + high;
    vi dots[AT_ONCE][VECTORS] = {0};
    UNROLL for (int k = 0; k < 8; k++) {
        vu bytes[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            bytes[v] = split ? w->bytes[number][k][v] : nibbles_of(w->at, even, high, k, v);
            KEEP_IN_REGISTER(bytes[v]);
        }
        UP_TO(t, tokens, AT_ONCE) EACH(v, VECTORS)
            dots[t][v] = dot_step(dots[t][v], bytes[v], x[t].values + number * BLOCK, k);
    }
    UP_TO(t, tokens, AT_ONCE) EACH(v, VECTORS) sums[t][v] += widen(dots[t][v], (vi)w->scales[v].scales[number]);
}

INLINE vf add_span(const span_scales *w, const activation_span *x, vi sum, vf total) {
    vi lowered = {0};
    UNROLL for (int i = 0; i < BLOCKS / 2; i++) lowered += widen((vi)w->mins[i], broadcast32(x->sums + 2 * i));
    vf unscaled = _mm256_fnmadd_ps(to_float(lowered), w->units[MINIMUMS], to_float(sum) * w->units[SCALES]);
    return multiply_add(unscaled, splat(x->scale), total);
}

// At each block this prefetches two of the four planes, or all four with `all_planes`.
INLINE void multiply_group(const span *w, const activation_span *x, tile_totals *totals, lookahead ahead,
                           bool all_planes, const bool split, const int tokens) {
    vi sums[AT_ONCE][VECTORS] = {0};
    DO_NOT_UNROLL for (int even = 0; even < BLOCKS; even += 2)
        UNROLL for (int high = 0; high < 2; high++) {
            LOAD_AFRESH();
            if (ahead.at)
                UP_TO(i, all_planes ? PLANES : 2, PLANES) prefetch(ahead.at + (even + high) * LINE + i * ahead.plane);
            add_block(w, x, even, high, sums, split, tokens);
        }
    UP_TO(t, tokens, AT_ONCE) EACH(v, VECTORS)
        totals[t][v] = add_span(w->scales + v, x + t, sums[t][v], totals[t][v]);
}

// `size` is the number of tokens if they form one group whose size is known when compiling, and otherwise 0.
INLINE void multiply_tile(const matrix *m, place at, lookahead ahead, tile_totals *totals, const bool split,
                          const int size) {
    const int64_t tokens = size ? size : m->tokens, each = group_size(tokens, AT_ONCE);
    const activation_span *x = (const activation_span *)m->prepared;
    for (int64_t left = m->row_pieces; left;
         left--, x += tokens, at = after_pieces(at, 1, BYTES), ahead.at += BLOCKS * LINE) {
        span w;
        w.at = at;
        look_ahead(&ahead, 1);
        UNROLL for (int v = 0; v < VECTORS; v++) unpack_scales(at, v, w.scales + v);
        for (int even = 0; even < BLOCKS && split; even += 2)
            UNROLL for (int k = 0; k < 8; k++)
                EACH(v, VECTORS) EACH(high, 2) w.bytes[even + high][k][v] = nibbles_of(at, even, high, k, v);
        if (size) multiply_group(&w, x, totals, ahead, true, split, size);
        for (int64_t t = 0; t < tokens && !size; t += each) {
            const lookahead half = {t > each ? 0 : ahead.at + (t ? 2 * ahead.plane : 0), ahead.plane};
            UNROLL for (int n = AT_ONCE; n > 0; n--)
                if (n == smaller(each, tokens - t)) multiply_group(&w, x + t, totals + t, half, false, split, n);
        }
    }
}

static void multiply_few(const matrix *m, place tile, lookahead ahead, tile_totals *totals) {
    UNROLL for (int n = 1; n <= AT_ONCE; n++)
        if (n == m->tokens) multiply_tile(m, tile, ahead, totals, false, n);
    if (m->tokens > AT_ONCE) multiply_tile(m, tile, ahead, totals, false, 0);
}

static void multiply_many(const matrix *m, place tile, lookahead ahead, tile_totals *totals) {
    multiply_tile(m, tile, ahead, totals, true, 0);
}

static const arithmetic ARITHMETIC = {2 * AT_ONCE, sizeof(activation_span), prepare, multiply_few, multiply_many, NULL,
                                      NULL};
const format q4_K_format = {"q4_K", &quantized_method, SPAN, BYTES, .arithmetic = &ARITHMETIC};

#endif
