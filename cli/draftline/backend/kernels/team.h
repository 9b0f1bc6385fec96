// Declares what the threads that run one kernel share: scratch memory, a barrier, and the work.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 128 };

typedef struct team team;

team *team_new(int max_threads);
void team_free(team *t);

// Grows the scratch memory, which loses its content. It must not be called while a kernel runs.
bool team_reserve(team *t, size_t bytes);
void *team_scratch(const team *t);

void team_barrier(team *t, int threads);

// One thread's view of `items` pieces of work. It takes its own stretch in order, which keeps its reads
// of memory sequential, and then helps the others. Every thread must call `next_items` until it says no.
typedef struct {
    team *team;
    int64_t items;
    int thread, threads;
    int helped;        // stretches that it has found empty
    int64_t next, end; // the items that it has claimed
} share;

bool next_items(share *s);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t total, int64_t each) { return (total + each - 1) / each; }
static inline size_t whole_lines(size_t bytes) { return pieces(bytes, CACHE_LINE) * CACHE_LINE; }
