// A draft model's output matrix, cut down to the tokens that are likely to come.
//
// That matrix is a fifth or more of a small model. The listed rows are copied side by side, so that they are an
// ordinary matrix, and their results are then put where the whole product would have them.
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

// Finite, so that penalties and a grammar that allows only such tokens still see numbers.
static const float UNLISTED = -1e30f;

struct shortlist {
    int64_t all_rows, capacity, count, copied;
    int32_t *rows;   // in the order that they were added
    int32_t *places; // for each row of the whole matrix, 1 + its place in `rows`, or 0
    uint8_t *copy;
};

shortlist *shortlist_new(int64_t all_rows, int64_t capacity) {
    shortlist *s = malloc(sizeof *s);
    if (!s) return NULL;
    *s = (shortlist){all_rows, capacity, .rows = calloc(capacity, 4), .places = calloc(all_rows, 4)};
    if (s->rows && s->places) return s;
    shortlist_free(s);
    return NULL;
}

void shortlist_free(shortlist *s) {
    if (s) free(s->rows), free(s->places), free(s->copy);
    free(s);
}

void shortlist_set(shortlist *s, const int32_t *rows, int64_t count) {
    int64_t same = 0;
    while (same < smaller(count, s->count) && rows[same] == s->rows[same]) same++;
    while (s->count > same) s->places[s->rows[--s->count]] = 0;
    s->copied = smaller(s->copied, same);
    for (int64_t i = same; i < count && s->count < s->capacity; i++)
        if (rows[i] >= 0 && rows[i] < s->all_rows && !s->places[rows[i]]) {
            s->rows[s->count++] = rows[i];
            s->places[rows[i]] = s->count;
        }
}

bool shortlist_copy(shortlist *s, const product *p) {
    if (p->rows != s->all_rows || !s->count) return false;
    if (!s->copy && !(s->copy = malloc(s->capacity * p->row_bytes))) return false;
    for (; s->copied < s->count; s->copied++)
        memcpy(s->copy + s->copied * p->row_bytes, p->weights + s->rows[s->copied] * p->row_bytes, p->row_bytes);
    return true;
}

size_t shortlist_scratch(const shortlist *s, const product *p, int threads) {
    return product_scratch(p, threads) + p->tokens * s->count * sizeof(float);
}

void shortlist_run(const shortlist *s, const product *p, team *t, int thread, int threads) {
    product listed = *p;
    listed.weights = s->copy, listed.rows = s->count;
    listed.out = (float *)((uint8_t *)team_scratch(t) + product_scratch(p, threads));
    product_run(&listed, t, thread, threads);
    team_barrier(t, threads);
    for (int64_t token = 0; token < p->tokens; token++) {
        const float *scores = listed.out + token * s->count;
        float *out = p->out + token * p->rows;
        for (int64_t row = p->rows * thread / threads, end = p->rows * (thread + 1) / threads; row < end; row++)
            out[row] = s->places[row] ? scores[s->places[row] - 1] : UNLISTED;
    }
}
