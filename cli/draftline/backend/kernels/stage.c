// Runs one stage of a pass on a team of threads.
#include "stage.h"

enum { SPAN_TILES = SPAN / TILE };

// With operations to follow, the items are the first SPAN of each product's rows, then the second, and so on. One
// thread then does most spans whole, and still has their results in its cache.
typedef struct {
    int64_t each;       // tiles of each product in a round
    int64_t round;
    int64_t round_item, first_item; // the first of the round, and of the product in it
    int product;
} cursor;

static int64_t tiles_in(const stage *s, const cursor *c, int number) {
    return larger(smaller(tiles_of(&s->products[number]->matrix) - c->round * c->each, c->each), 0);
}

static int64_t all_tiles(const stage *s, const cursor *c) {
    int64_t count = 0;
    for (int i = 0; i < s->product_count; i++) count += tiles_in(s, c, i);
    return count;
}

static const cursor UNDIVIDED = {.each = INT32_MAX};

// Moves forward to the product and round that an item is in, and returns the item's tile.
static int64_t seek(const stage *s, cursor *c, int64_t item) {
    if (!c->each) c->each = s->ops ? SPAN_TILES : UNDIVIDED.each;
    for (int64_t tiles; item >= c->first_item + (tiles = tiles_in(s, c, c->product)); c->first_item += tiles)
        if (++c->product == s->product_count) c->product = 0, c->round++, c->round_item = c->first_item + tiles;
    return c->round * c->each + item - c->first_item;
}

static void multiply(const joint_product *p, const uintptr_t regions[REGIONS], int64_t tile, int64_t count) {
    matrix m = p->matrix;
    m.prepared = address_of(&p->prepared, regions, 0);
    m.out = address_of(&p->out, regions, 0), m.out_stride = p->out.token_stride / sizeof *m.out;
    if (!p->skipped) m.format->method->multiply(&m, tile, count, (void *)regions[OWN]);
    for (int64_t t = 0; p->skipped && t < m.tokens; t++)
        memset(out_of(&m, t) + tile * TILE, 0, smaller(count * TILE, m.rows - tile * TILE) * sizeof *m.out);
}

static void run_products(const stage *s, uintptr_t regions[REGIONS], team *t, int thread, int threads) {
    const uintptr_t shared = regions[SHARED];
    int64_t warm = INT32_MAX; // the earliest round that this thread has done whole
    share work = {.team = t, .items = all_tiles(s, &UNDIVIDED), .thread = thread, .threads = threads};
    for (cursor c = {0}; next_items(&work);) {
        if (work.next < c.first_item) c = (cursor){0};
        for (int64_t item = work.next, count; item < work.end; item += count) {
            const int64_t tile = seek(s, &c, item), all = s->ops ? all_tiles(s, &c) : 0;
            count = smaller(work.end, c.first_item + tiles_in(s, &c, c.product)) - item;
            // A round that no other thread has a part in reuses an earlier one's memory, which is still in the cache.
            const bool whole = all && work.next <= c.round_item && c.round_item + all <= work.end;
            if (whole) warm = smaller(warm, c.round);
            regions[SHARED] = shared - (whole ? (c.round - warm) * SPAN * sizeof(float) : 0);
            multiply(s->products[c.product], regions, tile, count);
            if (!all) continue;
            const bool done = whole ? item + count == c.round_item + all : team_completes(t, c.round, count, all);
            for (int64_t token = 0; done && token < s->tokens; token++)
                run_row_ops(s->ops, regions, token, c.round * SPAN, (c.round + 1) * SPAN);
        }
    }
    for (int i = 0; i < s->product_count; i++) {
        const matrix *m = &s->products[i]->matrix;
        if (!s->products[i]->fresh) continue;
        team_barrier(t, thread, threads);
        if (thread == 0) release_mapped(m->weights, m->rows * m->row_bytes);
    }
}

static void run_ops(const stage *s, const uintptr_t regions[REGIONS], int thread, int threads) {
    const int each = s->by_spans ? SPAN : s->width, parts = pieces(s->width, each);
    const int64_t items = s->tokens * parts;
    for (int64_t item = items * thread / threads; item < items * (thread + 1) / threads; item++)
        run_row_ops(s->ops, regions, item / parts, item % parts * each, (item % parts + 1) * each);
}

static void run_fused(const stage *s, const stage_memory *memory, int thread, int threads) {
    const uintptr_t shared = (uintptr_t)team_scratch(memory->team), prepared = shared + memory->shared_bytes;
    uintptr_t regions[REGIONS] = {
        [SHARED] = shared,
        [TO_READ] = prepared + !s->odd * memory->prepared_bytes,
        [TO_WRITE] = prepared + s->odd * memory->prepared_bytes,
        [OWN] = prepared + 2 * memory->prepared_bytes + thread * memory->own_bytes,
    };
    if (s->product_count && thread == 0 && !s->products[0]->skipped)
        stream_from(memory->copies, s->products[0]->matrix.weights);
    if (s->product_count)
        run_products(s, regions, memory->team, thread, threads);
    else
        run_ops(s, regions, thread, threads);
}

static void run_alone(const stage *s, const stage_memory *memory, int thread, int threads) {
    const product *p = &s->product;
    if (s->skipped) {
        if (thread == 0) memset(p->out, 0, p->tokens * p->choices * p->rows * sizeof *p->out);
        return;
    }
    if (thread == 0) stream_from(memory->copies, p->weights);
    if (s->shortlist)
        shortlist_run(s->shortlist, p, memory->team, thread, threads);
    else
        product_run(p, memory->team, thread, threads);
}

// Prefetches the first weights that this thread will read, so that they arrive while it waits for the others.
static void start_reading(const stage *s, int thread, int threads) {
    cursor c = {0};
    const int64_t tile = seek(s, &c, all_tiles(s, &UNDIVIDED) * thread / threads);
    const joint_product *p = s->products[c.product];
    if (!p->skipped) p->matrix.format->method->start_reading(&p->matrix, tile);
}

void run_stage(const stage *s, const stage_memory *memory, int thread, int threads) {
    if (s->kind == FUSED) run_fused(s, memory, thread, threads);
    if (s->kind == ALONE) run_alone(s, memory, thread, threads);
    if (s->kind == ATTENTION) attention_run(&s->attention, memory->team, thread, threads);
    if (s->kind == MARKS && thread == 0) mark_positions(&s->marks);
    if (s->next_product) start_reading(s->next_product, thread, threads);
}
