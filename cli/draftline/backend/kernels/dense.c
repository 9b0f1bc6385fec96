// The product with a small matrix of floats, such as a mixture's router. It is here for its bits, not its
// speed: ggml sums such a product in one order for a single token, and in another for several.
#include "kernels.h"
#include "simd.h"

static float dot(const float *a, const float *b, int64_t count) {
    vf sums = {0};
    int64_t i = 0;
    for (; i + LANES <= count; i += LANES) sums = multiply_add(load(a + i), load(b + i), sums);
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    for (; i < count; i++) total += a[i] * b[i];
    return total;
}

void dense_run(const product *p, int thread, int threads) {
    for (int64_t r = p->rows * thread / threads; r < p->rows * (thread + 1) / threads; r++)
        for (int64_t t = 0; t < p->tokens; t++)
            p->out[t * p->rows + r] = dot((const float *)(p->weights + r * p->row_bytes), token_input(p, t), p->columns);
}
