// The product with many tokens: a span of a tile is unpacked once, into a panel that stays in L1.
#include "quantized.h"

enum { LOOKING_GROUPS = 2 }; // groups of tokens that go on asking for the next tile, after unpacking has

void prepare_blocks(const matrix *m, int64_t token, const float *x) {
    activation_block *blocks = (activation_block *)m->prepared + token * BLOCKS;
    m->units[token] = quantize_token(x, m->columns, m->format->coding, blocks, (m->tokens - 1) * BLOCKS);
}

INLINE void multiply_group(const weight_block *panel, const activation_block *x, int blocks, vf (*totals)[VECTORS],
                           lookahead *ahead, const int runs, const bool mins, const int tokens) {
    vf kept[NARROW][VECTORS] = {0};
    UP_TO(t, tokens, GROUP) UP_TO(v, VECTORS, VECTORS) kept[t][v] = totals[t][v];
    for (int b = 0; b < blocks; b++) {
        if (ahead->step) look_ahead(ahead);
        multiply_block(panel + b, x + b, kept, runs, mins, VECTORS, tokens);
    }
    UP_TO(t, tokens, GROUP) UP_TO(v, VECTORS, VECTORS) totals[t][v] = kept[t][v];
}

INLINE void multiply_panel(const weight_block *panel, const activation_block *x, int blocks, int64_t tokens,
                           vf (*totals)[VECTORS], lookahead *shared, const int runs, const bool mins) {
    lookahead ahead = *shared;
    for (int64_t t = 0; t < tokens; t += GROUP, x += GROUP * BLOCKS) {
        if (t == LOOKING_GROUPS * GROUP) ahead.step = 0;
        UNROLL for (int n = GROUP; n > 0; n--)
            if (n == smaller(GROUP, tokens - t)) multiply_group(panel, x, blocks, totals + t, &ahead, runs, mins, n);
    }
    shared->next = ahead.next;
}

void multiply_panels(const matrix *m, const uint8_t *at, vf (*totals)[VECTORS]) {
    const format *f = m->format;
    const size_t span_bytes = SPAN / f->columns * f->bytes;
    lookahead ahead = {(uintptr_t)at + TILE * m->row_bytes, TILE * span_bytes / (BLOCKS * (VECTORS + LOOKING_GROUPS))};
    const activation_block *x = (const activation_block *)m->prepared;
    for (int64_t left = m->columns; left > 0; left -= SPAN, at += span_bytes, x += m->tokens * BLOCKS) {
        weight_block panel[VECTORS * BLOCKS];
        const int blocks = smaller(SPAN, left) / BLOCK;
        for (int v = 0; v < VECTORS; v++) {
            strip rows = {at + v * LANES * m->row_bytes, m->row_bytes, blocks * BLOCK};
            f->arithmetic->unpack(rows, &ahead, panel + v * BLOCKS);
        }
        UNROLL for (int kind = 0; kind < 4; kind++) {
            const int runs = 1 + kind / 2, mins = kind % 2;
            if (runs == f->coding.runs && mins == f->coding.mins)
                multiply_panel(panel, x, blocks, m->tokens, totals, &ahead, runs, mins);
        }
    }
}
