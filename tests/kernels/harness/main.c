// Runs the kernels without ggml, so that they can be built for another CPU or with sanitizers.
// Each call on standard input is one of these lines, followed by its arrays. Every buffer has its exact size.
//
//   THREADS FORMAT ROWS COLUMNS ROW_BYTES TOKENS [EXPERTS CHOICES INPUTS_PER_TOKEN]
//   THREADS attention TOKENS CELLS QUERY_HEADS CACHE_HEADS KEY_SIZE VALUE_SIZE SOFT_CAP MAX_BIAS HAS_SINKS IS_Q8_0
//   1 op KIND ROWS ROW ROTATED BY_HALVES
//
// The answer on standard output is a line with the result's size in bytes, followed by the result.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cell_order.h"
#include "row_ops.h"

enum { MAX_THREADS = 64, MAX_ARRAYS = 5, SECONDS_FOR_A_CALL = 120 };

static product the_product;
static attention the_attention;
static team *the_team;
static int threads, started = 1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool is_due[MAX_THREADS];
static void *arrays[MAX_ARRAYS];
static int array_count;

static void *take(size_t bytes) {
    void *data = arrays[array_count++] = malloc(bytes);
    if (!data || fread(data, 1, bytes, stdin) != bytes) exit(3);
    return data;
}

static by_head take_heads(long rows, long heads, size_t head_bytes) {
    return (by_head){take(rows * heads * head_bytes), heads * head_bytes, head_bytes, false};
}

static by_head take_cache(long cells, long heads, long size, bool quantized) {
    by_head cache = take_heads(cells, heads, quantized ? size / 32 * 34 : 2 * size);
    return cache.quantized = quantized, cache;
}

static void run(int thread) {
    if (the_product.format)
        product_run(&the_product, the_team, thread, threads);
    else
        attention_run(&the_attention, the_team, thread, threads);
}

static void set_due(int thread, bool value) {
    pthread_mutex_lock(&lock);
    is_due[thread] = value;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void await_due(int thread, bool value) {
    pthread_mutex_lock(&lock);
    while (is_due[thread] != value) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

// Like ggml's threads, these are started once and last as long as the process.
static void *help(void *thread) {
    for (;;) {
        await_due((intptr_t)thread, true);
        run((intptr_t)thread);
        set_due((intptr_t)thread, false);
    }
    return NULL;
}

static void run_on_all_threads(void) {
    for (pthread_t helper; started < threads; started++)
        if (pthread_create(&helper, NULL, help, (void *)(intptr_t)started)) exit(5);
    for (int i = 1; i < threads; i++) set_due(i, true);
    run(0);
    for (int i = 1; i < threads; i++) await_due(i, false);
}

static void send(void *out, size_t bytes) {
    printf("%zu\n", bytes);
    fwrite(out, 1, bytes, stdout);
    fflush(stdout);
    free(out);
    while (array_count) free(arrays[--array_count]);
}

// Runs a row operation on one token, span by span if it allows that.
static void answer_op(const long *n) {
    const size_t row_bytes = n[2] * sizeof(float), bytes = n[1] * row_bytes;
    const location a = {IN_GRAPH, (uintptr_t)take(bytes), 0}, b = {IN_GRAPH, (uintptr_t)take(bytes), 0};
    void *out = calloc(1, bytes);
    const row_op op = {n[0], n[2], n[1] * n[2], {{&a, row_bytes}, {&b, row_bytes}}, {IN_GRAPH, (uintptr_t)out, 0},
                       .number = 0.25f, .rotated = n[3], .by_halves = n[4]};
    const int each = is_local(&op) ? SPAN : op.width;
    for (int first = 0; first < op.width; first += each)
        run_row_ops(&op, (uintptr_t[REGIONS]){0}, 0, first, first + each);
    send(out, bytes);
}

static void answer(const char *name, const long *n) {
    size_t out_bytes;
    needs wanted = {0};
    arena memory = {0};
    float *out;
    the_product.format = NULL;
    if (strcmp(name, "attention")) {
        product *p = &the_product;
        *p = (product){find_format(name), .rows = n[0], .columns = n[1], .row_bytes = n[2], .tokens = n[3]};
        const long inputs = n[4] ? n[6] : 1, input_bytes = p->columns * sizeof(float);
        p->experts = n[4] ? n[4] : 1, p->choices = n[4] ? n[5] : 1;
        p->weights = take(p->experts * (p->expert_bytes = p->rows * p->row_bytes));
        p->input = (by_token){take(p->tokens * inputs * input_bytes), inputs * input_bytes, inputs > 1 ? input_bytes : 0};
        if (n[4]) p->chosen = (by_token){take(p->tokens * p->choices * 4), p->choices * 4, 4};
        out = p->out = malloc(out_bytes = p->tokens * p->choices * p->rows * sizeof(float));
        wanted.scratch = product_scratch(p, threads);
    } else {
        attention *a = &the_attention;
        const long tokens = n[0], cells = n[1];
        *a = (attention){.slice_tokens = tokens, .query_heads = n[2], .cache_heads = n[3], .key_size = n[4],
                         .value_size = n[5], .soft_cap = n[6], .max_bias = n[7], .scale = 1 / sqrtf(n[4])};
        a->queries = take_heads(tokens, a->query_heads, 4 * a->key_size);
        a->keys = take_cache(cells, a->cache_heads, a->key_size, n[9]);
        a->values = take_cache(cells, a->cache_heads, a->value_size, n[9]);
        const attention_mask mask = {take(tokens * 2 * cells), 2 * cells, 0, NULL, 1, tokens, cells};
        order_cells(a, &mask, NULL, &memory);
        if (n[8]) a->sinks = take(a->query_heads * sizeof(float));
        out = a->out = malloc(out_bytes = tokens * a->query_heads * a->value_size * sizeof(float));
        wanted = attention_needs(a, threads);
    }
    the_team = team_new(threads);
    if (threads > MAX_THREADS || !team_reserve(the_team, wanted)) exit(4);

    // Twice, because a team must be ready for its next kernel.
    for (int turn = 0; turn < 2; turn++) {
        memset(out, 0xFF, out_bytes);
        run_on_all_threads();
    }
    team_free(the_team);
    arena_free(&memory);
    send(out, out_bytes);
}

int main(void) {
    for (char line[256], name[16]; fgets(line, sizeof line, stdin);) {
        long n[10] = {0};
        sscanf(line, "%d %15s %ld %ld %ld %ld %ld %ld %ld %ld %ld %ld", &threads, name, n, n + 1, n + 2, n + 3, n + 4,
               n + 5, n + 6, n + 7, n + 8, n + 9);
        alarm(SECONDS_FOR_A_CALL);
        strcmp(name, "op") ? answer(name, n) : answer_op(n);
        alarm(0);
    }
    return 0;
}
