// Puts the kernels into ggml's CPU backend, and exports what Python calls.
//
// A backend is a table of functions. In the backends that we adopt, `graph_compute` becomes ours. It plans the graph,
// and hands ggml another one, in which our stages are custom nodes that run on ggml's threads. Those tables are
// private to ggml: hence the exact pin of llama-cpp-python, and the self-test.
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ggml-backend.h"
#include "plan.h"

typedef enum ggml_status compute_function(ggml_backend_t backend, struct ggml_cgraph *graph);

// The beginnings of ggml's private structures, as far as the functions that we replace.
typedef struct {
    void *others[5];
    ggml_backend_t (*init_backend)(ggml_backend_dev_t device, const char *parameters);
} device_table;

typedef struct {
    ggml_guid_t guid;
    void *others[12];
    compute_function *graph_compute;
} backend_table;

typedef struct {
    void *get_name;
    ggml_backend_buffer_t (*alloc_buffer)(ggml_backend_buffer_type_t type, size_t size);
} buffer_type_table;

typedef struct {
    void *others[9];
    void (*clear)(ggml_backend_buffer_t buffer, uint8_t value);
} buffer_table;

// A backend has no place for our own data, so it is found through its `guid`, which points to a copy in here.
typedef struct {
    ggml_guid guid;
    compute_function *usual;
    workspace w;
    bool surveying; // If so, graphs are only planned.
    int64_t nodes_left;
} adopted;

static _Thread_local adopted *adopting;
static device_table usual_device;
static buffer_type_table usual_buffer_type;

// The stages of one custom node.
typedef struct {
    const stage *first, *end;
    const stage_memory *memory;
} stretch;

static void run_stretch(UNUSED tensor *node, int thread, int threads, void *argument) {
    const stretch *r = argument;
    team_enter(r->memory->team, thread);
    for (const stage *s = r->first; s != r->end; s = s->next) {
        if (s != r->first) team_barrier(r->memory->team, thread, threads);
        run_stage(s, r->memory, thread, threads);
    }
    team_leave(r->memory->team, thread, threads);
}

// ggml can abort a pass only between nodes. To keep that prompt, a custom node has no more stages than a layer.
enum { MOST_STAGES = 8 };

static enum ggml_status run_stages(adopted *a, ggml_backend_t backend, const stage *s) {
    size_t count = 1;
    for (const stage *counted = s; counted; counted = counted->next) count++;
    const size_t bytes = count * ggml_tensor_overhead() + ggml_graph_overhead_custom(count, false);
    stretch *r = arena_take(&a->w.arena, count * sizeof *r);
    struct ggml_context *context = ggml_init((struct ggml_init_params){bytes, arena_take(&a->w.arena, bytes), true});
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, count, false);
    while (s) {
        if (s->kind == LEFT_TO_GGML) {
            ggml_graph_add_node(graph, s->node);
            a->nodes_left++, s = s->next;
            continue;
        }
        *r = (stretch){s, s, &a->w.memory};
        for (int i = 0; s && s->kind != LEFT_TO_GGML && i < MOST_STAGES; i++) r->end = s = s->next;
        tensor *node = ggml_custom_4d(context, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, run_stretch, GGML_N_TASKS_MAX, r++);
        node->flags |= GGML_TENSOR_FLAG_COMPUTE;
        ggml_graph_add_node(graph, node);
    }
    const enum ggml_status status = a->usual(backend, graph);
    ggml_free(context);
    return status;
}

// A worker is not told a pass's tokens. Their positions are taken from RoPE, and the mask alone keeps requests apart.
static pass_tokens tokens_in(tensor **nodes, int count, arena *memory) {
    for (int i = 0; i < count; i++) {
        if (nodes[i]->op != GGML_OP_ROPE || !is_given(nodes[i]->src[1])) continue;
        const size_t bytes = nodes[i]->ne[2] * sizeof(int32_t);
        return (pass_tokens){nodes[i]->ne[2], memcpy(arena_take(memory, bytes), nodes[i]->src[1]->data, bytes),
                             .owners = memset(arena_take(memory, bytes), 0, bytes)};
    }
    return (pass_tokens){0};
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    adopted *a = (adopted *)((backend_table *)backend)->guid;
    arena_reset(&a->w.arena);
    if (setjmp(a->w.arena.no_memory)) return GGML_STATUS_ALLOC_FAILED;
    tensor **nodes = ggml_graph_nodes(graph);
    const int count = ggml_graph_n_nodes(graph);
    const pass_tokens tokens = a->w.tokens.count ? a->w.tokens : tokens_in(nodes, count, &a->w.arena);
    const stage *first = plan_pass(&a->w, nodes, count, tokens);
    return a->surveying ? GGML_STATUS_SUCCESS : run_stages(a, backend, first);
}

