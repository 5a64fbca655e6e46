#include "double.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_BLOCKS = 1 << 14, MOST_STREAMS = 256, LAUNCH_FAILED = 719, PINNED = -1, IMAGE_BYTES = 5 };

typedef struct command {
    struct command *next;
    void (*run)(void *data);
    void *data;
} command;

typedef struct {
    int device;
    command *first;
    command *last;
    long queued;
    long finished;
    long copies;
} stream;

// Also what a wait remembers of an event: later records do not change it.
typedef struct {
    int device;
    stream *source;
    long position;
} event;

typedef struct {
    uintptr_t start;
    size_t bytes;
    int device;   // or PINNED
    void *memory; // an open GPU keeps its scratch, and LeakSanitizer cannot follow `start`
} block;

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static double_counts counts;
static block blocks[MOST_BLOCKS];
static stream streams[MOST_STREAMS];
static int stream_count;
static size_t device_bytes;
static long commands_run; // other than following events, which takes no time
static bool initialised;
static thread_local int current = -1;
static thread_local int last_error; // HIP keeps it until somebody asks

#define REQUIRE(rule)                                                                                                  \
    ((rule) ? (void)0 : (fprintf(stderr, "the driver's double: %s breaks %s\n", __func__, #rule), abort()))

static bool is_made_to_fail(const char *function) {
    static long seen;
    const char *setting = getenv("DOUBLE_FAIL");
    const char *name = function + strlen("double_");
    return setting && strncmp(setting, name, strlen(name)) == 0 && setting[strlen(name)] == ':' &&
           ++seen >= strtol(setting + strlen(name) + 1, nullptr, 10);
}

#define MAY_FAIL()                                                                                                     \
    if (is_made_to_fail(__func__)) {                                                                                   \
        return last_error = LAUNCH_FAILED;                                                                             \
    }

double_counts double_count(void) {
    counts.last_error = last_error;
    return counts;
}

long double_copies_on(void *handle) {
    return ((stream *)handle)->copies;
}

// ---- Streams and events ----

static void reach_event(void *data);

static void run_until(stream *queue, long position) {
    pthread_mutex_lock(&lock);
    while (queue && queue->finished < position) {
        command *next = queue->first;
        REQUIRE(next);
        queue->first = next->next;
        next->run(next->data);
        commands_run += next->run != reach_event;
        queue->finished++;
        free(next->data);
        free(next);
    }
    pthread_mutex_unlock(&lock);
}

// Counts a wait if there was work to wait for.
static void wait_until(stream *queue, long position) {
    pthread_mutex_lock(&lock);
    const long before = commands_run;
    run_until(queue, position);
    counts.waits += commands_run > before;
    pthread_mutex_unlock(&lock);
}

void double_enqueue(void *handle, void (*run)(void *data), void *data) {
    stream *queue = handle;
    command *added = malloc(sizeof *added);
    REQUIRE(added && queue >= streams && queue < streams + stream_count);
    *added = (command){nullptr, run, data};
    pthread_mutex_lock(&lock);
    *(queue->first ? &queue->last->next : &queue->first) = added;
    queue->last = added;
    queue->queued++;
    pthread_mutex_unlock(&lock);
}

static void *copy_of(const void *data, size_t bytes) {
    void *copy = malloc(bytes);
    REQUIRE(copy);
    return memcpy(copy, data, bytes);
}

void *double_stream(int device) {
    pthread_mutex_lock(&lock);
    REQUIRE(stream_count < MOST_STREAMS);
    stream *made = &streams[stream_count++];
    pthread_mutex_unlock(&lock);
    made->device = device;
    return made;
}

int double_create_stream(void **made, unsigned flags) {
    MAY_FAIL()
    REQUIRE(current >= 0 && flags == STREAM_NON_BLOCKING);
    *made = double_stream(current);
    return 0;
}

int double_synchronize(void *handle) {
    stream *queue = handle;
    wait_until(queue, queue->queued);
    MAY_FAIL()
    return 0;
}

void *double_event(int device) {
    return copy_of(&(event){device, nullptr, 0}, sizeof(event));
}

int double_record_event(void *handle, void *queue) {
    event *mark = handle;
    MAY_FAIL()
    REQUIRE(mark->device == ((stream *)queue)->device);
    *mark = (event){mark->device, queue, ((stream *)queue)->queued};
    return 0;
}

static void reach_event(void *data) {
    run_until(((event *)data)->source, ((event *)data)->position);
}

int double_wait_event(void *queue, void *mark, unsigned flags) {
    MAY_FAIL()
    REQUIRE(flags == 0);
    if (!getenv("DOUBLE_UNORDERED")) {
        double_enqueue(queue, reach_event, copy_of(mark, sizeof(event)));
    }
    return 0;
}

void double_wait_for_event(void *handle) {
    const event *mark = handle;
    wait_until(mark->source, mark->position);
}

// ---- Memory ----

static const block *block_with(uintptr_t address, size_t bytes) {
    for (const block *found = blocks; found < blocks + counts.live_allocations; found++) {
        if (address >= found->start && address + bytes <= found->start + found->bytes) {
            return found;
        }
    }
    return nullptr;
}

static uintptr_t add_block(int device, size_t bytes) {
    const char *limit = getenv("DOUBLE_MEMORY");
    void *memory = nullptr;
    if ((limit && device != PINNED && device_bytes + bytes > strtoull(limit, nullptr, 10) << 20) ||
        posix_memalign(&memory, 256, bytes)) {
        return 0;
    }
    const uintptr_t start = (uintptr_t)memset(memory, 0xFF, bytes) | (uintptr_t)(device != PINNED) << 62;
    pthread_mutex_lock(&lock);
    REQUIRE(bytes > 0 && counts.live_allocations < MOST_BLOCKS);
    blocks[counts.live_allocations++] = (block){start, bytes, device, memory};
    counts.allocations++;
    device_bytes += device == PINNED ? 0 : bytes;
    pthread_mutex_unlock(&lock);
    return start;
}

uintptr_t double_memory(int device, size_t bytes) {
    return add_block(device, bytes);
}

void *double_pinned(size_t bytes) {
    return double_readable(add_block(PINNED, bytes));
}

// Without waiting, so that a command which still needs the memory finds it gone.
void double_free(uintptr_t memory) {
    pthread_mutex_lock(&lock);
    block *found = (block *)block_with(memory, 1);
    REQUIRE(found && found->start == memory);
    device_bytes -= found->device == PINNED ? 0 : found->bytes;
    free(found->memory);
    *found = blocks[--counts.live_allocations];
    pthread_mutex_unlock(&lock);
}

int double_allocate(uintptr_t *memory, size_t bytes) {
    MAY_FAIL()
    REQUIRE(current >= 0);
    return (*memory = add_block(current, bytes)) ? 0 : RUNTIME_OUT_OF_MEMORY;
}

int double_allocate_pinned(void **data, size_t bytes, unsigned flags) {
    MAY_FAIL()
    REQUIRE(current >= 0 && flags == 0);
    return (*data = double_pinned(bytes)) ? 0 : RUNTIME_OUT_OF_MEMORY;
}

int double_release(uintptr_t memory) {
    double_free(memory);
    return 0;
}

int double_release_pinned(void *data) {
    return double_release((uintptr_t)data);
}

typedef struct {
    uintptr_t to;
    uintptr_t from; // 0 fills
    size_t bytes;
    unsigned char value;
} transfer;

static bool is_valid(uintptr_t address, size_t bytes) {
    return address >> 62 == 0 || block_with(address, bytes);
}

static void run_transfer(void *data) {
    const transfer *move = data;
    REQUIRE(is_valid(move->to, move->bytes) && is_valid(move->from, move->bytes));
    if (move->from) {
        memcpy(double_readable(move->to), double_readable(move->from), move->bytes);
    } else {
        memset(double_readable(move->to), move->value, move->bytes);
    }
}

// A copy with memory that is not pinned makes the CPU wait.
static int queue_transfer(transfer move, void *queue) {
    ((stream *)queue)->copies++;
    counts.bus_bytes += move.from && (move.from ^ move.to) >> 62 ? (long)move.bytes : 0;
    double_enqueue(queue, run_transfer, copy_of(&move, sizeof move));
    pthread_mutex_lock(&lock);
    const bool blocks_cpu = !block_with(move.to, move.bytes) || (move.from && !block_with(move.from, move.bytes));
    pthread_mutex_unlock(&lock);
    return blocks_cpu ? double_synchronize(queue) : 0;
}

int double_upload(uintptr_t to, const void *from, size_t bytes, void *queue) {
    MAY_FAIL()
    return queue_transfer((transfer){to, (uintptr_t)from, bytes, 0}, queue);
}

int double_download(void *to, uintptr_t from, size_t bytes, void *queue) {
    MAY_FAIL()
    return queue_transfer((transfer){(uintptr_t)to, from, bytes, 0}, queue);
}

int double_copy(uintptr_t to, uintptr_t from, size_t bytes, void *queue) {
    MAY_FAIL()
    return queue_transfer((transfer){to, from, bytes, 0}, queue);
}

int double_fill(uintptr_t to, unsigned char value, size_t bytes, void *queue) {
    MAY_FAIL()
    return queue_transfer((transfer){to, 0, bytes, value}, queue);
}

// ---- Kernels ----

#define KERNEL_NAME(name) "tq_kernel_" #name,
static const char *const kernel_names[DOUBLE_DEVICES][TQ_KERNELS] = {{TQ_GPU_KERNELS(KERNEL_NAME)},
                                                                     {TQ_GPU_KERNELS(KERNEL_NAME)}};
static const char IMAGE[IMAGE_BYTES] = "\177ELF";

typedef struct {
    tq_kernel kernel;
    int device;
    unsigned groups;
    unsigned threads;
    unsigned local_bytes;
    uintptr_t buffers[TQ_BUFFERS];
    tq_gpu_arguments arguments;
} kernel_launch;

int double_load_module(void **module, const void *image) {
    MAY_FAIL()
    REQUIRE(!getenv("DOUBLE_CRASH"));
    REQUIRE(current >= 0 && (strcmp(image, IMAGE) == 0 || strstr(image, ".entry tq_kernel_write")));
    *module = (void *)kernel_names[current];
    return 0;
}

int double_get_function(void **function, void *module, const char *name) {
    const char **names = module;
    int kernel = 0;
    while (kernel < TQ_KERNELS && strcmp(names[kernel], name) != 0) {
        kernel++;
    }
    REQUIRE(kernel < TQ_KERNELS);
    *function = (void *)(names + kernel);
    return 0;
}

// As on sm_86, which keeps 1 KiB of its local memory for each group.
int double_count_residents(int *groups, void *function, int threads, size_t local_bytes) {
    REQUIRE(function && threads > 0 && current >= 0);
    *groups = (int)TQ_MIN((100 << 10) / (local_bytes + 1024), 4);
    return 0;
}

static void run_kernel(void *data) {
    const kernel_launch *work = data;
    const char *wrong = getenv("DOUBLE_WRONG");
    uint8_t *buffers[TQ_BUFFERS];
    for (int i = 0; i < TQ_BUFFERS; i++) {
        const block *found = block_with(work->buffers[i], 1);
        REQUIRE(found && found->device == work->device);
        buffers[i] = double_readable(work->buffers[i]);
    }
    if (!wrong || strcmp(kernel_names[0][work->kernel] + strlen("tq_kernel_"), wrong) != 0) {
        double_run_kernel(work->kernel, work->groups, work->threads, work->local_bytes, buffers, &work->arguments);
    }
}

int double_launch(void *function, unsigned groups, unsigned groups_y, unsigned groups_z, unsigned threads,
                  unsigned threads_y, unsigned threads_z, unsigned local_bytes, void *queue, void **parameters,
                  void **extra) {
    MAY_FAIL()
    const int number = (int)(((uintptr_t)function - (uintptr_t)kernel_names) / sizeof(char *));
    kernel_launch work = {(tq_kernel)(number % TQ_KERNELS),
                          number / TQ_KERNELS,
                          groups,
                          threads,
                          local_bytes,
                          .arguments = *(const tq_gpu_arguments *)parameters[TQ_BUFFERS]};
    REQUIRE(work.device == current && ((stream *)queue)->device == current && !extra);
    REQUIRE(groups > 0 && groups <= INT32_MAX && threads > 0 && threads <= 1024 && local_bytes <= 48 << 10);
    REQUIRE(groups_y * groups_z * threads_y * threads_z == 1);
    for (int i = 0; i < TQ_BUFFERS; i++) {
        work.buffers[i] = *(const uintptr_t *)parameters[i];
    }
    counts.launches++;
    double_enqueue(queue, run_kernel, copy_of(&work, sizeof work));
    return 0;
}

// ---- Devices ----

int double_init(unsigned flags) {
    MAY_FAIL()
    REQUIRE(flags == 0);
    initialised = true;
    return 0;
}

int double_get_version(int *version) {
    *version = 12000;
    return 0;
}

int double_count_devices(int *count) {
    REQUIRE(initialised);
    *count = DOUBLE_DEVICES;
    return 0;
}

int double_get_device(int *device, int number) {
    *device = number;
    return 0;
}

int double_get_name(char *name, int size, int device) {
    return snprintf(name, (size_t)size, "Double %d", device) < 0;
}

int double_get_address(char *address, int size, int device) {
    return snprintf(address, (size_t)size, "0000:%02X:00.0", 0x0A + device) < 0;
}

int double_get_attribute(int *value, int attribute, int device) {
    REQUIRE(device >= 0 && device < DOUBLE_DEVICES);
    *value = attribute == CUDA_MINOR ? 9 : 8;
    return 0;
}

#ifdef DOUBLE_OF_HIP
#define THEIR_NAME(cuda, hip) hip

static int double_get_current(int *device) {
    *device = current;
    return 0;
}

static int double_set_current(int device) {
    current = device;
    return 0;
}

static int double_take_last_error(void) {
    const int error = last_error;
    last_error = 0;
    return error;
}
#else
#define THEIR_NAME(cuda, hip) cuda

static int contexts[DOUBLE_DEVICES];

static int double_retain_context(void **context, int device) {
    MAY_FAIL()
    *context = &contexts[device];
    return 0;
}

static int double_push_context(void *context) {
    REQUIRE(current < 0);
    current = (int)((int *)context - contexts);
    return 0;
}

static int double_pop_context(void **context) {
    REQUIRE(current >= 0);
    *context = &contexts[current];
    current = -1;
    return 0;
}
#endif

// ---- HIP's compiler ----

#ifdef DOUBLE_OF_HIP
static int double_create_program(void **program, const char *source, const char *name, int count, const char **headers,
                                 const char **header_names) {
    REQUIRE(strstr(source, "TQ_DEFINE_ENTRY") && name && count == 0 && !headers && !header_names);
    *program = copy_of(IMAGE, sizeof IMAGE);
    return 0;
}

static int double_compile(void *program, int count, const char **options) {
    if (is_made_to_fail(__func__)) {
        return LAUNCH_FAILED;
    }
    REQUIRE(program && count > 0 && options[count - 1][0] == '-');
    counts.compilations++;
    return 0;
}

static int double_get_code_size(void *program, size_t *bytes) {
    *bytes = strlen(program) + 1;
    return 0;
}

static int double_get_code(void *program, char *code) {
    memcpy(code, program, IMAGE_BYTES);
    return 0;
}

static int double_get_log_size(void *program, size_t *bytes) {
    return double_get_code_size(program, bytes);
}

static int double_get_log(void *, char *log) {
    return snprintf(log, IMAGE_BYTES, "oops") < 0;
}

static int double_destroy_program(void **program) {
    free(*program);
    return 0;
}
#endif

#define ALIAS(ours, cuda, hip, ...)                                                                                    \
    TQ_EXPORT __attribute__((alias("double_" #ours))) int THEIR_NAME(cuda, hip)(__VA_ARGS__);
RUNTIME_CALLS(ALIAS)
#ifdef DOUBLE_OF_HIP
HIPRTC_CALLS(ALIAS)
HIP_ONLY_CALLS(ALIAS)
#else
CUDA_ONLY_CALLS(ALIAS)
#endif
