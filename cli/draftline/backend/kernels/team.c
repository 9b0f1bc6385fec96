// Gives the threads that run one kernel their scratch memory, a barrier, and a work-stealing share of the work.
#include "team.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { SPINS_BEFORE_YIELD = 4096 };

typedef struct {
    alignas(CACHE_LINE) _Atomic int64_t value;
} counter;

struct team {
    void *scratch;
    size_t scratch_bytes;
    counter arrived, generation, finished;
    counter taken[]; // items taken from each thread's stretch
};

team *team_new(int max_threads) {
    size_t bytes = sizeof(team) + (size_t)max_threads * sizeof(counter);
    team *t = aligned_alloc(CACHE_LINE, bytes);
    return t ? memset(t, 0, bytes) : NULL;
}

void team_free(team *t) {
    if (t) free(t->scratch);
    free(t);
}

bool team_reserve(team *t, size_t bytes) {
    if (bytes <= t->scratch_bytes) return true;
    bytes = whole_lines(bytes);
    void *grown = aligned_alloc(CACHE_LINE, bytes);
    if (!grown) return false;
    free(t->scratch);
    t->scratch = grown;
    t->scratch_bytes = bytes;
    return true;
}

void *team_scratch(const team *t) { return t->scratch; }

// ggml gives a custom op no access to its own barrier.
void team_barrier(team *t, int threads) {
    int64_t generation = t->generation.value;
    if (++t->arrived.value == threads) {
        t->arrived.value = 0;
        t->generation.value++;
    }
    for (int64_t spins = 0; t->generation.value == generation; spins++)
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
}

// An atomic add waits for every earlier store, so claims are large: a third of what is left of a stretch.
static void claim(share *s) {
    int owner = (s->thread + s->helped) % s->threads;
    _Atomic int64_t *taken = &s->team->taken[owner].value;
    int64_t first = s->items * owner / s->threads, end = s->items * (owner + 1) / s->threads;
    int64_t count = pieces(end - first - *taken, 3);
    if (count <= 0) {
        s->helped++;
        return;
    }
    s->next = first + atomic_fetch_add(taken, count);
    s->end = smaller(s->next + count, end);
}

bool next_items(share *s) {
    team *t = s->team;
    s->next = s->end;
    while (s->next >= s->end && s->helped < s->threads) claim(s);
    if (s->next < s->end) return true;
    // The last thread out tidies up. The caller's barrier between two kernels makes that safe.
    if (++t->finished.value == s->threads) {
        for (int i = 0; i < s->threads; i++) t->taken[i].value = 0;
        t->finished.value = 0;
    }
    return false;
}
