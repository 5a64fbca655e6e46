// A stand-in for llama.cpp's CUDA or HIP backend, on the double of that runtime: two devices whose memory the CPU
// cannot read, with streams and events. The stock CPU backend does the arithmetic, as late as the streams allow.
//
//   DOUBLE_KIND=NAME       the backend's name, CUDA by default; any other than the runtime's own has no direct route
//   DOUBLE_INTEGRATED=1    the devices share the CPU's memory
//   DOUBLE_BUFFER_MIB=N    the largest buffer
#include "double.h"

#include <ggml-backend-impl.h>
#include <ggml-cpu.h>
#include <ggml-impl.h>

#include <stdio.h>
#include <stdlib.h>

enum { OFFLOAD_BATCH = 32, ALIGNMENT = 128 };

typedef struct {
    struct ggml_backend_device device;
    struct ggml_backend_buffer_type type;
    int number;
    char name[32];
    char description[32];
    char address[32];
} fake_device;

static fake_device devices[DOUBLE_DEVICES];
static struct ggml_backend_buffer_type pinned_type;
static ggml_backend_t cpu;
static ggml_guid guid = "double of a GPU";

static const char *setting(const char *name, const char *fallback) {
    return getenv(name) ? getenv(name) : fallback;
}

static char *readable(const struct ggml_tensor *tensor) {
    return double_readable((uintptr_t)tensor->data);
}

// ---- Buffers. Their calls, like CUDA's, wait for no stream ----

static void free_buffer(ggml_backend_buffer_t buffer) {
    double_free((uintptr_t)buffer->context);
}

static void *base_of(ggml_backend_buffer_t buffer) {
    return buffer->context;
}

static void set_now(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data, size_t offset,
                    size_t size) {
    GGML_ASSERT((uintptr_t)tensor->data + offset + size - (uintptr_t)buffer->context <= buffer->size);
    memcpy(readable(tensor) + offset, data, size);
}

static void get_now(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data, size_t offset,
                    size_t size) {
    GGML_ASSERT((uintptr_t)tensor->data + offset + size - (uintptr_t)buffer->context <= buffer->size);
    memcpy(data, readable(tensor) + offset, size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    memset(double_readable((uintptr_t)buffer->context), value, buffer->size);
}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    const fake_device *self = type->device->context;
    void *memory = type == &pinned_type
                       ? double_pinned(size)
                       : (void *)double_memory(self->number, size); // NOLINT(performance-no-int-to-ptr)
    const struct ggml_backend_buffer_i table = {
        .free_buffer = free_buffer, .get_base = base_of, .set_tensor = set_now, .get_tensor = get_now, .clear = clear};
    return memory ? ggml_backend_buffer_init(type, table, memory, size) : nullptr;
}

static const char *type_name(ggml_backend_buffer_type_t type) {
    return type == &pinned_type ? "Double_Host" : ((fake_device *)type->device->context)->name;
}

static size_t alignment(ggml_backend_buffer_type_t) {
    return ALIGNMENT;
}

static size_t largest_buffer(ggml_backend_buffer_type_t) {
    return strtoull(setting("DOUBLE_BUFFER_MIB", "1000000"), nullptr, 10) << 20;
}

static bool is_host(ggml_backend_buffer_type_t type) {
    return type == &pinned_type;
}

// ---- Streams ----

// As llama.cpp's state, which makes a stream when it is first needed. With DOUBLE_EARLY_STREAM it is made at once.
typedef struct {
    char name[48];
    void *streams[16][8];
} backend_state;

static void *stream_of(ggml_backend_t backend) {
    const int number = ((fake_device *)backend->device->context)->number;
    void **stream = &((backend_state *)backend->context)->streams[number][0];
    if (!*stream) {
        *stream = double_stream(number);
    }
    return *stream;
}

