// Multiplies by Q4_K and Q6_K weights on x86. They make up Q4_K_M, the commonest quant, so have their own loop.
//
// Activations have one scale for 256 columns, as in llama.cpp. The small scales of the weights can then stay whole
// numbers, and one instruction applies each to a 16-bit dot product. The minimums become one small product with the
// blocks' sums. Floats are needed only once a span.
#include "spans.h"

#if HAS_SPAN_LOOP

// A span of a tile. With many tokens its bytes are unpacked once for all of them, and with few as they are used.
typedef struct {
    vu bytes[BLOCKS][8][VECTORS];
    vi starts[BLOCKS][VECTORS];     // cancel Winograd's w0 * w1
    vu scales[2 * BLOCKS][VECTORS]; // in each half of a lane that holds a dot product
    vu mins[BLOCKS / 2][VECTORS];   // two to a lane
    vf units[VECTORS][2];
    place at;
    lookahead ahead;
} span;

typedef enum { PACKED, UNPACKED } source;

INLINE block block_of(const unpacker f, place at, int vector, int half, int quarter) {
    return (block){after_rows(at, vector * LANES, f.bytes), half, quarter};
}

// Puts byte `which` of each lane in the low or the high byte of each half that holds a dot product.
INLINE vu spread(vu x, int which, bool high) {
    const vu half = ((vu)lane_numbers() % 4 * 4 + which) << 8 * high | 0x80 << 8 * !high;
    return shuffle_bytes(x, DOT_IN_16_BITS ? half * 0x10001 : half | 0x80800000);
}

INLINE void unpack_scales(const unpacker f, span *w, int v) {
    const block first = block_of(f, w->at, v, 0, 0);
    if (f.coding.mins)
        split_f16(word_of(first, 0, 0), w->units[v]);
    else
        w->units[v][SCALES] = extra_f16(first, 0);
    EACH(i, BLOCKS) {
        const block b = block_of(f, w->at, v, i / 4, i % 4);
        if (f.coding.mins) {
            w->scales[i][v] = spread(six_bits(b, SCALES), b.quarter, false);
            if (b.quarter < 2) w->mins[2 * b.half + b.quarter][v] = six_bits(b, MINIMUMS) >> 8 * b.quarter & 0x00FF00FF;
        } else {
            const vu four = run_bytes(b, Q6_K_SCALES_CHUNK);
            EACH(run, 2) w->scales[2 * i + run][v] = (vu)((half_lanes)spread(four, i % 2 * 2 + run, true) >> 8);
        }
    }
}

INLINE vi winograd_step(vi sum, const vu bytes[2], vi even, vi odd) {
    return dot_add(sum, (vu)((byte_lanes)bytes[0] + (byte_lanes)odd), (vi)((byte_lanes)bytes[1] + (byte_lanes)even));
}

INLINE void unpack_bytes(const unpacker f, span *w) {
    const vi even = same_bytes(EVEN_OFFSET), odd = same_bytes(ODD_OFFSET);
    place at = w->at;
    DO_NOT_UNROLL for (int half = 0; half < 2; half++)
        EACH(quarter, 4) EACH(v, VECTORS) {
            __asm__("" : "+r"(at.body), "+r"(at.plane)); // See for_blocks.
            vi products = {0};
            EACH(pair, 4) {
                vu bytes[2];
                EACH(i, 2) bytes[i] = f.bytes_of(block_of(f, at, v, half, quarter), 2 * pair + i);
                EACH(i, 2) w->bytes[4 * half + quarter][2 * pair + i][v] = bytes[i];
                if (suits_winograd(f.coding)) products = winograd_step(products, bytes, even, odd);
            }
            if (suits_winograd(f.coding)) w->starts[4 * half + quarter][v] = products;
        }
}

// Without VNNI, a half's dot product has at most 16 terms of 15 x 127, or 8 of 32 x 127, so it fits in 16 bits. With
// VNNI, quantize_spans.c sees to that. A span's sum of those, times a scale, fits in 32 bits.
INLINE void add_block(const unpacker f, const span *w, block b, int number, const activation_span *x,
                      vi sums[][VECTORS], const source from, const int tokens) {
    const bool winograd = from == UNPACKED && suits_winograd(f.coding);
    const int runs = f.coding.runs, words = 8 / runs;
    UP_TO(run, runs, 2) {
        vi dots[AT_ONCE][VECTORS] = {0};
        UP_TO(t, f.coding.zero || winograd ? tokens : 0, AT_ONCE) EACH(v, VECTORS) {
            dots[t][v] = broadcast32(x[t].starts + number * runs + run);
            if (winograd) dots[t][v] -= w->starts[number][v];
        }
        UP_TO(step, winograd ? words / 2 : words, 8) {
            const int k = winograd ? 2 * step : run * words + step;
            vu bytes[VECTORS][2];
            EACH(v, VECTORS) UP_TO(i, 1 + winograd, 2) {
                bytes[v][i] = from == UNPACKED ? w->bytes[number][k + i][v]
                                               : f.bytes_of(block_of(f, b.at, v, b.half, b.quarter), k);
                KEEP_IN_REGISTER(bytes[v][i]);
            }
            UP_TO(t, tokens, AT_ONCE) EACH(v, VECTORS) {
                const int8_t *values = x[t].values + number * BLOCK;
                dots[t][v] = winograd ? winograd_step(dots[t][v], bytes[v], broadcast32(values + 4 * k),
                                                      broadcast32(values + 4 * k + 4))
                                      : dot_step(dots[t][v], bytes[v][0], values, k);
            }
        }
        UP_TO(t, tokens, AT_ONCE) EACH(v, VECTORS)
            sums[t][v] = pair_add(sums[t][v], dots[t][v], (vi)w->scales[number * runs + run][v]);
        LOAD_AFRESH();
    }
}

