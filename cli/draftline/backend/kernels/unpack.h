// Provides the helpers and the FORMAT macro with which each quantized weight format is defined.
//
// A format NAME is two functions of a block of LANES packed rows. NAME_bytes gives columns 4k to 4k+3 of each row,
// and NAME_factors the scale and minimum of a run. FORMAT builds them into the inner loop, so that weights go from
// unpacking to multiplying without leaving the registers.
#pragma once

#include "quantized.h"

// Which block of a piece: number `4 * half + quarter`. `quarter` is known when compiling.
typedef struct {
    place at;
    int half, quarter;
} block;

// All that is known of a format when compiling.
typedef struct {
    vu (*bytes_of)(block b, int k);
    factors (*factors_of)(block b, int run);
    int columns, bytes; // of a piece
    coding coding;
} unpacker;

// Lane r gets bytes 4k to 4k+3 of the body of row r, counted from a chunk of it. k may reach into the next chunk.
INLINE vu word_of(block b, int chunk, int k) {
    return (vu)load(b.at.body + k % 4 * b.at.plane + (chunk + k / 4) * LINE);
}

INLINE vu word_at(block b, unsigned word) { return word_of(b, word / 4, word % 4); }
INLINE int number_of(block b) { return 4 * b.half + b.quarter; }

// In a chunk that has a byte for each run of a span, returns the word that holds this block's two.
INLINE vu run_bytes(block b, int chunk) {
    return (vu)load(b.at.body + (2 * b.half + b.quarter / 2) * b.at.plane + chunk * LINE);
}

// These load the F16, or the 16-bit integer, that lies `offset` bytes into each row's extra bytes.
INLINE vf extra_f16(block b, int offset) { return load_f16(b.at.extra + offset * TILE); }
INLINE vu extra_half(block b, int offset) { return load_halves(b.at.extra + offset * TILE); }
INLINE vu extra_word(block b, int offset) { return extra_half(b, offset) | extra_half(b, offset + 2) << 16; }

#define EACH_BYTE(value) (0x01010101u * (value))

// Moves the bits of each byte so that bit `from` is at `to`. Others come in from its neighbours.
INLINE vu move_bits(vu x, int from, int to) { return from > to ? x >> (from - to) : x << (to - from); }

INLINE vu nibbles(vu x, int high) { return x >> 4 * high & EACH_BYTE(15); }
INLINE vf unsigned_byte(vu x, int which) { return to_float((vi)(x >> 8 * which & 255)); }
INLINE vf signed_byte(vu x, int which) { return to_float((vi)(x << (24 - 8 * which)) >> 24); }

// Returns columns 4k to 4k+3 of a chunk that has columns 0 to 15 in its low nibbles and 16 to 31 in the high.
INLINE vu chunk_nibbles(block b, int chunk, int k) { return nibbles(word_of(b, chunk, k % 4), k / 4); }

// The coding of weights that take a whole signed byte. The sum of 32 such products would not fit in 16 bits,
// so with DOT_IN_16_BITS a block has two runs.
#define WHOLE_BYTE_ZERO (DOT_SIGNED_WEIGHTS ? 0 : 128)
#define WHOLE_BYTES .runs = 1 + DOT_IN_16_BITS, .zero = WHOLE_BYTE_ZERO, .top = 255

// Calls `each` for the blocks of some columns.
INLINE void for_blocks(const unpacker f, place at, int columns, void each(unpacker, block, void *), void *state) {
    for (; columns > 0; columns -= f.columns, at = after_pieces(at, 1, f.bytes)) {
        if (f.columns == BLOCK) {
            each(f, (block){at, 0, 0}, state);
            continue;
        }
        DO_NOT_UNROLL for (int half = 0; half < 2; half++)
            EACH(quarter, 4) {
                // Without this, gcc works out every word's address ahead of the loop, and runs out of registers.
                __asm__("" : "+r"(at.body), "+r"(at.plane));
                each(f, (block){at, half, quarter}, state);
            }
    }
}

INLINE void store_block(const unpacker f, block b, void *state) {
    weight_block *out = (*(weight_block **)state)++;
    vu bytes[8]; // A store might change the weights, so none comes between steps that share their work.
    EACH(k, 8) bytes[k] = f.bytes_of(b, k);
    EACH(k, 8) out->bytes[k] = bytes[k];
    UP_TO(run, f.coding.runs, 2) {
        const factors own = f.factors_of(b, run);
        out->runs[run].scale = own.scale;
        if (f.coding.mins) out->runs[run].min = own.min;
    }
}

