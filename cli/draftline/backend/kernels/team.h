// What the threads running one kernel share: scratch memory, a barrier, and the work.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct team team;

team *team_new(int max_threads);
void team_free(team *t);

// Grows the scratch memory, losing its content. Not while a kernel runs.
bool team_reserve(team *t, size_t bytes);
void *team_scratch(const team *t);

void team_barrier(team *t, int threads);

// One thread's view of `items` pieces of work. It takes its own stretch in order, which keeps its reads
// of memory sequential, and then helps the others. Every thread must call `next_item` until it says no.
typedef struct {
    team *team;
    int64_t items;
    int thread, threads;
    int helped;        // stretches that it has found empty
    int64_t next, end; // items that it has claimed
} share;

bool next_item(share *s, int64_t *item);

// Takes up to `most` of the items right after the last one, and says how many.
int64_t following_items(share *s, int64_t most);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t total, int64_t each) { return (total + each - 1) / each; }
