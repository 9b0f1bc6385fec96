// Runs a matrix product on its own: groups the tokens by expert, prepares them, and divides the rows among threads.
//
// Tokens that chose the same expert share one reading of its weights. The multiplying itself is the method's.
#include "formats.h"

// The layout of one product in scratch memory. Every thread works it out for itself.
typedef struct {
    matrix *matrices; // one for each expert that was chosen
    int64_t count, items;
    int64_t *ends;         // for each expert, where its choices end once they are sorted
    int32_t *out_rows;     // for each choice, sorted
    const float **inputs;  // for each choice, sorted
    uint8_t *prepared;     // for each choice, sorted; shared between threads
    void *own;
    uintptr_t end;
} plan;

matrix matrix_of(const product *p) {
    return (matrix){.format = p->format,
                    .weights = p->weights,
                    .listed_rows = p->listed_rows,
                    .copy = p->copy,
                    .release = p->release,
                    .rows = p->rows,
                    .columns = p->columns,
                    .row_bytes = p->row_bytes,
                    .row_pieces = (uint32_t)p->columns / (uint32_t)p->format->columns,
                    .tokens = p->tokens * p->choices,
                    .out = p->out,
                    .out_stride = p->rows};
}

size_t product_copy_bytes(const product *p) {
    const matrix m = matrix_of(p);
    return p->format->method->copy_bytes ? p->experts * p->format->method->copy_bytes(&m) : 0;
}

void product_forget_rows(const product *p, int64_t first) {
    const matrix m = matrix_of(p);
    if (p->copy) p->format->method->forget_rows(&m, first);
}

static uintptr_t take_own(plan *n, const product *p, const matrix *all, uintptr_t at) {
    n->matrices = take_lines(&at, p->experts * sizeof *n->matrices);
    n->ends = take_lines(&at, p->experts * sizeof *n->ends);
    n->out_rows = take_lines(&at, all->tokens * sizeof *n->out_rows);
    n->inputs = take_lines(&at, all->tokens * sizeof *n->inputs);
    n->own = take_lines(&at, p->format->method->own_bytes(all));
    return at;
}

static plan lay_out(const product *p, uintptr_t at, int thread) {
    const matrix all = matrix_of(p);
    plan n = {.prepared = take_lines(&at, all.tokens * all.format->method->prepared_bytes(&all))};
    const size_t own_bytes = take_own(&n, p, &all, 0);
    n.end = take_own(&n, p, &all, at + thread * own_bytes);
    return n;
}

size_t product_scratch(const product *p, int threads) { return lay_out(p, 0, threads - 1).end; }

static const void *of_choice(const by_token *all, int64_t token, int64_t choice) {
    return all->data + token * all->token_stride + choice * all->choice_stride;
}

static int32_t expert_of(const product *p, int64_t token, int64_t choice) {
    int32_t expert = p->chosen.data ? load32(of_choice(&p->chosen, token, choice)) : 0;
    return expert < p->experts ? expert : -1;
}

// Groups the tokens' choices by expert with a counting sort. With `clears`, a choice of none gets zeros.
static void sort_choices(const product *p, plan *n, bool clears) {
    memset(n->ends, 0, p->experts * sizeof *n->ends);
    for (int64_t t = 0; t < p->tokens; t++)
        for (int64_t c = 0; c < p->choices; c++)
            if (expert_of(p, t, c) >= 0) n->ends[expert_of(p, t, c)]++;
    for (int64_t e = 0, first = 0; e < p->experts; e++) {
        const int64_t tokens = n->ends[e];
        n->ends[e] = first;
        if (!tokens) continue;
        matrix *m = n->matrices + n->count++;
        *m = matrix_of(p);
        m->weights += e * p->expert_bytes, m->tokens = tokens;
        if (m->copy) m->copy += e * p->format->method->copy_bytes(m);
        m->prepared = n->prepared + first * p->format->method->prepared_bytes(m);
        m->out_rows = n->out_rows + first;
        n->items += tiles_of(m);
        first += tokens;
    }
    for (int64_t t = 0; t < p->tokens; t++)
        for (int64_t c = 0; c < p->choices; c++) {
            const int32_t row = t * p->choices + c, expert = expert_of(p, t, c);
            if (expert >= 0) {
                n->inputs[n->ends[expert]] = of_choice(&p->input, t, c);
                n->out_rows[n->ends[expert]++] = row;
            } else if (clears) {
                memset(p->out + row * p->rows, 0, p->rows * sizeof *p->out);
            }
        }
}

static void prepare(const product *p, const plan *n, int thread, int threads) {
    const int64_t all = p->tokens * p->choices, first = all * thread / threads, end = all * (thread + 1) / threads;
    for (const matrix *m = n->matrices; m < n->matrices + n->count; m++) {
        const int64_t before = m->out_rows - n->out_rows;
        for (int64_t i = larger(first, before); i < smaller(end, before + m->tokens); i++)
            for (int64_t span = 0; span * SPAN < m->columns; span++)
                p->format->method->prepare(m, i - before, span, n->inputs[i] + span * SPAN);
    }
}

void product_run(const product *p, team *t, int thread, int threads) {
    const method *how = p->format->method;
    plan n = lay_out(p, (uintptr_t)team_scratch(t), thread);
    sort_choices(p, &n, thread == 0);
    if (!p->same_input) {
        prepare(p, &n, thread, threads);
        team_barrier(t, thread, threads);
    }
    for (share work = {.team = t, .items = n.items, .thread = thread, .threads = threads}; next_items(&work);) {
        int64_t before = 0;
        for (const matrix *m = n.matrices; before < work.end; m++) {
            const int64_t items = tiles_of(m);
            const int64_t first = larger(work.next - before, 0), end = smaller(work.end - before, items);
            if (first < end) how->multiply(m, first, end - first, n.own);
            before += items;
        }
    }
}
