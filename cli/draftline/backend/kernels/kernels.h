// Declares the matrix product, in plain C types that do not depend on ggml.
//
// Every thread of a team calls a kernel with the same arguments and its own number. What a kernel gives for
// one token depends on neither the other tokens nor the threads, bit for bit: that is why a draft cannot
// change the answer.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "team.h"

typedef struct format format;

// The weight format that ggml calls `name`, or NULL if there is no kernel for it.
const format *find_format(const char *name);

// An array indexed by token, and then by the token's choice of expert. Strides are in bytes.
typedef struct {
    const uint8_t *data;
    size_t token_stride, choice_stride;
} by_token;

// Is called with weights that have been copied, and so will not be read again.
typedef void release_function(const uint8_t *weights, size_t bytes);

// out[token][choice][row] = the sum over columns of weights[expert][row][column] * input[token][choice][column],
// where the expert is chosen[token][choice]. An ordinary product has one expert, one choice and no `chosen`.
typedef struct {
    const format *format;
    const uint8_t *weights;
    size_t row_bytes, expert_bytes;
    const int32_t *listed_rows; // if not NULL, the matrix is only these `rows` rows of the weights
    // If not NULL, this is product_copy_bytes of memory that began as zeros and lasts as long as the weights.
    uint8_t *copy;
    release_function *release;  // may be NULL
    by_token input;  // float
    by_token chosen; // int32; a negative number chooses none, and gives zeros
    float *out;
    int64_t rows, columns, tokens, experts, choices;
    bool same_input; // the previous call had this input and format, and left it prepared in scratch memory
} product;

// Returns the size of the packed copy that the kernels fill as they go and read fastest, or 0 for floats.
size_t product_copy_bytes(const product *p);
// Marks the copy's rows from `first` on as stale, after the weights have changed.
void product_forget_rows(const product *p, int64_t first);

size_t product_scratch(const product *p, int threads);
void product_run(const product *p, team *t, int thread, int threads);

// The rows of a draft model's output matrix that are worth computing. See shortlist.c.
typedef struct shortlist shortlist;

shortlist *shortlist_new(int64_t all_rows, int64_t capacity);
void shortlist_free(shortlist *s);
void shortlist_set(shortlist *s, const int32_t *rows, int64_t count);
// Returns whether the list can stand in for this product. Call it before each run, never during one.
bool shortlist_fits(shortlist *s, const product *p);
size_t shortlist_scratch(const shortlist *s, const product *p, int threads);
// As product_run, but rows that are not listed get a score far below any other.
void shortlist_run(const shortlist *s, const product *p, team *t, int thread, int threads);
