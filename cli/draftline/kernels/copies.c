#include "copies.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SLOTS = 4096, HUGE_PAGE = 2 << 20 };

typedef struct {
    const uint8_t *weights;
    int64_t rows; // of all experts. Another view of the same weights is another matrix.
    const format *format;
    uint8_t *copy;
} entry;

struct copies {
    uint8_t *memory;
    size_t bytes, used;
    int count;
    entry entries[SLOTS]; // a hash table
};

copies *dl_copies_new(size_t bytes) {
    copies *c = calloc(1, sizeof *c);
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

uint8_t *copy_for(copies *c, const product *p) {
    const entry wanted = {p->weights, p->experts * p->rows, p->format, NULL};
    size_t slot = ((uintptr_t)p->weights * 0x9E3779B97F4A7C15u >> 40) % SLOTS;
    for (entry *e; (e = c->entries + slot)->weights; slot = (slot + 1) % SLOTS)
        if (e->weights == wanted.weights) return e->rows == wanted.rows && e->format == wanted.format ? e->copy : NULL;
    const size_t bytes = product_copy_bytes(p);
    if (!bytes || bytes > c->bytes - c->used || c->count == SLOTS * 3 / 4) return NULL;
    c->entries[slot] = wanted;
    c->entries[slot].copy = c->memory + c->used;
    c->used += bytes, c->count++;
    return c->entries[slot].copy;
}

void release_mapped(const uint8_t *weights, size_t bytes) {
    const uintptr_t page = sysconf(_SC_PAGESIZE), first = pieces((uintptr_t)weights, page) * page;
    const uintptr_t end = ((uintptr_t)weights + bytes) / page * page;
    if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}
