// Decides which nodes of a ggml graph the kernels can run, and translates their tensors into the kernels' arguments.
#include "nodes.h"

#include <stdio.h>
#include <string.h>

#include "ggml-backend.h"

// A product with experts has their numbers as its third source. Its input is [token][choice][column], with one
// choice standing for all if they are the same. Another product's input is rows, in any number of dimensions.
product product_of(const tensor *node) {
    const tensor *weights = node->src[0], *input = node->src[1], *chosen = node->src[2];
    product p = {
        .format = find_format(ggml_type_name(weights->type)),
        .weights = weights->data,
        .row_bytes = weights->nb[1],
        .expert_bytes = weights->nb[2],
        .input = {input->data, ggml_is_contiguous(input) ? input->ne[0] * sizeof(float) : input->nb[1], 0},
        .out = node->data,
        .rows = weights->ne[1],
        .columns = weights->ne[0],
        .tokens = ggml_nrows(input),
        .experts = weights->ne[2],
        .choices = 1,
    };
    if (chosen) {
        p.input = (by_token){input->data, input->nb[2], input->ne[1] == 1 ? 0 : input->nb[1]};
        p.chosen = (by_token){chosen->data, chosen->nb[1], chosen->nb[0]};
        p.tokens = chosen->ne[1], p.choices = chosen->ne[0];
    }
    return p;
}

static by_head heads_of(const tensor *t) { return (by_head){t->data, t->nb[1], t->nb[2]}; }

static void *slice_of(const tensor *t, int64_t slice) { return (uint8_t *)t->data + slice * t->nb[3]; }

// A unified cache, which trees need, gives each slice of the batch a list of the rows that it may see.
attention attention_of(const tensor *node, attention_numbers numbers, int64_t slice) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    const tensor *sinks = node->src[4], *list = node->src[5];
    return (attention){
        .queries = {slice_of(q, slice), q->nb[1], q->nb[2]},
        .keys = heads_of(k),
        .values = heads_of(v),
        .mask = slice_of(mask, slice),
        .mask_stride = mask->nb[1],
        .cell_rows = list ? (const int32_t *)list->data + slice * list->ne[0] : NULL,
        .sinks = sinks ? sinks->data : NULL,
        .out = slice_of(node, slice),
        .tokens = q->ne[1],
        .cells = list ? list->ne[0] : k->ne[1],
        .query_heads = q->ne[2],
        .cache_heads = k->ne[2],
        .key_size = k->ne[0],
        .value_size = v->ne[0],
        .scale = numbers.scale,
        .soft_cap = numbers.soft_cap,
        .max_bias = numbers.max_bias,
    };
}

bool is_product(const tensor *node) { return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID; }
bool is_attention(const tensor *node) { return node->op == GGML_OP_FLASH_ATTN_EXT; }

bool in_host_memory(const tensor *t) { return t->buffer && ggml_backend_buffer_is_host(t->buffer); }

// A product of two activations, or with the cache, may have cells or tokens among the terms of its sums.
static bool is_weights(const tensor *t) {
    return (t->view_src ? t->view_src : t)->op == GGML_OP_NONE && t->op != GGML_OP_PERMUTE;
}

static bool covers_product(const tensor *node) {
    const tensor *weights = node->src[0], *input = node->src[1], *chosen = node->src[2];
    if (!product_of(node).format || !is_weights(weights) || !ggml_is_contiguous(weights)) return false;
    if (input->type != GGML_TYPE_F32 || input->nb[0] != sizeof(float)) return false;
    if (chosen) return input->ne[1] == 1 || input->ne[1] == chosen->ne[0];
    return ggml_is_matrix(weights) && (ggml_is_contiguous(input) || ggml_is_matrix(input));
}

static bool covers_attention(const tensor *node) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3];
    if (!mask || mask->type != GGML_TYPE_F16 || mask->ne[2] != 1 || mask->ne[3] != q->ne[3]) return false;
    if (q->type != GGML_TYPE_F32 || k->type != GGML_TYPE_F16 || v->type != GGML_TYPE_F16) return false;
    if (k->ne[3] != 1 || k->ne[2] != v->ne[2] || q->ne[2] % k->ne[2] || node->src[6]) return false;
    const attention a = attention_of(node, (attention_numbers){0}, 0);
    return attention_covers(&a);
}

bool is_covered(const tensor *node) {
    if (!in_host_memory(node) || node->type != GGML_TYPE_F32 || !ggml_is_contiguous(node)) return false;
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && !in_host_memory(node->src[i])) return false;
    return is_product(node) ? covers_product(node) : covers_attention(node);
}

// The listed ops only move numbers, or work on one row at a time, or on one token after another. Any other op
// counts as not repeatable, whether or not it is.
bool is_repeatable_in_ggml(const tensor *node) {
    switch (node->op) {
    case GGML_OP_NONE: case GGML_OP_VIEW: case GGML_OP_RESHAPE: case GGML_OP_PERMUTE: case GGML_OP_TRANSPOSE:
    case GGML_OP_DUP: case GGML_OP_CPY: case GGML_OP_CONT: case GGML_OP_CONCAT: case GGML_OP_REPEAT:
    case GGML_OP_GET_ROWS: case GGML_OP_SET_ROWS: case GGML_OP_FILL: case GGML_OP_PAD: case GGML_OP_ARANGE:
    case GGML_OP_ADD: case GGML_OP_ADD_ID: case GGML_OP_SUB: case GGML_OP_MUL: case GGML_OP_DIV: case GGML_OP_SCALE:
    case GGML_OP_SQR: case GGML_OP_SQRT: case GGML_OP_LOG: case GGML_OP_CLAMP: case GGML_OP_UNARY: case GGML_OP_GLU:
    case GGML_OP_NORM: case GGML_OP_RMS_NORM: case GGML_OP_L2_NORM: case GGML_OP_SUM_ROWS: case GGML_OP_ROPE:
    case GGML_OP_ARGSORT: case GGML_OP_TOP_K: case GGML_OP_SSM_CONV: case GGML_OP_SSM_SCAN:
    case GGML_OP_GATED_DELTA_NET:
        return true;
    case GGML_OP_SOFT_MAX:
        return !node->src[1]; // With a mask it is attention's, over however many cells the pass has.
    default:
        return false;
    }
}

void describe(const tensor *node, char *out, size_t room) {
    const tensor *first = node->src[0];
    if (!in_host_memory(node))
        snprintf(out, room, "the layers that are not on the CPU");
    else if (is_attention(node))
        snprintf(out, room, "attention with heads of %d and a cache in %s", (int)first->ne[0],
                 ggml_type_name(node->src[1]->type));
    else if (is_product(node) && is_weights(first))
        snprintf(out, room, "the product with %s (%s)", first->name, ggml_type_name(first->type));
    else
        snprintf(out, room, "the %s node %s", ggml_op_name(node->op), node->name);
}

bool is_mapped(const tensor *weights) { return !strcmp(ggml_backend_buffer_name(weights->buffer), "CPU_Mapped"); }
