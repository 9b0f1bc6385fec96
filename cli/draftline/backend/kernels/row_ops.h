// Declares the small operations between products: sums, norms, RoPE and gates. Each works on one token at a time.
#pragma once

#include "formats.h"

// Memory is laid out before it is reserved, so an address is an offset in one of these.
typedef enum {
    IN_GRAPH, // where ggml keeps the tensor: the offset is the address
    SHARED,   // scratch memory that all threads see
    OWN,      // the thread's own, which holds one token at a time
    TO_READ,  // activations that the previous stage has prepared for this one's products
    TO_WRITE, // activations that this stage prepares for the next one's
    REGIONS,
} region;

typedef struct {
    region region;
    uintptr_t offset;
    size_t token_stride;
} location;

// A token has one row, or one for each head. Strides are in bytes, and 0 if all share the same numbers.
typedef struct {
    const location *at;
    size_t row_stride;
} operand;

// WEIGH multiplies each row by a number of its own, as a mixture does with its experts' results.
typedef enum { ADD, MULTIPLY, WEIGH, SCALE, NORMALIZE, ROTATE, SWIGLU, GEGLU, STORE, PREPARE } op_kind;

typedef struct row_op {
    op_kind kind;
    int row, width; // numbers in a row, and in all of a token's rows
    operand in[2];  // ROTATE's second is the cosines and sines, in the places of the numbers that they turn
    location out;
    float number;           // SCALE's factor, or NORMALIZE's epsilon
    int rotated;            // ROTATE turns this many numbers of a row,
    bool by_halves;         // each with its neighbour, or with the one that is half of those further on
    const int64_t *cells;   // STORE writes F16s, to this row of `out` for each token
    const matrix *prepared; // PREPARE quantizes for this product
    struct row_op *next;
} row_op;

// Whether an operation can run on each SPAN of a token's numbers apart.
static inline bool is_local(const row_op *op) {
    return (op->kind != NORMALIZE && op->kind != ROTATE) || SPAN % op->row == 0;
}

static inline void *address_of(const location *at, const uintptr_t regions[REGIONS], int64_t token) {
    return (void *)(regions[at->region] + at->offset + token * at->token_stride);
}

// Runs a list of operations on a token's numbers from `first` to `end`, as far as each has them.
void run_row_ops(const row_op *op, const uintptr_t regions[REGIONS], int64_t token, int first, int end);
