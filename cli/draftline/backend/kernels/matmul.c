// The matrix product. Each lane of a vector holds one row of weights, unpacked once for all the tokens.
#include "formats.h"

enum {
    TILE = VECTORS * LANES, // rows
    STEPS = 16,             // rows of a stretch whose results are stored together
    LOOKING_GROUPS = 2,     // groups that go on asking for the next tile, after unpacking has
};

typedef struct {
    activation_block *blocks; // [span][token][BLOCKS]
    float *units;             // [token]
    vf (*totals)[VECTORS];    // [token], this thread's
    uint8_t *last_rows;       // this thread's
    size_t end;
} scratch;

static size_t whole_lines(size_t bytes) { return pieces(bytes, 128) * 128; }

static scratch lay_out(const product *p, uintptr_t base, int thread) {
    size_t blocks = whole_lines(pieces(p->columns, SPAN) * p->tokens * BLOCKS * sizeof(activation_block));
    size_t totals = whole_lines(p->tokens * TILE * sizeof(float));
    size_t own = totals + whole_lines(p->rows % TILE ? TILE * p->row_bytes : 0);
    uintptr_t mine = base + blocks + whole_lines(p->tokens * sizeof(float)) + thread * own;
    return (scratch){(void *)base, (void *)(base + blocks), (void *)mine, (void *)(mine + totals), mine + own};
}

size_t product_scratch(const product *p, int threads) { return lay_out(p, 0, threads - 1).end; }

// `count` rows from `first` on. Where the matrix ends before that, a copy with rows of zeros after it.
static const uint8_t *rows_from(const product *p, const scratch *s, int64_t first, int count) {
    const uint8_t *at = p->weights + first * p->row_bytes;
    if (first + count <= p->rows) return at;
    return memcpy(memset(s->last_rows, 0, count * p->row_bytes), at, (p->rows - first) * p->row_bytes);
}

// Few tokens: memory sets the pace. A core reads several long streams faster than one, so each lane walks
// through its own stretch of the matrix. Stretches have an odd length, to fall in different cache sets.
static int64_t stretch_of(const product *p) { return p->rows < LANES ? 0 : (p->rows / LANES - 1) | 1; }

// Results are kept for some steps, as a store to each lane's own cache line at every step would stall them.
static void run_stretches(const product *p, const scratch *s, int64_t first, int steps) {
    int64_t stretch = stretch_of(p);
    vf totals[STEPS][NARROW];
    for (int i = 0; i < steps; i++) {
        strip weights = {p->weights + (first + i) * p->row_bytes, stretch * p->row_bytes, p->columns};
        p->format->multiply(weights, s->blocks, p->tokens, totals[i]);
        for (int64_t t = 0; t < p->tokens; t++) totals[i][t] *= s->units[t];
    }
    for (int64_t t = 0; t < p->tokens; t++)
        for (int r = 0; r < LANES; r++) {
            float *out = p->out + t * p->rows + r * stretch + first;
            for (int i = 0; i < steps; i++) out[i] = totals[i][t][r];
        }
}

// The rows that the stretches leave over.
static void run_rest(const product *p, const scratch *s, int64_t first) {
    vf totals[NARROW];
    strip weights = {rows_from(p, s, first, LANES), p->row_bytes, p->columns};
    p->format->multiply(weights, s->blocks, p->tokens, totals);
    for (int64_t t = 0; t < p->tokens; t++)
        for (int64_t r = 0; r < smaller(LANES, p->rows - first); r++)
            p->out[t * p->rows + first + r] = totals[t][r] * s->units[t];
}

static void run_narrow(const product *p, const scratch *s, share *work) {
    for (int64_t item; next_item(work, &item);) {
        if (item < stretch_of(p))
            run_stretches(p, s, item, 1 + following_items(work, smaller(STEPS, stretch_of(p) - item) - 1));
        else
            run_rest(p, s, item * LANES);
    }
}

