// Replaces the matrix products and the attention in llama.cpp's compute graphs with draftline's kernels.
//
// ggml's scheduler asks `cb_eval` about each node before the graph runs. This one always answers "not needed", so
// the graph is never split, and meanwhile turns the nodes that we cover into custom ops, which ggml then
// runs on its own threads. That goes beyond the callback's documented purpose: hence the exact pin of
// llama-cpp-python, and the self-test.
#include <stdlib.h>
#include <string.h>

#include "cell_order.h"
#include "copies.h"
#include "nodes.h"

// What we keep with a node that we took, at the end of its parameters, which a custom op leaves unused.
typedef struct {
    attention_numbers numbers;
    bool same_input;    // the previous product left this same input prepared, as with q, k and v
    uint8_t order;      // 1 + the index in `orders` of attention's cell order, or 0 for the cache's own
    bool sorts;         // whether this is the first node of the pass to have that order, and so works it out
    const tensor *next; // the product after it
    uint8_t *copy;      // the packed copy of its weights
} notes;

typedef uint8_t op_params[GGML_MAX_OP_PARAMS];
enum { NOTES_AT = sizeof(op_params) - sizeof(notes), MOST_MASKS = 4, WRITES_KEPT = 4, MOST_LAYERS = 1024 };

typedef struct {
    team *team;
    copies *copies; // may be NULL
    int threads; // the most threads that a pass may use
    op_params as_product, as_attention;
    // While the hook walks a graph: the latest product, and whether its input is still in the scratch memory.
    tensor *product;
    bool prepared;

    pass_tokens tokens;
    const tensor *writes[WRITES_KEPT]; // the latest nodes that put rows in a cache
    const tensor *masks[MOST_MASKS];   // the distinct attention masks of this pass so far
    cell_order orders[MOST_MASKS];     // the cell order for each mask

    int64_t taken;
    char left[256]; // the first node that made a pass not repeatable
    bool surveying; // If so, nodes are only looked at, and nothing is computed.

    bool skips, skipped[MOST_LAYERS]; // for a draft that is the main model without some layers

    shortlist *shortlist;
    bool shortlisting;
    const tensor *shortlisted; // the node that it stands in for in this pass
} workspace;

static notes notes_of(const tensor *node) {
    notes n;
    memcpy(&n, (const uint8_t *)node->op_params + NOTES_AT, sizeof n);
    return n;
}

static void keep_notes(tensor *node, notes n) { memcpy((uint8_t *)node->op_params + NOTES_AT, &n, sizeof n); }

static product taken_product(const tensor *node) {
    const notes n = notes_of(node);
    product p = product_of(node);
    p.same_input = n.same_input, p.copy = n.copy, p.release = release_mapped;
    return p;
}

// All the products of a skipped layer give zeros, so it adds nothing to the residual stream but its biases.
static bool is_skipped(const workspace *w, const tensor *node) {
    const char *name = node->src[0]->name;
    if (!w->skips || strncmp(name, "blk.", 4)) return false;
    const unsigned long layer = strtoul(name + 4, NULL, 10);
    return layer < MOST_LAYERS && w->skipped[layer];
}

static void run_product(tensor *node, int thread, int threads, void *argument) {
    workspace *w = argument;
    if (is_skipped(w, node)) {
        if (thread == 0) memset(node->data, 0, ggml_nbytes(node));
        return;
    }
    const notes n = notes_of(node);
    product p = taken_product(node);
    if (thread == 0) stream_from(w->copies, p.weights);
    if (node == w->shortlisted)
        shortlist_run(w->shortlist, &p, w->team, thread, threads);
    else
        product_run(&p, w->team, thread, threads);
    if (n.next && n.next != w->shortlisted && !is_skipped(w, n.next)) {
        p = taken_product(n.next);
        product_start_reading(&p, thread, threads);
    }
}

static void run_attention(tensor *node, int thread, int threads, void *argument) {
    workspace *w = argument;
    const notes n = notes_of(node);
    cell_order *order = n.order ? w->orders + n.order - 1 : NULL;
    for (int64_t slice = 0; n.sorts && thread == 0 && slice < node->ne[3]; slice++) {
        const attention a = attention_of(node, n.numbers, slice);
        if (!slice) order_mark(order, &a, &w->tokens);
        order_add_slice(order, &a, slice, &w->tokens);
    }
    if (n.sorts) team_barrier(w->team, threads);
    for (int64_t part = 0; part < (order ? order->count : node->ne[3]); part++) {
        attention a = attention_of(node, n.numbers, order ? order->groups[part].slice : part);
        if (order) a = attention_of_group(a, order->groups + part);
        if (part) team_barrier(w->team, threads);
        attention_run(&a, w->team, thread, threads);
    }
}

