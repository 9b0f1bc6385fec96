// Declares the functions that inspect a ggml graph node and translate it into the kernels' arguments.
#pragma once

#include "ggml.h"
#include "kernels.h"

typedef struct ggml_tensor tensor;

// The numbers that ggml keeps in an attention node's parameters, in its order.
typedef struct {
    float scale, max_bias, soft_cap;
} attention_numbers;

product product_of(const tensor *node);
attention attention_of(const tensor *node, attention_numbers numbers, int64_t slice);

bool is_product(const tensor *node);
bool is_attention(const tensor *node);

bool in_host_memory(const tensor *t);

// Whether a product or an attention node is one that the kernels can run.
bool is_covered(const tensor *node);

// Whether ggml gives a token the same bits at this node whatever else is in the pass.
bool is_repeatable_in_ggml(const tensor *node);

// Names a node for a person, to complete "llama.cpp runs ...".
void describe(const tensor *node, char *out, size_t room);

// Whether weights are a read-only mapping of their file, which therefore never change and can be read again.
bool is_mapped(const tensor *weights);
