// What a quantized format is written with.
//
// A format is one function, which unpacks the format's smallest whole piece in each lane and hands it to
// `emit`, block by block. FORMAT makes a copy of that function for each use, so that blocks go from unpacking
// to multiplying without leaving the registers.
#pragma once

#include "quantized.h"

typedef struct sink sink;
typedef void emitter(const uint8_t *at, size_t stride, sink *s);

typedef enum {
    STORE,    // for tiles.c
    UNROLLED, // multiply by a number of tokens that is known when compiling, with their totals in registers
    LOOPED,   // multiply by one token after another, with the block in registers
} use;

// Where blocks go. The first four fields are known when compiling.
struct sink {
    int columns, bytes; // of a piece
    coding coding;
    use use;
    // To store them:
    weight_block *out;
    lookahead ahead;
    // To multiply them:
    const activation_block *x;
    int tokens;
    streams streams;
    vf (*totals)[VECTORS];
};

INLINE void emit(sink *s, const weight_block *b) {
    const int runs = s->coding.runs, mins = s->coding.mins;
    if (s->use == STORE) {
        look_ahead(&s->ahead);
        UNROLL for (int k = 0; k < 8; k++) s->out->bytes[k] = b->bytes[k];
        UP_TO(run, runs, 2) s->out->scales[run] = b->scales[run];
        UP_TO(run, mins ? runs : 0, 2) s->out->mins[run] = b->mins[run];
        s->out++;
        return;
    }
    ask_streams(&s->streams, s->columns, s->bytes);
    if (s->use == UNROLLED) {
        multiply_block(b, s->x, s->totals, runs, mins, 1, s->tokens);
    } else {
        int t = 0;
        DO_NOT_UNROLL do multiply_block(b, s->x + t * BLOCKS, s->totals + t, runs, mins, 1, 1);
        while (++t < s->tokens);
    }
    s->x++;
}

INLINE void unpack_with(emitter *piece, sink s, strip w, lookahead *ahead, weight_block *out) {
    s.out = out, s.ahead = *ahead;
    for (; w.columns > 0; w.columns -= s.columns, w.at += s.bytes) piece(w.at, w.stride, &s);
    *ahead = s.ahead;
}

INLINE void multiply_with(emitter *piece, sink s, const matrix *m, strip w, const use how, const int tokens, vf *out) {
    vf totals[NARROW][VECTORS];
    UNROLL for (int t = 0; t < NARROW; t++) totals[t][0] = (vf){0};
    s.use = how, s.tokens = tokens, s.totals = totals;
    s.x = (const activation_block *)m->prepared, s.streams.stride = w.stride;
    for (; w.columns > 0; w.columns -= SPAN, s.x += (tokens - 1) * BLOCKS)
        for (int64_t left = smaller(SPAN, w.columns); left > 0; left -= s.columns, w.at += s.bytes) {
            s.streams.at = (uintptr_t)w.at;
            piece(w.at, w.stride, &s);
        }
    UP_TO(t, tokens, NARROW) out[t] = totals[t][0];
}

INLINE void multiply_strip_with(emitter *piece, sink s, const matrix *m, strip w, vf *out) {
    UNROLL for (int n = 1; n <= MOST_UNROLLED; n++)
        if (n == m->tokens) multiply_with(piece, s, m, w, UNROLLED, n, out);
    if (MOST_UNROLLED < NARROW && m->tokens > MOST_UNROLLED) multiply_with(piece, s, m, w, LOOPED, m->tokens, out);
}

// `piece` is named as ggml names the format, and takes `size` bytes for `width` columns. The rest is its `coding`.
#define FORMAT(piece, width, size, ...)                                                                             \
    INLINE sink piece##_sink(void) { return (sink){.columns = width, .bytes = size, .coding = {__VA_ARGS__}}; }     \
    static void piece##_unpack(strip w, lookahead *ahead, weight_block *out) {                                      \
        unpack_with(piece, piece##_sink(), w, ahead, out);                                                          \
    }                                                                                                               \
    static void piece##_strip(const matrix *m, strip w, vf *totals) {                                               \
        multiply_strip_with(piece, piece##_sink(), m, w, totals);                                                   \
    }                                                                                                               \
    static const arithmetic piece##_arithmetic = {                                                                  \
        NARROW, BLOCKS * sizeof(activation_block), prepare_blocks, piece##_strip, multiply_panels, piece##_unpack}; \
    const format piece##_format = {#piece, &quantized_method, width, size, {__VA_ARGS__}, &piece##_arithmetic}

#define EACH_BYTE(value) (0x01010101u * (value))

// Moves the bits of each byte so that bit `from` is at `to`. Others come in from its neighbours.
INLINE vu move_bits(vu x, int from, int to) { return from > to ? x >> (from - to) : x << (to - from); }

INLINE vf unsigned_byte(vu x, int which) { return to_float((vi)(x >> 8 * which & 255)); }
INLINE vf signed_byte(vu x, int which) { return to_float((vi)(x << (24 - 8 * which)) >> 24); }

// Sixteen bytes: columns 0 to 15 in their low nibbles, and 16 to 31 in the high ones.
INLINE void load_nibbles(const uint8_t *at, size_t stride, vu out[8]) {
    load_columns(at, stride, out);
    UNROLL for (int k = 0; k < 4; k++) {
        out[k + 4] = out[k] >> 4 & EACH_BYTE(15);
        out[k] &= EACH_BYTE(15);
    }
}

// For weights that take a whole signed byte. Thirty-two of their products are too many for 16 bits.
#define WHOLE_BYTE_ZERO (DOT_SIGNED_WEIGHTS ? 0 : 128)
#define WHOLE_BYTES .runs = 1 + DOT_IN_16_BITS, .zero = WHOLE_BYTE_ZERO, .top = 255
