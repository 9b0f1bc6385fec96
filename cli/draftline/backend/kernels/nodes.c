// Decides which nodes of a ggml graph the kernels can run, and translates their tensors into the kernels' arguments.
#include "nodes.h"

#include <stdio.h>
#include <string.h>

#include "ggml-backend.h"

static const format *format_of(enum ggml_type type) {
    static _Thread_local const format *known[GGML_TYPE_COUNT];
    return known[type] ? known[type] : (known[type] = find_format(ggml_type_name(type)));
}

// A product with experts has their numbers as its third source. Its input is [token][choice][column], with one
// choice standing for all if they are the same. Another product's input is rows, in any number of dimensions.
product product_of(const tensor *node) {
    const tensor *weights = node->src[0], *input = node->src[1], *chosen = node->src[2];
    product p = {
        .format = format_of(weights->type),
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

static float float_parameter(const tensor *node, int number) {
    float value;
    return memcpy(&value, node->op_params + number, sizeof value), value;
}

static by_head heads_of(const tensor *t) { return (by_head){t->data, t->nb[1], t->nb[2], t->type == GGML_TYPE_Q8_0}; }

attention attention_of(const tensor *node) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *sinks = node->src[4];
    return (attention){
        .queries = heads_of(q),
        .slice_stride = q->nb[3],
        .keys = heads_of(k),
        .values = heads_of(v),
        .sinks = sinks ? sinks->data : NULL,
        .out = node->data,
        .slice_tokens = q->ne[1],
        .query_heads = q->ne[2],
        .cache_heads = k->ne[2],
        .key_size = k->ne[0],
        .value_size = v->ne[0],
        .scale = float_parameter(node, 0),
        .max_bias = float_parameter(node, 1),
        .soft_cap = float_parameter(node, 2),
    };
}

// A unified cache, which trees need, gives each slice of the batch a list of the rows that it may see.
attention_mask mask_of(const tensor *node) {
    const tensor *q = node->src[0], *k = node->src[1], *mask = node->src[3], *list = node->src[5];
    return (attention_mask){mask->data, mask->nb[1], mask->nb[3], list ? list->data : NULL,
                            q->ne[3],   q->ne[1],    list ? list->ne[0] : k->ne[1]};
}

bool is_computed(const tensor *node) {
    return node->flags & GGML_TENSOR_FLAG_COMPUTE && node->op != GGML_OP_NONE && !is_view(node) && !ggml_is_empty(node);
}

bool is_product(const tensor *node) { return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID; }
static bool is_attention(const tensor *node) { return node->op == GGML_OP_FLASH_ATTN_EXT; }

// Weights that llama.cpp has repacked for its own kernels are not.
static bool in_host_memory(const tensor *t) { return t->buffer && ggml_backend_buffer_is_host(t->buffer); }

// A product of two activations, or with the cache, may have cells or tokens among the terms of its sums.
static bool is_weights(const tensor *t) { return is_given(t) && t->op != GGML_OP_PERMUTE; }

static bool covers_product(const tensor *node) {
    const tensor *weights = node->src[0], *input = node->src[1], *chosen = node->src[2];
    if (!format_of(weights->type) || !is_weights(weights) || !ggml_is_contiguous(weights)) return false;
    if (input->type != GGML_TYPE_F32 || input->nb[0] != sizeof(float)) return false;
    if (chosen) return input->ne[1] == 1 || input->ne[1] == chosen->ne[0];
    const bool evenly_spaced = is_stacked(input) && (planes_of(input) == 1 || input->nb[2] == input->ne[1] * input->nb[1]);
    return ggml_is_matrix(weights) && (ggml_is_contiguous(input) || evenly_spaced);
}

static bool is_cache(const tensor *t) {
    return (t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_Q8_0) && t->ne[0] <= MAX_HEAD && t->ne[3] == 1;
}

static bool covers_attention(const tensor *node) {
    const tensor *q = node->src[0], *k = node->src[1], *v = node->src[2], *mask = node->src[3], *list = node->src[5];
    if (!mask || mask->type != GGML_TYPE_F16 || mask->ne[2] != 1 || mask->ne[3] != q->ne[3]) return false;
    if (!is_given(mask) || (list && !is_given(list)) || node->src[6]) return false;
    return q->type == GGML_TYPE_F32 && is_cache(k) && is_cache(v) && k->ne[2] == v->ne[2] && q->ne[2] % k->ne[2] == 0;
}

static bool has_own_floats(const tensor *node) {
    return node->type == GGML_TYPE_F32 && !node->view_src && ggml_is_contiguous(node);
}

bool is_covered(const tensor *node) {
    if (!(is_product(node) || is_attention(node)) || !has_own_floats(node)) return false;
    return is_product(node) ? in_host_memory(node->src[0]) && covers_product(node) : covers_attention(node);
}

// Whether a source has `count` floats for each row of `shape`. Rows may share them.
static bool has_floats_for(const tensor *t, const tensor *shape, int64_t count) {
    if (t->type != GGML_TYPE_F32 || t->nb[0] != sizeof(float) || t->ne[0] != count || !is_stacked(t)) return false;
    const bool same_planes = t->ne[2] == shape->ne[2] && t->ne[3] == shape->ne[3];
    return (t->ne[1] == 1 || t->ne[1] == shape->ne[1]) && (planes_of(t) == 1 || same_planes);
}

static bool has_rows_of(const tensor *t, const tensor *shape) { return has_floats_for(t, shape, shape->ne[0]); }

static bool as_rotation(const tensor *node, row_op *op) {
    const int mode = node->op_params[2], first_rotated = node->op_params[15];
    op->rotated = node->op_params[1], op->by_halves = mode != GGML_ROPE_TYPE_NORMAL;
    if (!is_given(node->src[1]) || (node->src[2] && !is_given(node->src[2]))) return false;
    return mode != GGML_ROPE_TYPE_VISION && node->ne[3] == 1 && !first_rotated && op->rotated % (2 * LANES) == 0;
}

static bool as_store(const tensor *node, row_op *op) {
    const tensor *cells = node->src[1];
    op->cells = cells->data, op->out = (location){IN_GRAPH, (uintptr_t)node->data, node->nb[1]};
    return node->type == GGML_TYPE_F16 && ggml_is_matrix(node) && cells->type == GGML_TYPE_I64 && is_given(cells) &&
           ggml_is_contiguous(cells);
}

bool as_row_op(const tensor *node, row_op *op) {
    const tensor *a = node->src[0], *b = node->src[1];
    if (!a || !has_rows_of(a, a) || a->ne[0] % LANES) return false;
    *op = (row_op){.row = a->ne[0], .number = float_parameter(node, 0)};
    if (node->op == GGML_OP_SET_ROWS) return op->kind = STORE, as_store(node, op);
    if (!has_own_floats(node)) return false;
    switch (node->op) {
    case GGML_OP_ADD: return op->kind = ADD, has_rows_of(b, a);
    case GGML_OP_MUL: return op->kind = b->ne[0] == 1 ? WEIGH : MULTIPLY, has_floats_for(b, a, 1) || has_rows_of(b, a);
    case GGML_OP_SCALE: return op->kind = SCALE, float_parameter(node, 1) == 0;
    case GGML_OP_RMS_NORM: return op->kind = NORMALIZE, true;
    case GGML_OP_ROPE: return op->kind = ROTATE, as_rotation(node, op);
    case GGML_OP_GLU:
        op->kind = ggml_get_glu_op(node) == GGML_GLU_OP_SWIGLU ? SWIGLU : GEGLU;
        return b && has_rows_of(b, a) && (op->kind == SWIGLU || ggml_get_glu_op(node) == GGML_GLU_OP_GEGLU);
    default: return false;
    }
}

bool has_same_angles(const tensor *a, const tensor *b) {
    const bool same_factors = a->src[2] && b->src[2] ? a->src[2]->data == b->src[2]->data : a->src[2] == b->src[2];
    return same_factors && a->src[1] == b->src[1] && a->ne[0] == b->ne[0] && a->ne[2] == b->ne[2] &&
           !memcmp(a->op_params, b->op_params, sizeof a->op_params);
}

// The listed ops only move numbers, or work on one row at a time, or on one token after another. Any other op
// counts as not repeatable, whether or not it is.
bool is_repeatable_in_ggml(const tensor *node) {
    switch (node->op) {
    case GGML_OP_DUP: case GGML_OP_CPY: case GGML_OP_CONT: case GGML_OP_CONCAT: case GGML_OP_REPEAT:
    case GGML_OP_GET_ROWS: case GGML_OP_SET_ROWS: case GGML_OP_FILL: case GGML_OP_PAD: case GGML_OP_ARANGE:
    case GGML_OP_ADD: case GGML_OP_ADD_ID: case GGML_OP_SUB: case GGML_OP_MUL: case GGML_OP_DIV: case GGML_OP_SCALE:
    case GGML_OP_SQR: case GGML_OP_SQRT: case GGML_OP_LOG: case GGML_OP_CLAMP: case GGML_OP_UNARY:
    case GGML_OP_NORM: case GGML_OP_L2_NORM: case GGML_OP_SUM_ROWS: case GGML_OP_ROPE:
    case GGML_OP_ARGSORT: case GGML_OP_TOP_K: case GGML_OP_SSM_CONV: case GGML_OP_SSM_SCAN:
    case GGML_OP_GATED_DELTA_NET:
        return true;
    case GGML_OP_RMS_NORM: case GGML_OP_GLU:
        return is_stacked(node->src[0]); // Otherwise it may be ours in a pass of one request, and round differently.
    case GGML_OP_SOFT_MAX:
        return !node->src[1]; // With a mask it is attention's, over however many cells the pass has.
    default:
        return false;
    }
}

void describe(const tensor *node, char *out, size_t room) {
    const tensor *first = node->src[0];
    if (is_attention(node))
        snprintf(out, room, "attention with heads of %d and a cache in %s", (int)first->ne[0],
                 ggml_type_name(node->src[1]->type));
    else if (is_product(node) && is_weights(first))
        snprintf(out, room, "the product with %s (%s)", first->name, ggml_type_name(first->type));
    else
        snprintf(out, room, "the %s node %s", ggml_op_name(node->op), node->name);
}

bool is_mapped(const tensor *weights) { return !strcmp(ggml_backend_buffer_name(weights->buffer), "CPU_Mapped"); }
