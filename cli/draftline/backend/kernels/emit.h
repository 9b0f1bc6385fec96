// Turns a function that emits a format's blocks into a `format`: one copy of it for each use, so that
// blocks go from unpacking to their use without leaving the registers.
#pragma once

#include "formats.h"

enum { DISTANCE = 512 }; // how many bytes ahead in each row are asked for

// Where blocks go. `how` and `tokens` are known when compiling.
typedef struct {
    scaling how;
    int tokens; // 0 to store the blocks
    weight_block *out;
    lookahead ahead;
    const activation_block *x;
    vf totals[NARROW][VECTORS];
} sink;

// Emits the blocks of the format's smallest whole piece, which lies at `at` in the first row.
typedef void emitter(const uint8_t *at, size_t stride, sink *s);

INLINE void emit(sink *s, const weight_block *b) {
    if (s->tokens) {
        multiply_block(b, s->x++, s->totals, s->how, 1, s->tokens);
        return;
    }
    look_ahead(&s->ahead);
    UNROLL for (int k = 0; k < 8; k++) s->out->bytes[k] = b->bytes[k];
    s->out->scale = b->scale;
    if (s->how != WHOLE) s->out->second = b->second;
    s->out++;
}

INLINE void unpack_with(emitter *piece, int columns, int bytes, scaling how, strip w, lookahead *ahead,
                        weight_block *out) {
    sink s = {.how = how, .out = out, .ahead = *ahead};
    for (; w.columns > 0; w.columns -= columns, w.at += bytes) piece(w.at, w.stride, &s);
    *ahead = s.ahead;
}

INLINE void multiply_with(emitter *piece, int columns, int bytes, scaling how, strip w,
                          const activation_block *x, const int tokens, vf *totals) {
    sink s = {.how = how, .tokens = tokens, .x = x};
    // A short piece is about half a cache line, so each asks for half of the rows, in turn.
    const int rows = bytes < 64 ? LANES / 2 : LANES;
    size_t turn = 0, other_half = (LANES - rows) * w.stride;
    for (; w.columns > 0; w.columns -= SPAN, s.x += (tokens - 1) * BLOCKS)
        for (int64_t left = smaller(SPAN, w.columns); left > 0; left -= columns, w.at += bytes) {
            UNROLL for (int r = 0; r < rows; r++)
                UNROLL for (int line = 0; line < bytes; line += 64)
                    prefetch((uintptr_t)w.at + turn + r * w.stride + DISTANCE + line);
            turn ^= other_half;
            piece(w.at, w.stride, &s);
        }
    UNROLL for (int t = 0; t < tokens; t++) totals[t] = s.totals[t][0];
}

// `piece` is named as ggml names the format, and takes `bytes` for `columns`. The rest is its `coding`.
#define FORMAT(piece, columns, bytes, how, zero, top)                                          \
    static void piece##_unpack(strip w, lookahead *ahead, weight_block *out) {                 \
        unpack_with(piece, columns, bytes, how, w, ahead, out);                                \
    }                                                                                          \
    static void piece##_multiply(strip w, const activation_block *x, int tokens, vf *totals) { \
        UNROLL for (int n = 1; n <= NARROW; n++)                                               \
            if (n == tokens) multiply_with(piece, columns, bytes, how, w, x, n, totals);       \
    }                                                                                          \
    const format piece##_format = {                                                            \
        #piece, SPAN / columns * bytes, {how, zero, top}, piece##_unpack, piece##_multiply}

#define EACH_BYTE(value) (0x01010101u * (value))
