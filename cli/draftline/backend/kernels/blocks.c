// Multiplies a tile (a few dozen rows) of quantized weights by a pass's tokens. Most formats share this inner loop.
//
// With few tokens, weights are multiplied as they are unpacked. With many, a span of some rows is unpacked once,
// into a panel that stays in L1.
#include "quantized.h"

void prepare_blocks(const matrix *m, int64_t token, int64_t span, const float *x) {
    activation_block *blocks = (activation_block *)m->prepared + (span * m->tokens + token) * BLOCKS;
    quantize_blocks(x, smaller(SPAN, m->columns - span * SPAN) / BLOCK, m->format->coding, blocks);
}

void multiply_spans(const matrix *m, place tile, lookahead ahead, tile_totals *totals) {
    enum { ROWS = FEW_VECTORS * LANES };
    const format *f = m->format;
    const int tokens = m->tokens, size = group_size(tokens, NARROW);
    const activation_block *x = (const activation_block *)m->prepared;
    for (int64_t left = m->columns; left > 0; left -= SPAN, x += tokens * BLOCKS) {
        const int64_t columns = smaller(SPAN, left), count = f->columns == SPAN ? 1 : columns / BLOCK;
        for (int row = 0; row < TILE; row += ROWS) {
            // The parts of a tile share the planes between them.
            const lookahead own = {ahead.at + row * PLANES / TILE * ahead.plane, ahead.plane};
            for (int t = 0; t < tokens; t += size)
                f->arithmetic->multiply_part(&(part){after_rows(tile, row, f->bytes), columns, own, x + t * BLOCKS,
                                                     smaller(size, tokens - t), row / LANES, totals + t});
        }
        tile = after_pieces(tile, count, f->bytes);
        ahead.at += count * chunks_of(f->bytes) * LINE;
    }
}

INLINE void multiply_block(const weight_block *w, const activation_block *x, vf totals[][VECTORS], const int runs,
                           const bool mins, const int tokens) {
    UP_TO(run, runs, 2) {
        vi dots[NARROW][VECTORS];
        start_run(dots, x, run, mins, VECTORS, tokens);
        UP_TO(step, 8 / runs / STEP_WORDS, 8) {
            const int k = 4 * run + step * STEP_WORDS;
            vu bytes[VECTORS][STEP_WORDS];
            EACH(v, VECTORS) EACH(i, STEP_WORDS) bytes[v][i] = w[v * BLOCKS].bytes[k + i];
            add_step(dots, bytes, x, k, VECTORS, tokens);
        }
        EACH(v, VECTORS) finish_run(dots, w[v * BLOCKS].runs[run], x, totals, run, mins, v, tokens);
        if (!TOTALS_IN_REGISTERS) LOAD_AFRESH();
    }
}

// A panel of unpacked weights, and the part of the next tile to prefetch while it is multiplied.
typedef struct {
    weight_block blocks[VECTORS * BLOCKS];
    int count;  // blocks in each vector of rows
    int vector; // the first of the tile's vectors that it holds
    int group;  // tokens that are multiplied together
    lookahead ahead;
    int lines, lines_per_block;
} panel;

INLINE void multiply_group(panel *w, const activation_block *x, tile_totals *totals, const int runs, const bool mins,
                           const int tokens) {
    vf sums[NARROW][VECTORS], (*kept)[VECTORS] = start_span(sums, totals, w->vector, VECTORS, tokens);
    for (int b = 0; b < w->count; b++) {
        if (w->lines) {
            const int lines = smaller(w->lines, w->lines_per_block);
            look_ahead(&w->ahead, lines);
            w->lines -= lines;
        }
        multiply_block(w->blocks + b, x + b, kept, runs, mins, tokens);
    }
    finish_span(kept, x, totals, w->vector, VECTORS, tokens);
}

INLINE void multiply_panel(panel *w, const activation_block *x, int64_t tokens, tile_totals *totals, const int runs,
                           const bool mins) {
    for (int64_t t = 0; t < tokens; t += w->group, x += w->group * BLOCKS)
        UNROLL for (int n = GROUP; n > 0; n--)
            if (n == smaller(w->group, tokens - t)) multiply_group(w, x, totals + t, runs, mins, n);
}

void multiply_panels(const matrix *m, place tile, lookahead ahead, tile_totals *totals) {
    const format *f = m->format;
    const int span_pieces = SPAN / f->columns, lines = span_pieces * chunks_of(f->bytes);
    const size_t extra_bytes = TILE * m->row_pieces * extras_of(f->bytes);
    const activation_block *x = (const activation_block *)m->prepared;
    panel w;
    w.group = group_size(m->tokens, GROUP);
    w.ahead = ahead, w.lines = 0, w.lines_per_block = pieces(lines, BLOCKS * pieces(m->tokens, GROUP));
    for (int64_t left = m->columns; left > 0; left -= SPAN, x += m->tokens * BLOCKS) {
        w.count = smaller(SPAN, left) / BLOCK;
        w.lines += lines * w.count / BLOCKS;
        prefetch_bytes((uintptr_t)tile.extra + extra_bytes, span_pieces * extras_of(f->bytes) * TILE);
        for (w.vector = 0; w.vector < TILE / LANES; w.vector += VECTORS) {
            for (int v = 0; v < VECTORS; v++)
                f->arithmetic->unpack(after_rows(tile, (w.vector + v) * LANES, f->bytes), w.count,
                                      w.blocks + v * BLOCKS);
            UNROLL for (int kind = 0; kind < 4; kind++) {
                const int runs = 1 + kind / 2, mins = kind % 2;
                if (runs == f->coding.runs && mins == f->coding.mins)
                    multiply_panel(&w, x, m->tokens, totals, runs, mins);
            }
        }
        tile = after_pieces(tile, span_pieces, f->bytes);
    }
}
