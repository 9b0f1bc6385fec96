// Hands out the memory for the plan of one pass, from blocks that double in size.
#include "arena.h"

#include <stdalign.h>
#include <stdlib.h>

#include "team.h"

enum { ALIGNMENT = 64, FIRST_BYTES = 1 << 18 };

typedef struct arena_block {
    struct arena_block *earlier;
    size_t bytes;
    alignas(ALIGNMENT) uint8_t memory[];
} block;

void *arena_take(arena *a, size_t bytes) {
    bytes = pieces(bytes, ALIGNMENT) * ALIGNMENT;
    if (!a->latest || a->used + bytes > a->latest->bytes) {
        const size_t room = bytes + (a->latest ? 2 * a->latest->bytes : FIRST_BYTES);
        block *added = aligned_alloc(ALIGNMENT, sizeof *added + room);
        if (!added) longjmp(a->no_memory, 1);
        added->earlier = a->latest, added->bytes = room;
        a->latest = added, a->used = 0;
    }
    a->used += bytes;
    return a->latest->memory + a->used - bytes;
}

void arena_reset(arena *a) {
    for (block *old; a->latest && (old = a->latest->earlier); free(old)) a->latest->earlier = old->earlier;
    a->used = 0;
}

void arena_free(arena *a) {
    arena_reset(a);
    free(a->latest);
}
