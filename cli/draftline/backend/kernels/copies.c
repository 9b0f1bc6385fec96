// Gives each weight matrix the memory for its packed copy, and streams from disk the matrices that do not fit.
#include "copies.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOTS = 4096, HUGE_PAGE = 2 << 20 };
enum { REQUEST = 128 << 10 }; // Linux cuts a request down to the disk's read-ahead, which is this by default.

typedef struct {
    const uint8_t *weights;
    int64_t rows; // of all experts. Another view of the same weights is another matrix.
    const format *format;
    uint8_t *copy;
    int turn; // its number among the streamed matrices, from 1, or 0 if it is not streamed
} entry;

typedef struct {
    const uint8_t *start;
    size_t bytes;
    bool is_asked_for;
} stretch;

struct copies {
    uint8_t *memory;
    size_t bytes, used;
    int count;
    entry entries[SLOTS]; // a hash table

    double resident;
    size_t ahead, seen, kept; // The last two are the bytes of the matrices so far, and of those that stay.
    int streamed, current;    // the number of streamed matrices, and the turn of the one in use
    stretch stretches[SLOTS]; // in the order of a pass
};

copies *dl_copies_new(size_t bytes, double resident, size_t ahead) {
    copies *c = calloc(1, sizeof *c);
    if (c) c->resident = resident, c->ahead = ahead;
    if (!c || !bytes) return c;
    c->memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (c->memory == MAP_FAILED) return c;
    c->bytes = bytes;
#ifdef MADV_HUGEPAGE
    if (bytes > 8 * HUGE_PAGE) madvise(c->memory, bytes, MADV_HUGEPAGE); // Far fewer faults while it is filled.
#endif
    return c;
}

void dl_copies_free(copies *c) {
    if (c && c->bytes) munmap(c->memory, c->bytes);
    free(c);
}

static entry *entry_for(copies *c, const uint8_t *weights) {
    size_t slot = ((uintptr_t)weights * 0x9E3779B97F4A7C15u >> 40) % SLOTS;
    while (c->entries[slot].weights && c->entries[slot].weights != weights) slot = (slot + 1) % SLOTS;
    return c->entries + slot;
}

// Resident and streamed matrices take turns, so that the disk has work all through a pass.
static bool is_streamed(copies *c, size_t bytes) {
    c->seen += bytes;
    if (c->kept + bytes > c->resident * c->seen) return true;
    c->kept += bytes;
    return false;
}

uint8_t *copy_for(copies *c, const product *p) {
    const entry wanted = {p->weights, p->experts * p->rows, p->format, NULL, 0};
    entry *e = entry_for(c, p->weights);
    if (e->weights) return e->rows == wanted.rows && e->format == wanted.format ? e->copy : NULL;
    if (c->count == SLOTS * 3 / 4 || (c->ahead && p->experts > 1)) return NULL;
    *e = wanted, c->count++;
    const size_t stored = p->rows * p->row_bytes, bytes = product_copy_bytes(p);
    if (c->ahead && is_streamed(c, stored)) {
        c->stretches[c->streamed++] = (stretch){p->weights, stored, false};
        e->turn = c->streamed;
    } else if (bytes && bytes <= c->bytes - c->used) {
        e->copy = c->memory + c->used;
        c->used += bytes;
    }
    return e->copy;
}

// Releases the streamed matrix that was just used. If kept, it would push out what was just read ahead.
static void let_go(copies *c) {
    if (!c->current) return;
    stretch *used = c->stretches + c->current - 1;
    release_mapped(used->start, used->bytes);
    used->is_asked_for = false, c->current = 0;
}

static void ask_from(copies *c, int first) {
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    size_t bytes = 0;
    for (stretch *s = c->stretches + first; s < c->stretches + c->streamed && bytes < c->ahead; bytes += s++->bytes) {
        const uintptr_t end = (uintptr_t)s->start + s->bytes;
        for (uintptr_t at = (uintptr_t)s->start / page * page; !s->is_asked_for && at < end; at += REQUEST)
            madvise((void *)at, smaller(REQUEST, end - at), MADV_WILLNEED);
        s->is_asked_for = true;
    }
}

bool is_streaming(const copies *c) { return c && c->ahead; }

void stream_from(copies *c, const uint8_t *weights) {
    if (!c || !c->streamed) return;
    let_go(c);
    if ((c->current = entry_for(c, weights)->turn)) ask_from(c, c->current - 1);
}

void dl_stream_again(copies *c) {
    if (!c) return;
    let_go(c);
    ask_from(c, 0);
}

void release_mapped(const uint8_t *weights, size_t bytes) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), first = pieces((uintptr_t)weights, page) * page;
    const uintptr_t end = ((uintptr_t)weights + bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}
