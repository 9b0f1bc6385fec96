// Gives the threads that run the kernels their scratch memory, a barrier, and a work-stealing share of the work.
#include "team.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// A thread at a barrier spins, then yields, and at last sleeps, so that one that has lost its core can have this one.
enum { SPINS = 256, YIELDS = 1024, SLEEP_NANOSECONDS = 20000 };

typedef struct {
    alignas(CACHE_LINE) _Atomic int64_t value;
} counter;

typedef struct {
    counter taken;        // items taken from its stretch
    double began, worked; // while it is watched
} member;

struct team {
    void *scratch;
    counter *counters;
    needs reserved;
    double *watched;
    counter arrived, generation, finished;
    member members[];
};

static void *zeros(size_t bytes) {
    void *memory = aligned_alloc(CACHE_LINE, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

team *team_new(int max_threads) { return zeros(sizeof(team) + (size_t)max_threads * sizeof(member)); }

void team_free(team *t) {
    if (t) free(t->scratch), free(t->counters);
    free(t);
}

bool team_reserve(team *t, needs n) {
    if (n.scratch > t->reserved.scratch) {
        free(t->scratch);
        t->scratch = aligned_alloc(CACHE_LINE, whole_lines(n.scratch));
        t->reserved.scratch = t->scratch ? n.scratch : 0;
    }
    if (n.counters > t->reserved.counters) {
        free(t->counters);
        t->counters = zeros(n.counters * sizeof *t->counters);
        t->reserved.counters = t->counters ? n.counters : 0;
    }
    return n.scratch <= t->reserved.scratch && n.counters <= t->reserved.counters;
}

void *team_scratch(const team *t) { return t->scratch; }

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

void team_watch(team *t, double *seconds) { t->watched = seconds; }

void team_enter(team *t, int thread) {
    if (t->watched) t->members[thread].began = thread_seconds();
}

// ggml's own barrier follows, which cannot be timed. So a team that is watched waits at ours first.
void team_leave(team *t, int thread, int threads) {
    if (t->watched) team_barrier(t, thread, threads);
}

static void add_up_times(team *t, int threads) {
    double longest = 0;
    for (int i = 0; i < threads; i++) {
        t->watched[i] += t->members[i].worked;
        if (t->members[i].worked > longest) longest = t->members[i].worked;
    }
    t->watched[threads] += longest, t->watched[threads + 1]++;
}

static void wait_a_moment(int64_t turn) {
    if (turn > SPINS + YIELDS) nanosleep(&(struct timespec){0, SLEEP_NANOSECONDS}, NULL);
    else if (turn > SPINS) sched_yield();
#ifdef __aarch64__
    else __asm__ volatile("isb");
#else
    else __asm__ volatile("pause");
#endif
}

// ggml gives a custom op no access to its own barrier.
void team_barrier(team *t, int thread, int threads) {
    if (t->watched) t->members[thread].worked = thread_seconds() - t->members[thread].began;
    const int64_t generation = t->generation.value;
    if (++t->arrived.value == threads) {
        if (t->watched) add_up_times(t, threads);
        t->arrived.value = 0;
        t->generation.value++;
    }
    for (int64_t turn = 0; t->generation.value == generation; turn++) wait_a_moment(turn);
    team_enter(t, thread);
}

bool team_completes(team *t, int64_t number, int64_t done, int64_t total) {
    if (done == total) return true;
    if (atomic_fetch_add(&t->counters[number].value, done) + done < total) return false;
    t->counters[number].value = 0;
    return true;
}

// An atomic add waits for every earlier store, so claims are large: a third of what is left of a stretch.
static void claim(share *s) {
    int owner = (s->thread + s->helped) % s->threads;
    _Atomic int64_t *taken = &s->team->members[owner].taken.value;
    int64_t first = s->items * owner / s->threads, end = s->items * (owner + 1) / s->threads;
    int64_t count = pieces(end - first - *taken, 3);
    if (count <= 0) {
        s->helped++;
        return;
    }
    s->next = first + atomic_fetch_add(taken, count);
    s->end = smaller(s->next + count, end);
}

// On many cores, a look at every other thread's stretch would cost more than it could save.
enum { MOST_HELPED = 4 };

bool next_items(share *s) {
    team *t = s->team;
    const int stretches = t->watched ? 1 : smaller(s->threads, 1 + MOST_HELPED);
    s->next = s->end;
    while (s->next >= s->end && s->helped < stretches) claim(s);
    if (s->next < s->end) return true;
    // The last thread out tidies up. The caller's barrier between two kernels makes that safe.
    if (++t->finished.value == s->threads) {
        for (int i = 0; i < s->threads; i++) t->members[i].taken.value = 0;
        t->finished.value = 0;
    }
    return false;
}