INLINE void multiply_group(const weight_block *panel, const activation_block *x, int blocks,
                           vf (*totals)[VECTORS], lookahead *ahead, const scaling how, const int tokens) {
    vf kept[GROUP][VECTORS];
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < VECTORS; v++) kept[t][v] = totals[t][v];
    for (int b = 0; b < blocks; b++) {
        if (ahead->step) look_ahead(ahead);
        multiply_block(panel + b, x + b, kept, how, VECTORS, tokens);
    }
    UNROLL for (int t = 0; t < tokens; t++)
        UNROLL for (int v = 0; v < VECTORS; v++) totals[t][v] = kept[t][v];
}

INLINE void multiply_panel(const weight_block *panel, const activation_block *x, int blocks, int64_t tokens,
                           vf (*totals)[VECTORS], lookahead *shared, const scaling how) {
    lookahead ahead = *shared;
    for (int64_t t = 0; t < tokens; t += GROUP, x += GROUP * BLOCKS) {
        if (t == LOOKING_GROUPS * GROUP) ahead.step = 0;
        UNROLL for (int n = GROUP; n > 0; n--)
            if (n == smaller(GROUP, tokens - t)) multiply_group(panel, x, blocks, totals + t, &ahead, how, n);
    }
    shared->next = ahead.next;
}

// Many tokens: arithmetic sets the pace. A span of the tile is unpacked into a panel that stays in L1.
static void run_wide(const product *p, const scratch *s, int64_t item) {
    const format *f = p->format;
    int64_t first = item * TILE;
    const uint8_t *at = rows_from(p, s, first, TILE);
    size_t step = TILE * f->span_bytes / (BLOCKS * (VECTORS + LOOKING_GROUPS));
    lookahead ahead = {(uintptr_t)at + TILE * p->row_bytes, step};
    const activation_block *x = s->blocks;
    memset(s->totals, 0, p->tokens * sizeof *s->totals);
    for (int64_t left = p->columns; left > 0; left -= SPAN, at += f->span_bytes, x += p->tokens * BLOCKS) {
        weight_block panel[VECTORS * BLOCKS];
        int blocks = smaller(SPAN, left) / BLOCK;
        for (int v = 0; v < VECTORS; v++)
            f->unpack((strip){at + v * LANES * p->row_bytes, p->row_bytes, blocks * BLOCK}, &ahead, panel + v * BLOCKS);
        switch (f->coding.scaling) {
        case WHOLE: multiply_panel(panel, x, blocks, p->tokens, s->totals, &ahead, WHOLE); break;
        case HALVES: multiply_panel(panel, x, blocks, p->tokens, s->totals, &ahead, HALVES); break;
        case MINS: multiply_panel(panel, x, blocks, p->tokens, s->totals, &ahead, MINS);
        }
    }
    for (int64_t t = 0; t < p->tokens; t++) {
        vf scaled[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) scaled[v] = s->totals[t][v] * s->units[t];
        float *out = p->out + t * p->rows + first;
        if (first + TILE <= p->rows)
            memcpy(out, scaled, sizeof scaled);
        else
            memcpy(out, scaled, (p->rows - first) * sizeof(float));
    }
}

void product_run(const product *p, team *t, int thread, int threads) {
    scratch s = lay_out(p, (uintptr_t)team_scratch(t), thread);
    if (!p->same_input) {
        for (int64_t i = p->tokens * thread / threads; i < p->tokens * (thread + 1) / threads; i++)
            s.units[i] = quantize_token(token_input(p, i), p->columns, p->format->coding,
                                        s.blocks + i * BLOCKS, (p->tokens - 1) * BLOCKS);
        team_barrier(t, threads);
    }
    bool narrow = p->tokens <= NARROW;
    share work = {.team = t, .items = pieces(p->rows, narrow ? LANES : TILE), .thread = thread, .threads = threads};
    if (narrow)
        run_narrow(p, &s, &work);
    else
        for (int64_t item; next_item(&work, &item);) run_wide(p, &s, item);
}
