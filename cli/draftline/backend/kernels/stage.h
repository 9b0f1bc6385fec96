// Declares a stage: the work that the threads do between two barriers.
//
// A layer of a Llama has eight. The operations after a plus sign follow in the same stage.
//
//     norm + quantize | Q, K, V + RoPE + cache | attention | quantize | output + residual |
//     norm + quantize | gate, up + SwiGLU + quantize | down + residual |
#pragma once

#include "cell_order.h"
#include "copies.h"
#include "row_ops.h"

enum { MOST_PRODUCTS = 4 };

// One of the products that share an input.
typedef struct {
    matrix matrix;
    location prepared, out;
    bool skipped; // If so, it gives zeros.
    bool fresh;   // This pass packs its weights, after which the file's pages can go.
} joint_product;

typedef enum {
    FUSED,       // any products, and operations that follow for each SPAN of their rows as soon as it is done
    ALONE,       // a product that prepares its own input: one with experts, or a short list
    ATTENTION,
    MARKS,       // writing positions into a layer's keys: see cell_order.h
    LEFT_TO_GGML,
} stage_kind;

typedef struct stage {
    stage_kind kind;
    union {
        struct {
            int64_t tokens;
            joint_product *products[MOST_PRODUCTS];
            int product_count;
            row_op *ops;
            int width;     // the most numbers that an operation has for a token
            bool by_spans; // whether all the operations are local
        };
        struct {
            product product;
            const shortlist *shortlist;
            bool skipped;
        };
        attention attention;
        pass_tokens marks;
        void *node;
    };
    bool odd; // Stages take turns at the two regions for prepared activations.
    struct stage *next;
    const struct stage *next_product;
} stage;

// What the stages of a pass share. Scratch memory is SHARED, then the two regions for prepared activations, then OWN.
typedef struct {
    team *team;
    copies *copies;
    size_t shared_bytes, prepared_bytes, own_bytes;
} stage_memory;

void run_stage(const stage *s, const stage_memory *memory, int thread, int threads);
