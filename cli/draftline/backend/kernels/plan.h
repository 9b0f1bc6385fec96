// Declares the planning of a pass: which of a ggml graph's nodes the kernels take, and in which stages.
#pragma once

#include "nodes.h"
#include "stage.h"

enum { MOST_LAYERS = 1024 };

// What a llama.cpp context's passes are planned with.
typedef struct {
    arena arena;
    stage_memory memory;
    int threads; // the most that a pass may use
    pass_tokens tokens; // as Python gave them, if it did

    bool skipped[MOST_LAYERS]; // for a draft that is the main model without some layers
    shortlist *shortlist;
    bool shortlisting;

    int64_t taken;  // nodes, in all passes
    char left[256]; // the first node that made a pass not repeatable
} workspace;

// Returns the first stage, with scratch memory reserved. The graph is left as it is.
stage *plan_pass(workspace *w, tensor **nodes, int count, pass_tokens tokens);
