// Declares the functions that inspect a ggml graph node and translate it into the kernels' arguments.
#pragma once

#include "cell_order.h"
#include "ggml.h"
#include "row_ops.h"

typedef struct ggml_tensor tensor;

// Whether a node only looks at another's memory in a new shape.
static inline bool is_view(const tensor *t) {
    return t->op == GGML_OP_VIEW || t->op == GGML_OP_RESHAPE || t->op == GGML_OP_PERMUTE || t->op == GGML_OP_TRANSPOSE;
}

static inline const tensor *root_of(const tensor *t) { return t->view_src ? t->view_src : t; }

// Whether a tensor has its numbers before the pass begins.
static inline bool is_given(const tensor *t) { return root_of(t)->op == GGML_OP_NONE; }

// A recurrent layer has a fourth dimension for the requests. If that only continues the third, the two count as one.
static inline bool is_stacked(const tensor *t) { return t->ne[3] == 1 || t->nb[3] == t->ne[2] * t->nb[2]; }
static inline int64_t planes_of(const tensor *t) { return t->ne[2] * t->ne[3]; }

bool is_computed(const tensor *node);
bool is_product(const tensor *node);

// Whether a node is a product or attention, and one that the kernels can run.
bool is_covered(const tensor *node);

product product_of(const tensor *node);
attention attention_of(const tensor *node);
attention_mask mask_of(const tensor *node);

// Fills in what a node's operation does, but not its operands. Returns false if there is no such operation. The answer
// does not depend on the number of tokens, except for operations that are exact.
bool as_row_op(const tensor *node, row_op *op);

// Whether two RoPE nodes turn each token by the same angles.
bool has_same_angles(const tensor *a, const tensor *b);

// Whether ggml gives a token the same bits at this node whatever else is in the pass.
bool is_repeatable_in_ggml(const tensor *node);

// Names a node for a person, to complete "llama.cpp runs ...".
void describe(const tensor *node, char *out, size_t room);

// Whether weights are a read-only mapping of their file, which therefore never change and can be read again.
bool is_mapped(const tensor *weights);