static void require_own(ggml_backend_t backend, const struct ggml_tensor *tensor) {
    ggml_backend_buffer_t buffer = tensor->view_src ? tensor->view_src->buffer : tensor->buffer;
    GGML_ASSERT(buffer->buft == &((fake_device *)backend->device->context)->type);
}

static void set_later(ggml_backend_t backend, struct ggml_tensor *tensor, const void *data, size_t offset,
                      size_t size) {
    require_own(backend, tensor);
    double_upload((uintptr_t)tensor->data + offset, data, size, stream_of(backend));
}

static void get_later(ggml_backend_t backend, const struct ggml_tensor *tensor, void *data, size_t offset,
                      size_t size) {
    require_own(backend, tensor);
    double_download(data, (uintptr_t)tensor->data + offset, size, stream_of(backend));
}

static bool copy_later(ggml_backend_t source, ggml_backend_t target, const struct ggml_tensor *from,
                       struct ggml_tensor *to) {
    if (source->guid != &guid || target->guid != &guid || ggml_backend_buffer_is_host(from->buffer)) {
        return false;
    }
    void *copied = double_event(((fake_device *)source->device->context)->number);
    double_copy((uintptr_t)to->data, (uintptr_t)from->data, ggml_nbytes(to), stream_of(source));
    double_record_event(copied, stream_of(source));
    double_wait_event(stream_of(target), copied, 0);
    free(copied);
    return true;
}

static void synchronize(ggml_backend_t backend) {
    double_synchronize(stream_of(backend));
}

// A node, then its sources.
static void run_node(void *data) {
    struct ggml_tensor *node = data;
    struct ggml_cgraph graph = {.size = 1, .n_nodes = 1, .nodes = &node};
    GGML_ASSERT(ggml_backend_graph_compute(cpu, &graph) == GGML_STATUS_SUCCESS);
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int i = 0; i < graph->n_nodes; i++) {
        const struct ggml_tensor *node = graph->nodes[i];
        if (ggml_op_is_empty(node->op) || ggml_is_empty(node)) {
            continue;
        }
        struct ggml_tensor *copies = calloc(1 + GGML_MAX_SRC, sizeof *copies);
        for (int k = 0; copies && k <= GGML_MAX_SRC; k++) {
            const struct ggml_tensor *original = k == 0 ? node : node->src[k - 1];
            if (original) {
                require_own(backend, original);
                copies[k] = *original;
                copies[k].data = readable(original);
                copies[k].buffer = nullptr;
            }
            if (original && k > 0) {
                copies->src[k - 1] = &copies[k];
            }
        }
        double_enqueue(stream_of(backend), run_node, copies);
    }
    return GGML_STATUS_SUCCESS;
}

static void record_event(ggml_backend_t backend, ggml_backend_event_t event) {
    double_record_event(event->context, stream_of(backend));
}

static void wait_event(ggml_backend_t backend, ggml_backend_event_t event) {
    double_wait_event(stream_of(backend), event->context, 0);
}

static const char *backend_name(ggml_backend_t backend) {
    return ((fake_device *)backend->device->context)->name;
}

static void free_backend(ggml_backend_t backend) {
    synchronize(backend);
    free(backend->context);
    free(backend);
}

// ---- Devices ----

static ggml_backend_t start(ggml_backend_dev_t device, const char *) {
    const struct ggml_backend_i table = {.get_name = backend_name,
                                         .free = free_backend,
                                         .set_tensor_async = set_later,
                                         .get_tensor_async = get_later,
                                         .cpy_tensor_async = copy_later,
                                         .synchronize = synchronize,
                                         .graph_compute = compute,
                                         .event_record = record_event,
                                         .event_wait = wait_event};
    struct ggml_backend *made = malloc(sizeof *made);
    GGML_ASSERT(made);
    *made = (struct ggml_backend){&guid, table, device, calloc(1, sizeof(backend_state))};
    GGML_ASSERT(made->context);
    if (getenv("DOUBLE_EARLY_STREAM")) {
        stream_of(made);
    }
    return made;
}

