// Joins products and the operations around them into stages, and decides where their results are kept.
//
// Within a stage, one thread takes a token's numbers through all the operations, while others are at other tokens. ggml
// has planned its memory for one node after another, and gives a node the memory of one that is no longer needed. So a
// result that only its own stage reads stays in scratch memory, and no node joins a stage whose inputs it would spoil.
#include "fusion.h"

enum { FURTHEST = 128 }; // nodes that are searched for the end of a result's life

// A tensor that a stage reads from the graph's memory, or one that it computes.
typedef struct use {
    const tensor *tensor;
    int node;      // for a result: its place in the graph
    location *at;
    bool in_order; // for an input: whether each of its numbers is read only for the same number of a result
    bool shared;   // for a result: whether it is a product's, which several threads write
    struct use *next;
} use;

typedef struct fused {
    stage *stage;
    use *inputs, *results;
    row_op **end_of_ops;
    const tensor *multiplied; // the input of its products
    size_t prepared_bytes;
    struct fused *earlier;
} fused;

stage *add_stage(planner *p, stage s) {
    stage *added = arena_take(p->memory, sizeof s);
    *added = s, added->odd = p->last && !p->last->odd;
    *(p->last ? &p->last->next : &p->first) = added;
    return p->last = added;
}

static fused *add_fused(planner *p, int64_t tokens) {
    stage *s = add_stage(p, (stage){.kind = FUSED, .tokens = tokens, .by_spans = true});
    return p->fused = NEW(p->memory, fused, .stage = s, .end_of_ops = &s->ops, .earlier = p->fused);
}

static fused *open_stage(const planner *p) { return p->fused && p->fused->stage == p->last ? p->fused : NULL; }

static void add_use(planner *p, use **list, use added) {
    added.next = *list;
    *list = memcpy(arena_take(p->memory, sizeof added), &added, sizeof added);
}

static const use *result_behind(const fused *f, const tensor *t) {
    const use *result = f->results;
    while (result && result->tensor != root_of(t)) result = result->next;
    return result;
}

static bool overlap(const tensor *a, size_t a_bytes, const tensor *b, size_t b_bytes) {
    return (uintptr_t)a->data < (uintptr_t)b->data + b_bytes && (uintptr_t)b->data < (uintptr_t)a->data + a_bytes;
}

// The size of a node that has its own memory.
static size_t bytes_of(const tensor *node) { return node->ne[3] * node->nb[3]; }

// An operation may put its result in the very place of an input that has the same shape, as each number is read before
// the same thread overwrites it. A product's rows are written at any time, so they may not overlap an input at all.
static bool spoils_inputs(const fused *f, const tensor *node, bool in_order) {
    for (const use *in = f->inputs; in; in = in->next) {
        const size_t bytes = ggml_nbytes(in->tensor);
        const bool in_step = in_order && in->in_order && in->tensor->data == node->data && bytes == bytes_of(node);
        if (!in_step && overlap(in->tensor, bytes, node, bytes_of(node))) return true;
    }
    return false;
}

static bool is_whole(const tensor *t, const tensor *shape) {
    return ggml_is_contiguous(t) && ggml_nelements(t) == ggml_nelements(shape);
}

// Finds the strides of a source whose operation has the rows of `shape`. Returns false if `tokens` does not suit them.
static bool find_strides(const tensor *t, const tensor *shape, int64_t tokens, size_t *of_token, size_t *of_row) {
    const bool whole = is_whole(t, shape);
    const size_t of_plane = planes_of(t) > 1 ? t->nb[2] : 0;
    *of_row = whole ? t->ne[0] * sizeof(float) : t->ne[1] > 1 ? t->nb[1] : 0;
    *of_token = !whole && planes_of(shape) == tokens ? of_plane : *of_row * (ggml_nrows(shape) / tokens);
    return whole || planes_of(shape) == tokens || planes_of(shape) == 1;
}

static int64_t most_rows(const stage *s) {
    int64_t rows = 0;
    for (int i = 0; i < s->product_count; i++) rows = larger(rows, s->products[i]->matrix.rows);
    return rows;
}

// The tokens that an operation must be divided into, or 0 if any division of its rows will do.
static int64_t tokens_needed(const row_op *op, const tensor *shape) {
    return op->kind == ROTATE ? shape->ne[2] : op->kind == STORE || op->kind == PREPARE ? ggml_nrows(shape) : 0;
}

// `out` is NULL for an operation that leaves no result in the graph's memory.
static bool can_join(const fused *f, const row_op *op, const tensor *const in[2], const tensor *out) {
    const stage *s = f->stage;
    const int64_t needed = tokens_needed(op, in[0]);
    if (needed ? needed != s->tokens : ggml_nrows(in[0]) % s->tokens) return false;
    if (s->product_count && (!is_local(op) || ggml_nelements(in[0]) / s->tokens > most_rows(s))) return false;
    for (int i = 0; i < 2 && in[i]; i++) {
        const use *result = result_behind(f, in[i]);
        size_t of_token, of_row;
        if (result && !(is_whole(in[i], in[0]) && is_whole(in[i], result->tensor))) return false;
        if (!find_strides(in[i], in[0], s->tokens, &of_token, &of_row)) return false;
    }
    return !out || !spoils_inputs(f, out, true);
}

static fused *stage_for(planner *p, const row_op *op, const tensor *const in[2], const tensor *out) {
    if (open_stage(p) && can_join(p->fused, op, in, out)) return p->fused;
    const int64_t needed = tokens_needed(op, in[0]);
    return add_fused(p, needed ? needed : planes_of(in[0]) > 1 ? planes_of(in[0]) : in[0]->ne[1]);
}

