// Where a model's weights are read from, for all of its contexts: a packed copy in memory (see packing.h), or the file.
#pragma once

#include "kernels.h"

typedef struct copies copies;

// Only what is used of `bytes` is taken from the system. If `ahead` is not 0 the model does not fit in memory. Then
// only the `resident` share of its matrices stays there, and the others are streamed: each is asked of the disk that
// many bytes before its turn, and let go after it.
EXPORT copies *dl_copies_new(size_t bytes, double resident, size_t ahead);
EXPORT void dl_copies_free(copies *c);

// The same for the same weights each time. NULL if there is no room left, or a copy would be of no use.
uint8_t *copy_for(copies *c, const product *p);

// By one thread, as a product begins.
void stream_from(copies *c, const uint8_t *weights);
// After a pass. The disk can read the start of the next one while the drafts are made.
EXPORT void dl_stream_again(copies *c);

// Takes the pages of a mapped file out of this process, so that a model and its copy do not count twice.
release_function release_mapped;
