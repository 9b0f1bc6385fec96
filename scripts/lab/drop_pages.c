// Makes a model's passes wait for the disk, as if it did not fit in memory. See disk.py.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

// Takes all but the first `kept` bytes of a file out of this process, and out of the system's cache.
void drop_pages(const char *path, size_t kept) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4400];
    for (size_t start, end, offset; fgets(line, sizeof line, maps);) {
        if (!strstr(line, path) || sscanf(line, "%zx-%zx %*s %zx", &start, &end, &offset) != 3) continue;
        if (kept > offset) start += kept - offset;
        if (start < end) madvise((void *)start, end - start, MADV_DONTNEED);
    }
    fclose(maps);
    const int file = open(path, O_RDONLY);
    posix_fadvise(file, kept, 0, POSIX_FADV_DONTNEED);
    close(file);
}

// Preloaded into a peer, this drops the pages after each pass of any model larger than KEPT_BYTES.
int32_t llama_process(void *context, int type, void *batch) {
    int32_t (*process)(void *, int, void *) = dlsym(RTLD_NEXT, "llama_process");
    void *(*model_of)(void *) = dlsym(RTLD_NEXT, "llama_get_model");
    uint64_t (*size_of)(void *) = dlsym(RTLD_NEXT, "llama_model_size");
    const int32_t status = process(context, type, batch);
    const size_t kept = strtoull(getenv("KEPT_BYTES"), NULL, 10);
    if (size_of(model_of(context)) > kept) drop_pages(getenv("DROPPED_FILE"), kept);
    return status;
}
