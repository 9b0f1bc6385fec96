// The kernels, in plain C terms. Only hook.c knows about ggml.
//
// Every thread of a team calls a kernel with the same arguments and its own number. What a kernel gives for
// one token depends on neither the other tokens nor the threads, bit for bit: that is why a draft cannot
// change the answer.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "team.h"

#define EXPORT __attribute__((visibility("default")))

typedef struct format format;

// The weight format that ggml calls `name`, or NULL if there is no kernel for it.
const format *find_format(const char *name);

// out[token][row] = the sum over columns of weights[row][column] * input[token][column]
typedef struct {
    const format *format;
    const uint8_t *weights;
    const float *input;
    float *out;
    int64_t rows, columns, tokens;
    size_t row_bytes;
    int64_t input_gap; // floats between one token's input and the next
    bool same_input; // and format as the previous call, so the scratch memory still holds it prepared
} product;

static inline const float *token_input(const product *p, int64_t token) {
    return p->input + token * (p->columns + p->input_gap);
}

size_t product_scratch(const product *p, int threads);
void product_run(const product *p, team *t, int thread, int threads);

// The same for weights that are floats, and have no format.
void dense_run(const product *p, int thread, int threads);

// A matrix of rows for each head. Strides are in bytes.
typedef struct {
    const uint8_t *data;
    size_t row_stride, head_stride;
} by_head;

// out[token][head] = softmax(scale * query[token][head] . keys + mask[token]) . values
typedef struct {
    by_head queries;      // float
    by_head keys, values; // F16
    const uint8_t *mask;  // F16, a row for each token; minus infinity hides a cell
    size_t mask_stride;
    const int32_t *cell_rows; // if not NULL, the row of keys and values for each cell; negative is padding
    float *out;
    int64_t tokens, cells, query_heads, cache_heads, head_size;
    float scale;
} attention;

bool attention_covers(const attention *a);
size_t attention_scratch(const attention *a, int threads);
void attention_run(const attention *a, team *t, int thread, int threads);