INLINE vf add_span(const unpacker f, const span *w, int v, const activation_span *x, vi sum, vf total) {
    vf unscaled = to_float(sum) * w->units[v][SCALES];
    if (f.coding.mins) {
        vi lowered = {0};
        EACH(i, BLOCKS / 2) lowered = pair_add(lowered, (vi)w->mins[i][v], broadcast32(x->sums + 2 * i));
        unscaled = multiply_add(-to_float(lowered), w->units[v][MINIMUMS], unscaled);
    }
    return multiply_add(unscaled, splat(x->scale), total);
}

// Meanwhile it prefetches 0, 2 or 4 planes of a span further on, a little at each block.
INLINE void multiply_group(const unpacker f, span *w, const activation_span *x, tile_totals *totals, int planes,
                           const source from, const int tokens) {
    const int step = chunks_of(f.bytes) * LINE / BLOCKS, unrolled = from == PACKED ? 4 : 1;
    vi sums[AT_ONCE][VECTORS] = {0};
    place at = w->at;
    uintptr_t ahead = w->ahead.at;
    DO_NOT_UNROLL for (int turn = 0; turn < BLOCKS / unrolled; turn++)
        UP_TO(quarter, unrolled, 4) {
            __asm__("" : "+r"(at.body), "+r"(at.plane), "+r"(ahead));
            const int lines = pieces((quarter + 1) * step, 64) - pieces(quarter * step, 64);
            EACH(pair, 2)
                if (planes > 2 * pair) UP_TO(line, lines, 4) EACH(i, 2) {
                    const uintptr_t far = ahead + (2 * pair + i) * w->ahead.plane + 64 * line;
                    from == PACKED ? prefetch_twice(far) : prefetch(far);
                }
            ahead += quarter == unrolled - 1 ? unrolled * step - pieces(quarter * step, 64) * 64 : 64 * lines;
            add_block(f, w, (block){at, turn, quarter}, turn * unrolled + quarter, x, sums, from, tokens);
        }
    UP_TO(t, tokens, AT_ONCE) EACH(v, VECTORS) totals[t][v] = add_span(f, w, v, x + t, sums[t][v], totals[t][v]);
}

INLINE void multiply_tile(const unpacker f, const matrix *m, place at, lookahead ahead, tile_totals *totals,
                          const source from) {
    const int most = from == UNPACKED && suits_winograd(f.coding) ? WINOGRAD_AT_ONCE : AT_ONCE;
    const int tokens = m->tokens, groups = pieces(tokens, most);
    const int size = tokens / groups, larger_groups = tokens % groups;
    const activation_span *x = (const activation_span *)m->prepared;
    for (int64_t left = m->row_pieces; left; left--, x += tokens, at = after_pieces(at, 1, f.bytes)) {
        span w;
        w.at = at, w.ahead = ahead;
        prefetch_bytes((uintptr_t)at.extra + DISTANCE, extras_of(f.bytes) * TILE);
        EACH(v, VECTORS) unpack_scales(f, &w, v);
        if (from == UNPACKED) unpack_bytes(f, &w);
        for (int group = 0, t = 0; group < groups; group++) {
            const int count = size + (group < larger_groups);
            const int planes = groups == 1 ? PLANES : group < 2 ? PLANES / 2 : 0;
            UNROLL for (int n = AT_ONCE; n > 0; n--)
                if (n == count && n <= most && (from == PACKED || n >= 3))
                    multiply_group(f, &w, x + t, totals + t, planes, from, n);
            w.ahead.at += planes * ahead.plane, t += count;
        }
        ahead.at += chunks_of(f.bytes) * LINE;
    }
}

#define SPAN_FORMAT(name, size, ...)                                                                               \
    INLINE unpacker name(void) { return (unpacker){name##_bytes, NULL, SPAN, size, {__VA_ARGS__}}; }               \
    static void name##_few(const matrix *m, place tile, lookahead ahead, tile_totals *totals) {                    \
        multiply_tile(name(), m, tile, ahead, totals, PACKED);                                                     \
    }                                                                                                              \
    static void name##_many(const matrix *m, place tile, lookahead ahead, tile_totals *totals) {                   \
        multiply_tile(name(), m, tile, ahead, totals, UNPACKED);                                                   \
    }                                                                                                              \
    static const arithmetic name##_arithmetic = {                                                                  \
        FEW_TOKENS, sizeof(activation_span), prepare_##name, name##_few, name##_many, NULL, NULL};                 \
    const format name##_format = {#name, &quantized_method, SPAN, size, EXTRAS_LAST, {__VA_ARGS__}, &name##_arithmetic}

SPAN_FORMAT(q4_K, 144, Q4_K_CODING);
SPAN_FORMAT(q6_K, 210, Q6_K_CODING);

#endif
