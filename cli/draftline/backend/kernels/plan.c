// Walks a ggml graph, and makes a stage, or part of one, of each node.
#include "plan.h"

#include <stdlib.h>

#include "fusion.h"

// Something that all the layers of a pass share, kept with the first node that needed it.
typedef struct shared {
    const tensor *node;
    const void *value;
    struct shared *next;
} shared;

typedef struct {
    planner planner;
    workspace *w;
    pass_tokens tokens;
    shared *orders, *turns;
    const tensor *alone; // the latest product that had a stage to itself
} walk;

static void need(planner *p, needs n) {
    p->sizes->shared_bytes = larger(p->sizes->shared_bytes, whole_lines(n.scratch));
    p->counters = larger(p->counters, n.counters);
}

// All the products of a skipped layer give zeros, so it adds nothing to the residual stream but its biases.
static bool is_skipped(const workspace *w, const tensor *weights) {
    if (strncmp(weights->name, "blk.", 4)) return false;
    const unsigned long layer = strtoul(weights->name + 4, NULL, 10);
    return layer < MOST_LAYERS && w->skipped[layer];
}

static bool is_shortlisted(const workspace *w, const tensor *weights, const product *p) {
    if (!w->shortlisting || (strcmp(weights->name, "output.weight") && strcmp(weights->name, "token_embd.weight")))
        return false;
    return shortlist_fits(w->shortlist, p);
}

static void plan_product(walk *k, const tensor *node) {
    workspace *w = k->w;
    planner *p = &k->planner;
    const tensor *weights = node->src[0], *last = k->alone;
    product taken = product_of(node);
    taken.copy = w->memory.copies && is_mapped(weights) ? copy_for(w->memory.copies, &taken) : NULL;
    const bool skipped = is_skipped(w, weights), listed = is_shortlisted(w, weights, &taken);
    if (!taken.chosen.data && !listed) {
        const matrix m = matrix_of(&taken);
        const bool fresh = m.copy && !skipped && !m.format->method->is_packed(&m);
        fuse_product(p, (joint_product){m, .skipped = skipped, .fresh = fresh}, !is_streaming(w->memory.copies));
        return;
    }
    taken.release = release_mapped;
    const bool follows = !listed && p->last && p->last->kind == ALONE && !p->last->skipped;
    taken.same_input = follows && last->src[1] == node->src[1] && last->src[2] == node->src[2] &&
                       last->src[0]->type == weights->type;
    add_stage(p, (stage){ALONE, .product = taken, .shortlist = listed ? w->shortlist : NULL, .skipped = skipped});
    need(p, (needs){.scratch = listed ? shortlist_scratch(w->shortlist, &taken, w->threads)
                                      : product_scratch(&taken, w->threads)});
    k->alone = node;
}

// The cell that each token of the pass gets in an attention node's cache, or NULL if that is not known.
static const int64_t *cells_written(const walk *k, const tensor *node) {
    for (int at = k->planner.at; at--;) {
        const tensor *write = k->planner.nodes[at], *cells = write->src[1];
        if (write->op != GGML_OP_SET_ROWS || write->view_src != node->src[1]->view_src) continue;
        if (cells->type != GGML_TYPE_I64 || ggml_nelements(cells) != k->tokens.count || !is_given(cells)) continue;
        // ggml may have used this memory again by the time that attention runs.
        return memcpy(arena_take(k->planner.memory, ggml_nbytes(cells)), cells->data, ggml_nbytes(cells));
    }
    return NULL;
}

static void order_first(walk *k, const tensor *node, attention *a) {
    const attention_mask mask = mask_of(node);
    pass_tokens tokens = k->tokens;
    tokens.keys = a->keys, tokens.cells = cells_written(k, node);
    const bool known = tokens.cells && a->key_size >= POSITION_BITS && mask.slices * mask.tokens == tokens.count;
    if (known) mark_positions(&add_stage(&k->planner, (stage){MARKS, .marks = tokens})->marks);
    if (!known && !k->w->left[0]) strcpy(k->w->left, "the ordering of attention's cells");
    order_cells(a, &mask, known ? &tokens : NULL, k->planner.memory);
}

static void plan_attention(walk *k, const tensor *node) {
    attention a = attention_of(node);
    const shared *same = k->orders;
    while (same && (same->node->src[3] != node->src[3] || same->node->src[5] != node->src[5])) same = same->next;
    if (same) {
        const attention *first = same->value;
        a.groups = first->groups, a.group_count = first->group_count;
    } else {
        order_first(k, node, &a);
    }
    const stage *added = add_stage(&k->planner, (stage){ATTENTION, .attention = a});
    if (!same) k->orders = NEW(k->planner.memory, shared, node, &added->attention, k->orders);
    need(&k->planner, attention_needs(&a, k->w->threads));
}

// RoPE's angles have many variants. ggml works them out for us, once a pass, by turning a row of unit vectors.
static const location *turns_for(walk *k, const tensor *node, const row_op *op) {
    planner *p = &k->planner;
    for (const shared *same = k->turns; same; same = same->next)
        if (has_same_angles(same->node, node)) return same->value;
    const size_t bytes = op->row * sizeof(float);
    float *ones = arena_take(p->memory, bytes);
    for (int i = 0; i < op->row; i++) ones[i] = op->by_halves ? i < op->rotated / 2 : i % 2 == 0;
    tensor *both = arena_take(p->memory, 2 * sizeof *both), *units = both, *table = both + 1;
    *table = *node, table->ne[1] = 1, table->nb[2] = bytes, table->nb[3] = node->ne[2] * bytes;
    *units = *table, units->op = GGML_OP_NONE, units->data = ones, units->nb[2] = 0;
    table->src[0] = units, table->data = arena_take(p->memory, table->nb[3]);
    p->first = NEW(p->memory, stage, LEFT_TO_GGML, .node = table, .next = p->first);
    if (!p->last) p->last = p->first;
    const location *turns = NEW(p->memory, location, IN_GRAPH, (uintptr_t)table->data, bytes);
    k->turns = NEW(p->memory, shared, node, turns, k->turns);
    return turns;
}

static void plan_node(walk *k, tensor *node) {
    row_op op;
    if (is_covered(node)) {
        is_product(node) ? plan_product(k, node) : plan_attention(k, node);
    } else if (as_row_op(node, &op)) {
        fuse_op(&k->planner, op, op.kind == ROTATE ? turns_for(k, node, &op) : NULL);
    } else {
        if (!k->w->left[0] && !is_repeatable_in_ggml(node)) describe(node, k->w->left, sizeof k->w->left);
        add_stage(&k->planner, (stage){LEFT_TO_GGML, .node = node});
        return;
    }
    k->w->taken++;
}

stage *plan_pass(workspace *w, tensor **nodes, int count, pass_tokens tokens) {
    stage_memory *m = &w->memory;
    walk k = {.planner = {nodes, count, .memory = &w->arena, .sizes = m}, .w = w, .tokens = tokens};
    planner *p = &k.planner;
    m->shared_bytes = m->prepared_bytes = m->own_bytes = 0;
    p->read_in = memset(arena_take(p->memory, count * sizeof *p->read_in), 0, count * sizeof *p->read_in);
    for (; p->at < count; p->at++)
        if (is_computed(nodes[p->at])) plan_node(&k, nodes[p->at]);
    place_results(p);
    const needs all = {m->shared_bytes + 2 * m->prepared_bytes + w->threads * m->own_bytes, p->counters};
    if (!team_reserve(m->team, all)) longjmp(w->arena.no_memory, 1);
    return p->first;
}