typedef struct {
    const activation_block *x;
    lookahead ahead;
    vf (*totals)[VECTORS];
    int tokens;
} progress;

// Adds the product of a block of FEW_VECTORS x LANES rows with some tokens.
INLINE void multiply_packed(const unpacker f, block b, void *state) {
    progress *p = state;
    const int bytes_ahead = chunks_of(f.bytes) * LINE * BLOCK / f.columns;
    if (!b.half && !b.quarter) prefetch_bytes((uintptr_t)b.at.extra + DISTANCE, extras_of(f.bytes) * TILE);
    UNROLL for (int i = 0; i < PLANES * FEW_VECTORS * LANES / TILE; i++)
        UP_TO(line, pieces(bytes_ahead, 64), 4) prefetch_twice(p->ahead.at + i * p->ahead.plane + 64 * line);
    p->ahead.at += bytes_ahead;

    const block rows[VECTORS] = {b, {after_rows(b.at, LANES, f.bytes), b.half, b.quarter}};
    UP_TO(run, f.coding.runs, 2) {
        vi dots[NARROW][VECTORS];
        start_run(dots, p->x, run, f.coding.mins, FEW_VECTORS, p->tokens);
        UP_TO(step, 8 / f.coding.runs / STEP_WORDS, 8 / STEP_WORDS) {
            const int k = 4 * run + step * STEP_WORDS;
            vu bytes[VECTORS][STEP_WORDS] = {0};
            EACH(v, FEW_VECTORS) EACH(i, STEP_WORDS) bytes[v][i] = f.bytes_of(rows[v], k + i);
            add_step(dots, bytes, p->x, k, FEW_VECTORS, p->tokens);
        }
        EACH(v, FEW_VECTORS)
            finish_run(dots, f.factors_of(rows[v], run), p->x, p->totals, run, f.coding.mins, v, p->tokens);
        if (!TOTALS_IN_REGISTERS) LOAD_AFRESH();
    }
    p->x++;
}

INLINE void multiply_part_by(const unpacker f, const part *p, const int tokens) {
    vf kept[NARROW][VECTORS];
    progress state = {p->x, p->ahead, start_span(kept, p->totals, p->vector, FEW_VECTORS, tokens), tokens};
    for_blocks(f, p->at, p->columns, multiply_packed, &state);
    finish_span(state.totals, p->x, p->totals, p->vector, FEW_VECTORS, tokens);
}

// On AVX2, the formats with the least to unpack are quicker to unpack again for each group than to keep in a panel.
#define FEW(width) (LANES == 8 && width == BLOCK ? 4 * NARROW : NARROW)

enum { EXTRAS_LAST = 0, UNIT_FIRST = 2, EXTRAS_FIRST = 16 };

#define UNPACKER(name, width, size, ...)                                                                            \
    INLINE unpacker name(void) { return (unpacker){name##_bytes, name##_factors, width, size, {__VA_ARGS__}}; }     \
    static void name##_unpack(place from, int blocks, weight_block *out) {                                          \
        for_blocks(name(), from, blocks * BLOCK, store_block, &out);                                                \
    }

#define DEFINE_FORMAT(name, few, part, width, size, extras, ...)                                                    \
    static const arithmetic name##_arithmetic = {few, BLOCKS * sizeof(activation_block), prepare_blocks,            \
                                                 multiply_spans, multiply_panels, part, name##_unpack};             \
    const format name##_format = {#name, &quantized_method, width, size, extras, {__VA_ARGS__}, &name##_arithmetic}

// `name` is as ggml has it. A piece takes `size` bytes for `width` columns, and the rest is the format's `coding`.
#define FORMAT(name, width, size, extras, ...)                                                                      \
    UNPACKER(name, width, size, __VA_ARGS__)                                                                        \
    static void name##_part(const part *p) {                                                                        \
        UNROLL for (int n = 1; n <= NARROW; n++)                                                                    \
            if (n == p->tokens) multiply_part_by(name(), p, n);                                                     \
    }                                                                                                               \
    DEFINE_FORMAT(name, FEW(width), name##_part, width, size, extras, __VA_ARGS__)

// Where unpacking is most of the work, even one token goes through a panel. That is much less code to compile.
#define PANEL_FORMAT(name, width, size, extras, ...)                                                                \
    UNPACKER(name, width, size, __VA_ARGS__)                                                                        \
    DEFINE_FORMAT(name, 0, NULL, width, size, extras, __VA_ARGS__)