static void take(workspace *w, tensor *node, const op_params params, notes n) {
    node->op = GGML_OP_CUSTOM;
    memcpy(node->op_params, params, sizeof(op_params));
    keep_notes(node, n);
    w->taken++;
}

static bool take_product(workspace *w, tensor *node) {
    const product p = product_of(node);
    if (!team_reserve(w->team, product_scratch(&p, w->threads))) return false;
    tensor *last = w->product;
    const bool same_input = last && w->prepared && last->src[1] == node->src[1] && last->src[2] == node->src[2] &&
                            last->src[0]->type == node->src[0]->type;
    if (last) {
        notes earlier = notes_of(last);
        earlier.next = node;
        keep_notes(last, earlier);
    }
    uint8_t *copy = w->copies && is_mapped(node->src[0]) ? copy_for(w->copies, &p) : NULL;
    take(w, node, w->as_product, (notes){.same_input = same_input, .copy = copy});
    w->product = node, w->prepared = true;
    return true;
}

static bool take_attention(workspace *w, tensor *node) {
    notes n = {0};
    memcpy(&n.numbers, node->op_params, sizeof n.numbers);
    const attention a = attention_of(node, n.numbers, 0);
    if (!team_reserve(w->team, attention_scratch(&a, w->threads))) return false;
    take(w, node, w->as_attention, n);
    w->prepared = false;
    return true;
}

static bool is_taken_as(const tensor *node, const op_params params) {
    return node->op == GGML_OP_CUSTOM && !memcmp(node->op_params, params, NOTES_AT);
}

// A reused graph's nodes are already taken, but the short list may have changed, so this runs in every pass.
static void try_shortlist(workspace *w, const tensor *node) {
    if (!w->shortlisting || !is_taken_as(node, w->as_product)) return;
    if (strcmp(node->src[0]->name, "output.weight") && strcmp(node->src[0]->name, "token_embd.weight")) return;
    const product p = product_of(node);
    if (shortlist_fits(w->shortlist, &p) && team_reserve(w->team, shortlist_scratch(w->shortlist, &p, w->threads)))
        w->shortlisted = node;
}

// The cell that each token of the pass gets in an attention node's cache, or NULL if that is not known.
static const int64_t *cells_written(const workspace *w, const tensor *node) {
    for (int i = 0; i < WRITES_KEPT && w->writes[i]; i++) {
        const tensor *cells = w->writes[i]->src[1];
        const bool for_all = cells->type == GGML_TYPE_I64 && ggml_nelements(cells) == w->tokens.count;
        if (for_all && w->writes[i]->view_src == node->src[1]->view_src) return cells->data;
    }
    return NULL;
}

// Gives an attention node that we took the order of its cells in this pass. Returns whether it has one.
static bool order_cells(workspace *w, tensor *node) {
    notes n = notes_of(node);
    const attention a = attention_of(node, n.numbers, 0);
    int at = 0;
    while (at < MOST_MASKS && w->masks[at] && w->masks[at] != node->src[3]) at++;
    const int64_t *written = at < MOST_MASKS && !w->masks[at] ? cells_written(w, node) : NULL;
    n.sorts = written && order_covers(&a) && a.tokens * node->ne[3] == w->tokens.count &&
              order_begin(w->orders + at, written, w->tokens.count, a.cells);
    if (n.sorts) w->masks[at] = node->src[3];
    n.order = at < MOST_MASKS && w->masks[at] ? at + 1 : 0;
    keep_notes(node, n);
    return n.order;
}

static bool try_to_take(workspace *w, tensor *node) {
    if (is_product(node)) return is_covered(node) && take_product(w, node);
    if (is_attention(node)) return is_covered(node) && take_attention(w, node);
    return is_taken_as(node, w->as_product) || is_taken_as(node, w->as_attention);
}