static ggml_backend_t init_backend(ggml_backend_dev_t device, const char *parameters) {
    backend_table *backend = (backend_table *)usual_device.init_backend(device, parameters);
    if (backend && adopting) {
        backend->guid = memcpy(adopting->guid, backend->guid, sizeof(ggml_guid));
        adopting->usual = backend->graph_compute, backend->graph_compute = graph_compute;
    }
    return (ggml_backend_t)backend;
}

enum { HUGE_CACHE = 512 << 20 }; // In a smaller cache, the first huge page of each layer would be most of it.

// llama.cpp clears a KV cache when it makes one, which takes a second and commits all of its memory. Linux can supply
// the zeros as they are needed instead. Huge pages spare attention a miss in the TLB for each cell.
static void clear_lazily(ggml_backend_buffer_t buffer, uint8_t value) {
    uint8_t *start = ggml_backend_buffer_get_base(buffer);
    size_t bytes = ggml_backend_buffer_get_size(buffer);
#ifdef __linux__
    const size_t page = sysconf(_SC_PAGESIZE), before = smaller(-(uintptr_t)start % page, bytes);
    const size_t whole = (bytes - before) / page * page;
    if (!value && !madvise(start + before, whole, MADV_DONTNEED)) {
        if (whole >= HUGE_CACHE) madvise(start + before, whole, MADV_HUGEPAGE);
        memset(start + before + whole, 0, bytes - before - whole);
        bytes = before;
    }
#endif
    memset(start, value, bytes);
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = usual_buffer_type.alloc_buffer(type, size);
    if (buffer && adopting) ((buffer_table *)buffer)->clear = clear_lazily;
    return buffer;
}

static void replace_functions(void) {
    device_table *device = (device_table *)ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    buffer_type_table *type = (buffer_type_table *)ggml_backend_cpu_buffer_type();
    usual_device = *device, usual_buffer_type = *type;
    device->init_backend = init_backend, type->alloc_buffer = alloc_buffer;
}

// The CPU backends that this thread makes from now on run on `a`, or on ggml's own kernels if it is NULL.
EXPORT void dl_adopt(adopted *a) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, replace_functions);
    adopting = a;
}

EXPORT adopted *dl_open(int threads, copies *packed) {
    adopted *a = calloc(1, sizeof *a);
    if (a) a->w.threads = threads, a->w.memory = (stage_memory){.team = team_new(threads), .copies = packed};
    if (a && a->w.memory.team) return a;
    free(a);
    return NULL;
}

EXPORT void dl_close(adopted *a) {
    team_free(a->w.memory.team);
    arena_free(&a->w.arena);
    shortlist_free(a->w.shortlist);
    free(a);
}

EXPORT void dl_begin_pass(adopted *a, int64_t tokens, const int32_t *positions, const int32_t *owners) {
    a->w.tokens = (pass_tokens){tokens, positions, .owners = owners};
}

EXPORT int64_t dl_taken(const adopted *a) { return a->w.taken; }
EXPORT int64_t dl_nodes_left(const adopted *a) { return a->nodes_left; }
EXPORT const char *dl_left(const adopted *a) { return a->w.left; }
EXPORT void dl_survey(adopted *a) { a->surveying = true; }
EXPORT void dl_watch(adopted *a, double *seconds) { team_watch(a->w.memory.team, seconds); }

EXPORT void dl_skip(adopted *a, const int32_t *layers, int64_t count) {
    memset(a->w.skipped, 0, sizeof a->w.skipped);
    for (int64_t i = 0; i < count; i++)
        if (layers[i] >= 0 && layers[i] < MOST_LAYERS) a->w.skipped[layers[i]] = true;
}

// The output matrix is cut down to `rows`, or is whole again if there are none. Rows that were listed last time
// should come first, in the same order: only the others are copied.
EXPORT bool dl_shortlist(adopted *a, int64_t all_rows, int64_t capacity, const int32_t *rows, int64_t count) {
    workspace *w = &a->w;
    if (!w->shortlist) w->shortlist = shortlist_new(all_rows, capacity);
    w->shortlisting = count && w->shortlist;
    if (w->shortlisting) shortlist_set(w->shortlist, rows, count);
    return w->shortlisting;
}
