// Declares the memory that holds the plan of one pass. It is taken piece by piece, and given back all at once.
#pragma once

#include <setjmp.h>
#include <stddef.h>

typedef struct {
    struct arena_block *latest;
    size_t used;
    jmp_buf no_memory; // where arena_take jumps to if the system has no more
} arena;

// Returns memory that begins on a cache line. It is not cleared.
void *arena_take(arena *a, size_t bytes);
// Gives everything back. The largest block is kept for the next pass.
void arena_reset(arena *a);
void arena_free(arena *a);

#define NEW(a, type, ...) ((type *)memcpy(arena_take(a, sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))
