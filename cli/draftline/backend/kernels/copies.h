// Declares the store that says where a model's weights are read from: a packed copy in memory, or the file.
// All of a model's contexts share one store.
#pragma once

#include "kernels.h"

typedef struct copies copies;

// Reserves `bytes`, of which only the used pages cost memory. If `ahead` is not 0, the model does not fit in
// memory. Then only the `resident` share of its matrices stays there, and the others are streamed: each is
// requested from the disk `ahead` bytes before its turn, and released after it.
EXPORT copies *dl_copies_new(size_t bytes, double resident, size_t ahead);
EXPORT void dl_copies_free(copies *c);

// Returns the memory for a product's packed weights, which is the same in every call. Returns NULL if there
// is no room left, or a copy would be of no use.
uint8_t *copy_for(copies *c, const product *p);

bool is_streaming(const copies *c);
// Releases the last streamed matrix, and reads ahead from this one. One thread calls it as a product begins.
void stream_from(copies *c, const uint8_t *weights);
// Call this after a pass, so that the disk reads the start of the next one while the drafts are made.
EXPORT void dl_stream_again(copies *c);

// Takes the pages of a mapped file out of this process, so that a model and its copy do not count twice.
release_function release_mapped;
