// Puts the kernels into llama.cpp's graphs.
//
// ggml's scheduler asks `cb_eval` about each node before it runs. This one always answers "not needed", so
// the graph is never split, and meanwhile turns the nodes that we cover into custom ops, which ggml then
// runs on its own threads. That goes beyond the callback's documented purpose: hence the exact pin of
// llama-cpp-python, and the self-test.
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml.h"
#include "kernels.h"

typedef struct ggml_tensor tensor;
typedef int32_t op_params[GGML_MAX_OP_PARAMS / sizeof(int32_t)];

// A custom op leaves the end of its parameters unused, and attention's scale is kept there.
enum { SCALE_SLOT = sizeof(op_params) / sizeof(int32_t) - 1 };

enum { MOST_DENSE = 1 << 21 }; // weights; ggml is faster on a larger matrix of floats

typedef struct {
    team *team;
    int threads;
    int64_t taken;
    op_params as_product, as_dense, as_attention;
    const tensor *prepared; // the product whose input the scratch memory holds, for q, k and v to share
} workspace;

static bool in_host_memory(const tensor *t) { return t->buffer && ggml_backend_buffer_is_host(t->buffer); }

static product product_of(const tensor *node) {
    const tensor *weights = node->src[0], *input = node->src[1];
    return (product){
        .format = find_format(ggml_type_name(weights->type)),
        .weights = weights->data,
        .input = input->data,
        .out = node->data,
        .rows = weights->ne[1],
        .columns = weights->ne[0],
        .tokens = ggml_nrows(input),
        .row_bytes = weights->nb[1],
        .input_gap = ggml_is_contiguous(input) ? 0 : (int64_t)(input->nb[1] / sizeof(float)) - input->ne[0],
    };
}

static by_head heads_of(const tensor *t) { return (by_head){t->data, t->nb[1], t->nb[2]}; }

static void *slice_of(const tensor *t, int64_t slice) { return (uint8_t *)t->data + slice * t->nb[3]; }

// A unified cache, which trees need, gives each slice of the batch a list of the rows that it may see.
static attention attention_of(const tensor *node, int64_t slice) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3], *list = node->src[5];
    return (attention){
        .queries = {slice_of(q, slice), q->nb[1], q->nb[2]},
        .keys = heads_of(k),
        .values = heads_of(v),
        .mask = slice_of(mask, slice),
        .mask_stride = mask->nb[1],
        .cell_rows = list ? (const int32_t *)list->data + slice * list->ne[0] : NULL,
        .out = slice_of(node, slice),
        .tokens = q->ne[1],
        .cells = list ? list->ne[0] : k->ne[1],
        .query_heads = q->ne[2],
        .cache_heads = k->ne[2],
        .head_size = q->ne[0],
    };
}

static void run_product(tensor *node, int thread, int threads, void *argument) {
    workspace *w = argument;
    product p = product_of(node);
    const tensor *last = w->prepared;
    p.same_input = last && last->src[1] == node->src[1] && last->src[0]->type == node->src[0]->type;
    product_run(&p, w->team, thread, threads);
    // Preparing an input has a barrier in it, so every thread has looked by now.
    if (thread == 0 && !p.same_input) w->prepared = node;
}

static void run_dense(tensor *node, int thread, int threads, void *argument) {
    (void)argument;
    product p = product_of(node);
    dense_run(&p, thread, threads);
}

static void run_attention(tensor *node, int thread, int threads, void *argument) {
    workspace *w = argument;
    for (int64_t slice = 0; slice < node->ne[3]; slice++) {
        attention a = attention_of(node, slice);
        memcpy(&a.scale, &node->op_params[SCALE_SLOT], sizeof a.scale);
        if (slice) team_barrier(w->team, threads);
        attention_run(&a, w->team, thread, threads);
    }
    if (thread == 0) w->prepared = NULL;
}

static void take(workspace *w, tensor *node, const op_params params) {
    node->op = GGML_OP_CUSTOM;
    memcpy(node->op_params, params, sizeof(op_params));
    w->taken++;
}

static void try_product(workspace *w, tensor *node) {
    const tensor *weights = node->src[0], *input = node->src[1];
    product p = product_of(node);
    bool in_rows = ggml_is_contiguous(input) || (ggml_is_matrix(input) && input->nb[0] == sizeof(float));
    if (!ggml_is_matrix(weights) || !ggml_is_contiguous(weights)) return;
    if (input->type != GGML_TYPE_F32 || !in_rows || !ggml_is_contiguous(node)) return;
    if (p.format && team_reserve(w->team, product_scratch(&p, w->threads)))
        take(w, node, w->as_product);
    else if (weights->type == GGML_TYPE_F32 && weights->op == GGML_OP_NONE && ggml_nelements(weights) <= MOST_DENSE)
        take(w, node, w->as_dense);
}

static void try_attention(workspace *w, tensor *node) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    int32_t scale = node->op_params[0];
    bool alibi = node->op_params[1], soft_cap = node->op_params[2], sinks = node->src[4];
    if (alibi || soft_cap || sinks) return;
    if (!mask || mask->type != GGML_TYPE_F16 || mask->ne[2] != 1 || mask->ne[3] != q->ne[3]) return;
    if (q->type != GGML_TYPE_F32 || k->type != GGML_TYPE_F16 || v->type != GGML_TYPE_F16) return;
    if (k->ne[3] != 1 || !ggml_are_same_shape(k, v) || q->ne[2] % k->ne[2] || !ggml_is_contiguous(node)) return;
    attention a = attention_of(node, 0);
    if (!attention_covers(&a) || !team_reserve(w->team, attention_scratch(&a, w->threads))) return;
    take(w, node, w->as_attention);
    node->op_params[SCALE_SLOT] = scale;
}

EXPORT bool dl_hook(tensor *node, bool ask, void *argument) {
    ((workspace *)argument)->prepared = NULL; // A new pass reuses the last one's tensors.
    if (!ask || (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_FLASH_ATTN_EXT)) return false;
    if (ggml_is_empty(node) || !in_host_memory(node) || node->type != GGML_TYPE_F32) return false;
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && !in_host_memory(node->src[i])) return false;
    (node->op == GGML_OP_MUL_MAT ? try_product : try_attention)(argument, node);
    return false;
}

// The layout of a custom op's parameters is private, so they are copied from a node that ggml makes.
static bool learn_params(op_params params, ggml_custom_op_t function, workspace *w) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){ggml_tensor_overhead(), NULL, true});
    if (!context) return false;
    tensor *node = ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, function, GGML_N_TASKS_MAX, w);
    memcpy(params, node->op_params, sizeof(op_params));
    ggml_free(context);
    return params[SCALE_SLOT] == 0;
}

EXPORT void dl_close(workspace *w) {
    team_free(w->team);
    free(w);
}

EXPORT workspace *dl_open(int threads) {
    workspace *w = calloc(1, sizeof *w);
    if (!w) return NULL;
    w->threads = threads;
    w->team = team_new(threads);
    if (w->team && learn_params(w->as_product, run_product, w) && learn_params(w->as_dense, run_dense, w) &&
        learn_params(w->as_attention, run_attention, w))
        return w;
    dl_close(w);
    return NULL;
}

EXPORT int64_t dl_taken(const workspace *w) { return w->taken; }
