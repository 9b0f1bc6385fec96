// Shares out the attention of all of a pass's requests as one job, and merges the results of their segments.
//
// A request with few tokens is cut by segments and by runs of heads, so that every thread has work and reads memory in
// long runs. The thread that finishes a run's last segment merges them. A prompt is cut by heads and tokens instead.
#include <math.h>

#include "attention_segment.h"

enum {
    MOST_QUERIES = 192, // in a block, unless one token has more for a cache head
    FEW_QUERIES = 96,   // the most for each cache head of a request that is cut by segments
    LEAST_QUERIES = 24, // in a block of a prompt, to repay the conversion of keys and values
    RUN = 512,          // numbers of a cell that neighbouring heads should add up to
};

// How a group is cut into items, and where its share of the job begins.
typedef struct {
    const group *g;
    int64_t heads, head_blocks, token_blocks, segment_blocks;
    int64_t first_item, first_counter, first_partial;
} cut;

static int64_t sharing(const attention *a) { return a->query_heads / a->cache_heads; }
static int64_t items_of(const cut *c) { return c->head_blocks * c->token_blocks * c->segment_blocks; }
static int64_t most_queries(const attention *a) { return larger(MOST_QUERIES, sharing(a)); }

// Moves on to the next group, or with zeros to the first.
static cut next_cut(const attention *a, cut c, int threads) {
    if (c.g) c.first_item += items_of(&c), c.first_counter += c.head_blocks;
    if (c.segment_blocks > 1) c.first_partial += c.g->segments * c.g->tokens * a->query_heads;
    c.g = c.g ? c.g + 1 : a->groups;
    if (c.g == a->groups + a->group_count) return c;
    const int64_t rows = c.g->tokens * sharing(a), wanted = 4 * threads;
    c.heads = c.token_blocks = c.segment_blocks = 1;
    if (rows <= FEW_QUERIES) {
        c.segment_blocks = larger(c.g->segments, 1);
        const int64_t most = smaller(pieces(RUN, a->key_size), MOST_QUERIES / rows);
        c.heads = larger(smaller(most, smaller(a->cache_heads, a->cache_heads * c.segment_blocks / wanted)), 1);
    } else {
        const int64_t for_threads = smaller(pieces(wanted, a->cache_heads), rows / LEAST_QUERIES);
        const int64_t for_room = pieces(c.g->tokens, most_queries(a) / sharing(a));
        c.token_blocks = smaller(larger(for_threads, for_room), c.g->tokens);
    }
    c.head_blocks = pieces(a->cache_heads, c.heads);
    return c;
}

// The scratch memory begins with each thread's own. The partial results that wait to be merged come after that.
typedef struct {
    block block;
    float *latest, *merged;
    uintptr_t end;
} own_memory;

static own_memory lay_out(const attention *a, uintptr_t at) {
    int64_t longest = 0;
    for (int64_t i = 0; i < a->group_count; i++) longest = larger(longest, a->groups[i].longest);
    const size_t column = most_queries(a) * sizeof(float), bytes = 2 * in_vectors(larger(a->key_size, a->value_size));
    own_memory own = {.block = {.a = a, .sharing = sharing(a)}};
    own.block.queries = take_lines(&at, column * padded(a->key_size));
    own.block.scores = take_lines(&at, column * longest);
    own.block.copies = take_lines(&at, CHUNK * bytes);
    own.block.panel = take_lines(&at, CHUNK * bytes);
    const size_t run_bytes = pieces(RUN, a->key_size) * bytes;
    own.block.wanted = take_lines(&at, CHUNK * (run_bytes / WANTED_BYTES + 2) * sizeof(uintptr_t));
    own.latest = take_lines(&at, column * partial_size(a));
    own.merged = take_lines(&at, column * partial_size(a));
    own.end = at;
    return own;
}

static cut after_all(const attention *a, int threads) {
    cut c = {0};
    for (int64_t i = 0; i <= a->group_count; i++) c = next_cut(a, c, threads);
    return c;
}

needs attention_needs(const attention *a, int threads) {
    const cut all = after_all(a, threads);
    return (needs){threads * lay_out(a, 0).end + all.first_partial * partial_size(a) * sizeof(float),
                   a->group_count * a->cache_heads};
}

static void scale_queries(const block *b) {
    const attention *a = b->a;
    for (int query = 0; query < b->heads * b->rows; query++) {
        const uint8_t *given = row_of(&a->queries, head_of(b, query), b->g->first_token + token_of(b, query));
        float *vector = b->queries + query * padded(a->key_size);
        store(vector + padded(a->key_size) - LANES, splat(0));
        memcpy(vector, given + b->g->slice * a->slice_stride, a->key_size * sizeof *vector);
        for (int d = 0; d < a->key_size; d += LANES) store(vector + d, load(vector + d) * (a->scale * LOG2_E));
    }
}