static void properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *found) {
    const fake_device *self = device->context;
    *found = (struct ggml_backend_dev_props){
        .name = self->name,
        .description = self->description,
        .memory_free = (size_t)(8 - 4 * self->number) << 30,
        .memory_total = (size_t)8 << 30,
        .type = getenv("DOUBLE_INTEGRATED") ? GGML_BACKEND_DEVICE_TYPE_IGPU : GGML_BACKEND_DEVICE_TYPE_GPU,
        .device_id = self->address,
        .caps = {.async = true, .host_buffer = true, .events = true, .mmap_support = true},
    };
}

static struct ggml_backend_dev_props properties_of(ggml_backend_dev_t device) {
    struct ggml_backend_dev_props found;
    properties(device, &found);
    return found;
}

static const char *device_name(ggml_backend_dev_t device) {
    return properties_of(device).name;
}

static const char *device_description(ggml_backend_dev_t device) {
    return properties_of(device).description;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    return properties_of(device).type;
}

static void device_memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    *free = properties_of(device).memory_free;
    *total = properties_of(device).memory_total;
}

static ggml_backend_buffer_type_t own_type(ggml_backend_dev_t device) {
    return &((fake_device *)device->context)->type;
}

static ggml_backend_buffer_type_t host_type(ggml_backend_dev_t) {
    return &pinned_type;
}

static bool supports_op(ggml_backend_dev_t, const struct ggml_tensor *node) {
    return ggml_backend_supports_op(cpu, node);
}

static bool supports_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    return type == own_type(device);
}

static bool offloads(ggml_backend_dev_t, const struct ggml_tensor *node) {
    return node->op != GGML_OP_GET_ROWS && node->ne[node->op == GGML_OP_MUL_MAT_ID ? 2 : 1] >= OFFLOAD_BATCH;
}

static ggml_backend_event_t new_event(ggml_backend_dev_t device) {
    struct ggml_backend_event *made = malloc(sizeof *made);
    GGML_ASSERT(made);
    *made = (struct ggml_backend_event){device, double_event(((fake_device *)device->context)->number)};
    return made;
}

static void free_event(ggml_backend_dev_t, ggml_backend_event_t event) {
    free(event->context);
    free(event);
}

static void finish_event(ggml_backend_dev_t, ggml_backend_event_t event) {
    double_wait_for_event(event->context);
}

static const char *registry_name(ggml_backend_reg_t) {
    return setting("DOUBLE_KIND", "CUDA");
}

static size_t device_count(ggml_backend_reg_t) {
    return DOUBLE_DEVICES;
}

static ggml_backend_dev_t device_at(ggml_backend_reg_t, size_t index) {
    return &devices[index].device;
}

TQ_EXPORT ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {
        GGML_BACKEND_API_VERSION, {registry_name, device_count, device_at, nullptr}, nullptr};
    const struct ggml_backend_buffer_type_i type_table = {.get_name = type_name,
                                                          .alloc_buffer = allocate,
                                                          .get_alignment = alignment,
                                                          .get_max_size = largest_buffer,
                                                          .is_host = is_host};
    const struct ggml_backend_device_i table = {
        device_name, device_description, device_memory, device_type, properties, start,      own_type,    host_type,
        nullptr,     supports_op,        supports_type, offloads,    new_event,  free_event, finish_event};
    for (int i = 0; !cpu && i < DOUBLE_DEVICES; i++) {
        fake_device *self = &devices[i];
        *self = (fake_device){
            .device = {table, &registry, self}, .type = {type_table, &self->device, nullptr}, .number = i};
        snprintf(self->name, sizeof self->name, "%s%d", registry_name(&registry), i);
        snprintf(self->description, sizeof self->description, "Double %d", i);
        snprintf(self->address, sizeof self->address, "0000:%02x:00.0", 0x0A + i);
    }
    pinned_type = devices[0].type;
    cpu = cpu ? cpu : ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(cpu, 1);
    return &registry;
}
