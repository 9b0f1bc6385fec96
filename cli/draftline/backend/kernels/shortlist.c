// Computes a draft model's logits for only a short list of likely tokens.
//
// The output matrix is a fifth or more of a small model. The listed rows are multiplied as a matrix of their own, and
// their results are then put where the whole product would have them.
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

// Finite, so that penalties and a grammar that allows only such tokens still see numbers.
static const float UNLISTED = -1e30f;

enum { STEP = 1024 };

struct shortlist {
    int64_t all_rows, capacity, count;
    int64_t copied; // rows that the copy has as they are listed now
    int32_t *rows;   // in the order that they were added
    int32_t *places; // for each row of the whole matrix, 1 + its place in `rows`, or 0
    uint8_t *copy;
    int64_t copy_rows;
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

// The list is padded with row 0 to a length that seldom changes, because the copy's layout depends on it.
static int64_t padded_count(const shortlist *s) { return smaller(pieces(s->count, STEP) * STEP, s->capacity); }

static product listed_part(const shortlist *s, const product *p) {
    product part = *p;
    part.listed_rows = s->rows, part.rows = padded_count(s), part.copy = s->copy, part.release = NULL;
    return part;
}

bool shortlist_fits(shortlist *s, const product *p) {
    if (p->rows != s->all_rows || !s->count) return false;
    if (s->copy_rows != padded_count(s)) {
        const product part = listed_part(s, p);
        const size_t bytes = product_copy_bytes(&part);
        free(s->copy);
        s->copy = bytes ? aligned_alloc(CACHE_LINE, bytes) : NULL;
        s->copy_rows = part.rows, s->copied = 0;
    }
    const product part = listed_part(s, p);
    if (s->copied < s->count) product_forget_rows(&part, s->copied);
    s->copied = s->count;
    return true;
}

size_t shortlist_scratch(const shortlist *s, const product *p, int threads) {
    return product_scratch(p, threads) + p->tokens * padded_count(s) * sizeof(float);
}

void shortlist_run(const shortlist *s, const product *p, team *t, int thread, int threads) {
    product part = listed_part(s, p);
    part.out = (float *)((uint8_t *)team_scratch(t) + product_scratch(p, threads));
    product_run(&part, t, thread, threads);
    team_barrier(t, thread, threads);
    for (int64_t token = 0; token < p->tokens; token++) {
        const float *scores = part.out + token * part.rows;
        float *out = p->out + token * p->rows;
        for (int64_t row = p->rows * thread / threads, end = p->rows * (thread + 1) / threads; row < end; row++)
            out[row] = s->places[row] ? scores[s->places[row] - 1] : UNLISTED;
    }
}