static void begin_merging(const block *b, float *merged) {
    const int64_t size = partial_size(b->a);
    memset(merged, 0, b->heads * b->rows * size * sizeof *merged);
    for (int query = 0; query < b->heads * b->rows; query++) {
        float *ending = merged + (query + 1) * size - GRAIN;
        ending[TOTAL] = !!b->a->sinks;
        ending[PEAK] = b->a->sinks ? b->a->sinks[head_of(b, query)] * LOG2_E : -INFINITY;
    }
}

static void merge(const block *b, float *merged, const float *partial) {
    const int64_t room = padded(b->a->value_size);
    for (int64_t left = b->heads * b->rows; left--; merged += room + GRAIN, partial += room + GRAIN) {
        if (!partial[room + TOTAL]) continue;
        const float old = merged[room + PEAK], new = partial[room + PEAK], peak = old > new ? old : new;
        const vf of_old = power_of_two(splat(old - peak)), of_new = power_of_two(splat(new - peak));
        for (int64_t d = 0; d <= room; d += LANES)
            store(merged + d, multiply_add(load(partial + d), of_new, load(merged + d) * of_old));
        merged[room + PEAK] = peak;
    }
}

static void finish(const block *b, const float *merged) {
    const attention *a = b->a;
    for (int query = 0; query < b->heads * b->rows; query++, merged += partial_size(a)) {
        const int64_t token = b->g->slice * a->slice_tokens + b->g->first_token + token_of(b, query);
        float *out = a->out + (token * a->query_heads + head_of(b, query)) * a->value_size;
        const float total = merged[padded(a->value_size) + TOTAL], factor = total ? 1 / total : 0;
        for (int d = 0; d < a->value_size; d += LANES)
            store_some(out + d, load(merged + d) * factor, a->value_size - d);
    }
}

// A prompt is causal and a window slides, so a block of tokens may see nothing of a segment.
static bool sees(const block *b, int64_t segment) {
    for (int64_t t = b->first_token + b->tokens - 1; t >= b->first_token; t--)
        for (int64_t cell = b->g->starts[segment]; cell < b->g->starts[segment + 1]; cell++)
            if (b->g->mask[t * b->g->cells + cell] != HIDDEN) return true;
    return false;
}

static destination destination_of(const attention *a, const cut *c, int64_t item) {
    const int64_t first_head = item / c->token_blocks % c->head_blocks * c->heads;
    if (item == items_of(c)) return (destination){0};
    const int64_t segment = item / c->token_blocks / c->head_blocks;
    return (destination){segment, first_head, smaller(c->heads, a->cache_heads - first_head)};
}

static void run_item(const own_memory *own, const cut *c, int64_t item, float *partials, team *t) {
    block b = own->block;
    const attention *a = b.a;
    const group *g = b.g = c->g;
    const destination here = destination_of(a, c, item), next = destination_of(a, c, item + 1);
    b.first_token = g->tokens * (item % c->token_blocks) / c->token_blocks;
    b.tokens = g->tokens * (item % c->token_blocks + 1) / c->token_blocks - b.first_token;
    b.first_head = here.first_head, b.heads = here.heads, b.rows = b.tokens * b.sharing;
    scale_queries(&b);

    const bool is_split = c->segment_blocks > 1;
    const int64_t step = b.heads * b.rows * partial_size(a);
    if (is_split) {
        partials += (c->first_partial + b.first_head * b.rows * g->segments) * partial_size(a);
        attend_segment(&b, here.segment, next, partials + here.segment * step);
        if (!team_completes(t, c->first_counter + b.first_head / c->heads, 1, g->segments)) return;
    }
    begin_merging(&b, own->merged);
    for (int64_t s = 0; s < g->segments; s++) {
        if (is_split) {
            merge(&b, own->merged, partials + s * step);
        } else if (sees(&b, s)) {
            const destination onward = {s + 1, b.first_head, b.heads};
            attend_segment(&b, s, s + 1 < g->segments ? onward : next, own->latest);
            merge(&b, own->merged, own->latest);
        }
    }
    finish(&b, own->merged);
}

void attention_run(const attention *a, team *t, int thread, int threads) {
    const uintptr_t scratch = (uintptr_t)team_scratch(t), own_bytes = lay_out(a, 0).end;
    const own_memory own = lay_out(a, scratch + thread * own_bytes);
    share work = {.team = t, .items = after_all(a, threads).first_item, .thread = thread, .threads = threads};
    while (next_items(&work)) {
        cut c = next_cut(a, (cut){0}, threads);
        for (int64_t item = work.next; item < work.end; item++) {
            while (item >= c.first_item + items_of(&c)) c = next_cut(a, c, threads);
            run_item(&own, &c, item - c.first_item, (float *)(scratch + threads * own_bytes), t);
        }
    }
}
