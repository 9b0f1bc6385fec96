// A GPU for ggml that computes nothing. A pass takes a fixed time, during which the host is free, and a row of
// logits is copied from a table. So all else that a round costs, in draftline and in llama.cpp, is real.
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "ggml-backend-impl.h"

typedef struct {
    int64_t width; // Of the model's embeddings, which tells the two models apart. An embedding holds its token's id.
    double seconds;
    const float *table;
    int64_t table_rows, passes, rows_copied;
    const struct ggml_tensor *logits, *embeddings, *positions, *scored;
} model;

model stand_in_models[2];
static double busy_until;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void wait_for_pass(void) {
    while (now() < busy_until) {}
}

static enum ggml_status start_pass(ggml_backend_t backend, struct ggml_cgraph *graph) {
    const struct ggml_tensor *embeddings = ggml_graph_node(graph, 0)->src[0];
    model *m = &stand_in_models[embeddings->ne[0] != stand_in_models[0].width];
    m->embeddings = embeddings, m->logits = ggml_graph_node(graph, -1), m->positions = m->scored = NULL;
    for (int at = ggml_graph_n_nodes(graph) - 1; at >= 0 && !(m->positions && m->scored); at--) {
        const struct ggml_tensor *node = ggml_graph_node(graph, at);
        if (node->op == GGML_OP_ROPE) m->positions = node->src[1];
        if (node->op == GGML_OP_GET_ROWS) m->scored = node->src[1];
    }
    busy_until = (now() > busy_until ? now() : busy_until) + m->seconds, m->passes++;
    return GGML_STATUS_SUCCESS;
}

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *from, void *to, size_t at, size_t bytes) {
    wait_for_pass();
    model *m = &stand_in_models[from != stand_in_models[0].logits];
    if (from != m->logits) return (void)memcpy(to, (char *)from->data + at, bytes);
    for (size_t done = 0; done < bytes; done += from->nb[1], m->rows_copied++) {
        const int32_t row = ((int32_t *)m->scored->data)[(at + done) / from->nb[1]];
        const int64_t token = ((float *)m->embeddings->data)[row * m->width];
        const int64_t which = (token * 31 + ((int32_t *)m->positions->data)[row]) % m->table_rows;
        memcpy((char *)to + done, m->table + which * from->ne[0], from->nb[1]);
    }
}

// Copies that were queued behind the pass. They take the host's time here, as they would take the bus's.
static struct { const struct ggml_tensor *from; void *to; size_t at, bytes; } queued[256];
static int queue_length;

static void get_later(ggml_backend_t backend, const struct ggml_tensor *from, void *to, size_t at, size_t bytes) {
    queued[queue_length++] = (typeof(*queued)){from, to, at, bytes};
}

static void synchronize(ggml_backend_t backend) {
    wait_for_pass();
    for (int i = 0; i < queue_length; i++) get_tensor(NULL, queued[i].from, queued[i].to, queued[i].at, queued[i].bytes);
    queue_length = 0;
}

static struct ggml_backend_device device;

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), bytes);
    buffer->buft = type, buffer->iface.get_tensor = get_tensor;
    return buffer;
}

static const char *name(void *anything) { return "StandIn"; }
static size_t alignment(ggml_backend_buffer_type_t type) { return 64; }
static struct ggml_backend_buffer_type memory = {
    {.get_name = (void *)name, .alloc_buffer = allocate, .get_alignment = alignment}, &device};

static ggml_backend_t start(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = {1};
    ggml_backend_t backend = malloc(sizeof *backend);
    *backend = (struct ggml_backend){&guid, {.get_name = (void *)name, .free = (void *)free,
        .get_tensor_async = get_later, .synchronize = synchronize, .graph_compute = start_pass}, device};
    return backend;
}

static void room(ggml_backend_dev_t device, size_t *free, size_t *total) { *free = *total = (size_t)16 << 30; }
static enum ggml_backend_dev_type kind(ggml_backend_dev_t device) { return GGML_BACKEND_DEVICE_TYPE_GPU; }
static ggml_backend_buffer_type_t memory_of(ggml_backend_dev_t device) { return &memory; }
static bool takes_any(ggml_backend_dev_t device, const struct ggml_tensor *node) { return true; }
static bool takes_own(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) { return type == &memory; }
static size_t one(ggml_backend_reg_t registry) { return 1; }
static ggml_backend_dev_t only(ggml_backend_reg_t registry, size_t at) { return &device; }

static void describe(ggml_backend_dev_t device, struct ggml_backend_dev_props *about) {
    *about = (struct ggml_backend_dev_props){.name = name(device), .description = "no arithmetic", .type = kind(device)};
    room(device, &about->memory_free, &about->memory_total);
}

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {
        GGML_BACKEND_API_VERSION, {.get_name = (void *)name, .get_device_count = one, .get_device = only}};
    device = (struct ggml_backend_device){{.get_name = (void *)name, .get_description = (void *)name, .get_memory = room,
        .get_type = kind, .get_props = describe, .init_backend = start, .get_buffer_type = memory_of,
        .supports_op = takes_any, .supports_buft = takes_own}, &registry};
    return &registry;
}
