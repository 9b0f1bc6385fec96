// Declares the joining of neighbouring nodes of a ggml graph into stages that need no barrier inside them.
#pragma once

#include "nodes.h"
#include "stage.h"

// The stages of a graph, while they are being planned.
typedef struct {
    tensor **nodes;
    int node_count, at; // `at` is the node that is being planned
    arena *memory;
    stage *first, *last;
    struct fused *fused;      // the latest FUSED stage
    const stage **read_in;    // for each node, the FUSED stage that reads its sources, or NULL
    stage_memory *sizes;
    int64_t counters;
} planner;

stage *add_stage(planner *p, stage s);

// These add the current node to the last stage if they can, and to a new one if not.
// `turns` is ROTATE's table, and `joins` is whether the product may share a stage with others.
void fuse_op(planner *p, row_op op, const location *turns);
void fuse_product(planner *p, joint_product added, bool joins);

// Call this last. It moves to scratch memory each result that only its own stage reads.
void place_results(planner *p);
