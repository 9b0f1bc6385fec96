// Declares what the threads that run the kernels share: scratch memory, a barrier, counters, and the work.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

enum { CACHE_LINE = 128 };

typedef struct team team;

team *team_new(int max_threads);
void team_free(team *t);

// What a kernel needs of its team.
typedef struct {
    size_t scratch;
    int64_t counters;
} needs;

// Grows the scratch memory, which loses its content, and the counters. It must not be called while a kernel runs.
bool team_reserve(team *t, needs n);
void *team_scratch(const team *t);

void team_barrier(team *t, int thread, int threads);

// Adds finished work to a counter. Returns true to the one thread that brings it to `total`, which may then read what
// the others wrote. The counter is back at zero by then.
bool team_completes(team *t, int64_t counter, int64_t done, int64_t total);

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

// For a benchmark of more threads than there are cores: from now on no thread helps another, and each one's CPU time
// between barriers is added to `seconds`. After those comes the sum of the longest at each barrier, then their count.
void team_watch(team *t, double *seconds);
// Call these around the team's part of a pass.
void team_enter(team *t, int thread);
void team_leave(team *t, int thread, int threads);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t pieces(int64_t total, int64_t each) { return (total + each - 1) / each; }
static inline size_t whole_lines(size_t bytes) { return pieces(bytes, CACHE_LINE) * CACHE_LINE; }

// Lays out scratch memory: returns `*at`, and moves it on.
static inline void *take_lines(uintptr_t *at, size_t bytes) {
    *at += whole_lines(bytes);
    return (void *)(*at - whole_lines(bytes));
}