EXPORT bool dl_hook(tensor *node, bool ask, void *argument) {
    workspace *w = argument;
    if (!ask) return false;
    // The graph is split here. The CPU's part so far has run, and its next part may move the scratch memory.
    if (!in_host_memory(node)) w->product = NULL;
    if (!ggml_is_empty(node) && !try_to_take(w, node) && !w->left[0] && !is_repeatable_in_ggml(node))
        describe(node, w->left, sizeof w->left);
    if (node->op == GGML_OP_SET_ROWS) {
        memmove(w->writes + 1, w->writes, sizeof w->writes - sizeof *w->writes);
        w->writes[0] = node;
    }
    if (is_taken_as(node, w->as_attention) && !order_cells(w, node) && !w->left[0])
        strcpy(w->left, "the ordering of attention's cells");
    try_shortlist(w, node);
    if (w->surveying) node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
    return false;
}

// Each pass is one graph, which reuses the tensors of the last one.
EXPORT void dl_begin_pass(workspace *w, int64_t tokens, const int32_t *positions, const int32_t *owners) {
    w->product = NULL, w->shortlisted = NULL;
    w->tokens = (pass_tokens){tokens, positions, owners};
    memset(w->writes, 0, sizeof w->writes);
    memset(w->masks, 0, sizeof w->masks);
}

// A worker's server has no scheduler, and so no `cb_eval`. There the CPU backend's own `graph_compute` is wrapped.
// The tokens' positions are taken from RoPE. Their owners are not known, so the mask alone keeps requests apart.
enum { MOST_TOKENS = 512 };
typedef enum ggml_status graph_compute(void *backend, struct ggml_cgraph *graph);
static graph_compute *wrapped;
static workspace *of_server;

static enum ggml_status compute_on_kernels(void *backend, struct ggml_cgraph *graph) {
    static int32_t positions[MOST_TOKENS], one_owner[MOST_TOKENS];
    int64_t tokens = 0;
    for (int i = 0; i < ggml_graph_n_nodes(graph) && !tokens; i++) {
        const tensor *node = ggml_graph_node(graph, i), *given = node->src[1];
        if (node->op != GGML_OP_ROPE || given->op != GGML_OP_NONE || node->ne[2] > MOST_TOKENS) continue;
        memcpy(positions, given->data, (tokens = node->ne[2]) * sizeof *positions);
    }
    dl_begin_pass(of_server, tokens, positions, one_owner);
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) dl_hook(ggml_graph_node(graph, i), true, of_server);
    return wrapped(backend, graph);
}

EXPORT graph_compute *dl_wrap(workspace *w, graph_compute *usual) {
    of_server = w, wrapped = usual;
    return compute_on_kernels;
}

// The layout of a custom op's parameters is private, so they are copied from a node that ggml makes.
static bool learn_params(op_params params, ggml_custom_op_t function, workspace *w) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){ggml_tensor_overhead(), NULL, true});
    if (!context) return false;
    tensor *node = ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, function, GGML_N_TASKS_MAX, w);
    memcpy(params, node->op_params, sizeof(op_params));
    ggml_free(context);
    static const op_params ZEROS;
    return !memcmp(params + NOTES_AT, ZEROS, sizeof(notes));
}

EXPORT void dl_close(workspace *w) {
    team_free(w->team);
    for (int i = 0; i < MOST_MASKS; i++) order_free(w->orders + i);
    shortlist_free(w->shortlist);
    free(w);
}

EXPORT workspace *dl_open(int threads, copies *packed) {
    workspace *w = calloc(1, sizeof *w);
    if (!w) return NULL;
    w->threads = threads;
    w->team = team_new(threads);
    w->copies = packed;
    if (w->team && learn_params(w->as_product, run_product, w) && learn_params(w->as_attention, run_attention, w))
        return w;
    dl_close(w);
    return NULL;
}

EXPORT int64_t dl_taken(const workspace *w) { return w->taken; }
EXPORT const char *dl_left(const workspace *w) { return w->left; }
EXPORT void dl_survey(workspace *w) { w->surveying = true; }

EXPORT void dl_skip(workspace *w, const int32_t *layers, int64_t count) {
    memset(w->skipped, 0, sizeof w->skipped);
    for (int64_t i = 0; i < count; i++)
        if (layers[i] >= 0 && layers[i] < MOST_LAYERS) w->skipped[layers[i]] = true;
    w->skips = count;
}

// The output matrix is cut down to `rows`, or is whole again if there are none. Rows that were listed last time
// should come first, in the same order: only the others are copied.
EXPORT bool dl_shortlist(workspace *w, int64_t all_rows, int64_t capacity, const int32_t *rows, int64_t count) {
    if (!w->shortlist) w->shortlist = shortlist_new(all_rows, capacity);
    w->shortlisting = count && w->shortlist;
    if (w->shortlisting) shortlist_set(w->shortlist, rows, count);
    return w->shortlisting;
}