static row_op *append(planner *p, fused *f, row_op op, const tensor *const in[2]) {
    stage *s = f->stage;
    op.width = ggml_nelements(in[0]) / s->tokens;
    s->width = larger(s->width, op.width), s->by_spans &= is_local(&op);
    for (int i = 0; i < 2 && in[i]; i++) {
        const use *result = result_behind(f, in[i]);
        size_t of_token;
        find_strides(in[i], in[0], s->tokens, &of_token, &op.in[i].row_stride);
        op.in[i].at = result ? result->at : NEW(p->memory, location, IN_GRAPH, (uintptr_t)in[i]->data, of_token);
        if (!result) add_use(p, &f->inputs, (use){.tensor = in[i], .in_order = is_whole(in[i], in[0])});
    }
    row_op *added = *f->end_of_ops = memcpy(arena_take(p->memory, sizeof op), &op, sizeof op);
    f->end_of_ops = &added->next;
    return added;
}

static void add_result(planner *p, fused *f, location *at, bool shared) {
    const tensor *node = p->nodes[p->at];
    *at = (location){IN_GRAPH, (uintptr_t)node->data, bytes_of(node) / f->stage->tokens};
    add_use(p, &f->results, (use){.tensor = node, .node = p->at, .at = at, .shared = shared});
}

void fuse_op(planner *p, row_op op, const location *turns) {
    const tensor *node = p->nodes[p->at];
    const tensor *const in[2] = {node->src[0], op.kind == ROTATE || op.kind == STORE ? NULL : node->src[1]};
    fused *f = stage_for(p, &op, in, op.kind == STORE ? NULL : node);
    op.in[1].at = turns;
    row_op *added = append(p, f, op, in);
    if (op.kind == STORE)
        add_use(p, &f->inputs, (use){.tensor = node->src[1]});
    else
        add_result(p, f, &added->out, false);
    p->read_in[p->at] = f->stage;
}

// Returns where the stage `f` prepares `input` for a product. Products in the same format share that.
static location prepare_in(planner *p, fused *f, const matrix *m, const tensor *const input[2], const stage *readers) {
    for (int i = 0; i < readers->product_count; i++)
        if (readers->products[i]->matrix.format == m->format) return readers->products[i]->prepared;
    const size_t offset = f->prepared_bytes;
    append(p, f, (row_op){PREPARE, m->columns, .out = {TO_WRITE, offset, 0}, .prepared = m}, input);
    f->prepared_bytes += whole_lines(m->tokens * m->format->method->prepared_bytes(m));
    p->sizes->prepared_bytes = larger(p->sizes->prepared_bytes, f->prepared_bytes);
    return (location){TO_READ, offset, 0};
}

void fuse_product(planner *p, joint_product added, bool joins) {
    const tensor *node = p->nodes[p->at], *const input[2] = {node->src[1]};
    fused *f = open_stage(p);
    if (!joins || !f || f->multiplied != input[0] || f->stage->product_count == MOST_PRODUCTS ||
        spoils_inputs(f, node, false)) {
        stage_for(p, &(row_op){.kind = PREPARE}, input, NULL);
        f = add_fused(p, added.matrix.tokens);
        f->multiplied = input[0];
    }
    joint_product *kept = memcpy(arena_take(p->memory, sizeof added), &added, sizeof added);
    kept->prepared = prepare_in(p, f->earlier, &kept->matrix, input, f->stage);
    f->stage->products[f->stage->product_count++] = kept;
    add_use(p, &f->inputs, (use){.tensor = node->src[0]});
    add_result(p, f, &kept->out, true);
    p->read_in[p->at] = f->earlier->stage;
}

// A result is known to be dead only when ggml has given its memory to another node. Until then, another part of a graph
// that is split between devices, or llama.cpp itself, may want it.
static bool is_read_elsewhere(const planner *p, const stage *s, const use *result) {
    for (int at = result->node + 1; at < smaller(p->node_count, result->node + FURTHEST); at++) {
        const tensor *node = p->nodes[at];
        if (is_view(node) || !bytes_of(node)) continue;
        for (int i = 0; i < GGML_MAX_SRC && p->read_in[at] != s; i++)
            if (node->src[i] && root_of(node->src[i]) == result->tensor) return true;
        if (!node->view_src && overlap(node, bytes_of(node), result->tensor, bytes_of(result->tensor))) return false;
    }
    return true;
}

static void place_stage(planner *p, const fused *f) {
    const stage *s = f->stage;
    size_t own = 0, shared = 0;
    for (int i = 0; i < s->product_count; i++)
        own = larger(own, whole_lines(s->products[i]->matrix.format->method->own_bytes(&s->products[i]->matrix)));
    for (const use *result = f->results; result; result = result->next) {
        if (is_read_elsewhere(p, s, result)) continue;
        // An odd number of lines, so that tokens fall in different cache sets.
        const size_t bytes = (pieces(result->at->token_stride, 64) | 1) * 64;
        *result->at = result->shared ? (location){SHARED, shared, bytes} : (location){OWN, own, 0};
        *(result->shared ? &shared : &own) += whole_lines(result->shared ? s->tokens * bytes : bytes);
    }
    p->sizes->own_bytes = larger(p->sizes->own_bytes, own);
    p->sizes->shared_bytes = larger(p->sizes->shared_bytes, shared);
    if (s->product_count && s->ops) p->counters = larger(p->counters, pieces(most_rows(s), SPAN));
}

void place_results(planner *p) {
    const stage *next_product = NULL;
    for (const fused *f = p->fused; f; f = f->earlier) {
        place_stage(p, f);
        f->stage->next_product = next_product;
        if (f->stage->product_count) next_product = f->stage;
    }
}
