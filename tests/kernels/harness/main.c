// Runs one kernel without ggml, so that it can be built for another CPU or with sanitizers.
// Arrays come on standard input, and the result goes to standard output. Every buffer has its exact size.
//
//   main THREADS FORMAT ROWS COLUMNS ROW_BYTES TOKENS [EXPERTS CHOICES INPUTS_PER_TOKEN]
//   main THREADS attention TOKENS CELLS QUERY_HEADS CACHE_HEADS KEY_SIZE VALUE_SIZE SOFT_CAP MAX_BIAS HAS_SINKS
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { MAX_THREADS = 64 };

static product the_product;
static attention the_attention;
static team *the_team;
static int threads;
static team *between_turns; // only its barrier is used

static void *take(size_t bytes) {
    void *data = malloc(bytes);
    if (!data || fread(data, 1, bytes, stdin) != bytes) exit(3);
    return data;
}

static by_head take_heads(long rows, long heads, size_t head_bytes) {
    return (by_head){take(rows * heads * head_bytes), heads * head_bytes, head_bytes};
}

static void run(int thread) {
    team_barrier(between_turns, threads);
    if (the_product.format)
        product_run(&the_product, the_team, thread, threads);
    else
        attention_run(&the_attention, the_team, thread, threads);
    team_barrier(between_turns, threads);
}

// Like ggml's threads, these are started once and last as long as the process.
static void *help(void *thread) {
    for (;;) run((intptr_t)thread);
    return NULL;
}

int main(int count, char **words) {
    long n[9] = {0};
    for (int i = 3; i < count && i < 12; i++) n[i - 3] = atol(words[i]);
    threads = atoi(words[1]);
    the_team = team_new(threads);
    size_t out_bytes, scratch;
    float *out;
    if (strcmp(words[2], "attention")) {
        product *p = &the_product;
        *p = (product){find_format(words[2]), .rows = n[0], .columns = n[1], .row_bytes = n[2], .tokens = n[3]};
        const long inputs = n[4] ? n[6] : 1, input_bytes = p->columns * sizeof(float);
        p->experts = n[4] ? n[4] : 1, p->choices = n[4] ? n[5] : 1;
        p->weights = take(p->experts * (p->expert_bytes = p->rows * p->row_bytes));
        p->input = (by_token){take(p->tokens * inputs * input_bytes), inputs * input_bytes, inputs > 1 ? input_bytes : 0};
        if (n[4]) p->chosen = (by_token){take(p->tokens * p->choices * 4), p->choices * 4, 4};
        out = p->out = malloc(out_bytes = p->tokens * p->choices * p->rows * sizeof(float));
        scratch = product_scratch(p, threads);
    } else {
        attention *a = &the_attention;
        *a = (attention){.tokens = n[0], .cells = n[1], .query_heads = n[2], .cache_heads = n[3], .key_size = n[4],
                         .value_size = n[5], .soft_cap = n[6], .max_bias = n[7], .scale = 1 / sqrtf(n[4])};
        a->queries = take_heads(a->tokens, a->query_heads, 4 * a->key_size);
        a->keys = take_heads(a->cells, a->cache_heads, 2 * a->key_size);
        a->values = take_heads(a->cells, a->cache_heads, 2 * a->value_size);
        a->mask = take(a->tokens * (a->mask_stride = 2 * a->cells));
        if (n[8]) a->sinks = take(a->query_heads * sizeof(float));
        out = a->out = malloc(out_bytes = a->tokens * a->query_heads * a->value_size * sizeof(float));
        scratch = attention_scratch(a, threads);
    }
    if (threads > MAX_THREADS || !team_reserve(the_team, scratch)) return 4;

    pthread_t helpers[MAX_THREADS];
    between_turns = team_new(threads);
    for (intptr_t i = 1; i < threads; i++)
        if (pthread_create(&helpers[i], NULL, help, (void *)i)) return 5;

    // Twice, because a team must be ready for its next kernel.
    for (int turn = 0; turn < 2; turn++) {
        memset(out, 0xFF, out_bytes);
        run(0);
    }
    fwrite(out, 1, out_bytes, stdout);
    team_free(the_team);
    return 0;
}
