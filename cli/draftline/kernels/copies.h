// The memory that holds a model's packed weights, for all of its contexts. See packing.h.
#pragma once

#include "kernels.h"

typedef struct copies copies;

// Only what is used of `bytes` is taken from the system.
EXPORT copies *dl_copies_new(size_t bytes);
EXPORT void dl_copies_free(copies *c);

// The same for the same weights each time. NULL if there is no room left, or a copy would be of no use.
uint8_t *copy_for(copies *c, const product *p);

// Takes the pages of a mapped file out of this process, so that a model and its copy do not count twice.
release_function release_mapped;
