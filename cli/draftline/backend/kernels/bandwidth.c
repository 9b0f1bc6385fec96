// Reads memory and does next to nothing with it: the limit that the benchmarks hold the kernels against.
#include "kernels.h"
#include "simd.h"

// Reads `streams` stretches of `stretch` bytes, a multiple of 64, side by side.
EXPORT int32_t dl_read(const uint8_t *at, size_t stretch, int streams) {
    vi seen = {0};
    for (size_t offset = 0; offset < stretch; offset += 64)
        for (int s = 0; s < streams; s++)
            UNROLL for (size_t i = 0; i < 64; i += sizeof seen) seen ^= (vi)load(at + s * stretch + offset + i);
    return seen[0];
}
