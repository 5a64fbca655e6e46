// The drivers for CUDA and HIP. They use the device's primary context, as llama.cpp does, so its addresses and events
// are valid here.
#include "gpu/cuda_api.h"
#include "gpu/kernel_cache.h"
#include "gpu/open.h"

#include <stdio.h>
#include <stdlib.h>

// A group may have this much local memory on every device without asking for more.
enum { LOCAL_BYTES = 48 << 10 };

#define DECLARE(ours, cuda, hip, ...) int (*ours)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)

typedef struct {
    RUNTIME_CALLS(DECLARE)
    COMPILER_CALLS(DECLARE)
    CUDA_ONLY_CALLS(DECLARE)
    HIP_ONLY_CALLS(DECLARE)
    bool is_hip;
    int device;
    int device_before;
    void *context;
    void *stream;
    char *code;
    void *kernels[TQ_KERNELS];
} runtime;

static const char *const library_names[2][2] = {
    {TQ_BY_SYSTEM("libcuda.so.1", "libcuda.dylib", "nvcuda.dll"),
     TQ_BY_SYSTEM("libnvrtc.so.13 libnvrtc.so.12 libnvrtc.so.11.2 /usr/local/cuda/lib64/libnvrtc.so", "libnvrtc.dylib",
                  "nvrtc64_130_0.dll nvrtc64_120_0.dll nvrtc64_112_0.dll")},
    {TQ_BY_SYSTEM("libamdhip64.so.7 libamdhip64.so.6 libamdhip64.so.5 /opt/rocm/lib/libamdhip64.so",
                  "libamdhip64.dylib", "amdhip64_7.dll amdhip64_6.dll"),
     TQ_BY_SYSTEM("libhiprtc.so.7 libhiprtc.so.6 libhiprtc.so.5 /opt/rocm/lib/libhiprtc.so", "libhiprtc.dylib",
                  "hiprtc0700.dll hiprtc0604.dll hiprtc0602.dll hiprtc0601.dll")},
};

#define STATE ((runtime *)gpu->state)
#define CALL(name, ...) check(gpu, #name, STATE->name(__VA_ARGS__))

static bool check(tq_gpu *gpu, const char *name, int error) {
    if (error != 0) {
        tq_gpu_fail(gpu, "%s gave error %d in our call %s", STATE->is_hip ? "HIP" : "CUDA", error, name);
    }
    return error == 0;
}

// One that the host has loaded comes first: another version would not know the host's memory and events.
static void *open_first(tq_gpu *gpu, const char *names) {
    void *library = nullptr;
    for (int loaded_only = 1; loaded_only >= 0; loaded_only--) {
        for (const char *next = names; !library && *next; next += strspn(next, " ")) {
            char name[TQ_GPU_TEXT];
            next += snprintf(name, sizeof name, "%.*s", (int)strcspn(next, " "), next);
            library = loaded_only ? tq_library_loaded(name) : tq_library_open(name);
        }
    }
    if (!library) {
        tq_gpu_fail(gpu, "%.*s is not installed, or not on the library path", (int)strcspn(names, " "), names);
    }
    return library;
}

static void find(tq_gpu *gpu, void *library, const char *name, void *slot) {
    void *symbol = library ? tq_library_symbol(library, name) : nullptr;
    memcpy(slot, &symbol, sizeof symbol);
    if (!symbol) {
        tq_gpu_fail(gpu, "the GPU's runtime is too old: it lacks %s", name);
    }
}

#define LOAD(ours, cuda, hip, ...) find(gpu, library, (const char *[]){#cuda, #hip}[STATE->is_hip], &STATE->ours);

static void load(tq_gpu *gpu) {
    void *library = open_first(gpu, library_names[STATE->is_hip][0]);
    RUNTIME_CALLS(LOAD)
    if (STATE->is_hip) {
        HIP_ONLY_CALLS(LOAD)
    } else {
        CUDA_ONLY_CALLS(LOAD)
    }
    library = gpu->failed ? nullptr : open_first(gpu, library_names[STATE->is_hip][1]);
    COMPILER_CALLS(LOAD)
}

static bool pick_device(tq_gpu *gpu, const char *place) {
    int count = 0;
    if (!CALL(init, 0) || !CALL(count_devices, &count)) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        char address[48] = "";
        if (CALL(get_device, &STATE->device, i) &&
            CALL(get_name, gpu->description, sizeof gpu->description, STATE->device) &&
            CALL(get_address, address, sizeof address, STATE->device) &&
            tq_gpu_place_names(place, i, address, gpu->description)) {
            return true;
        }
    }
    tq_gpu_fail(gpu, "%s has no device%s%s", gpu->driver->name, *place ? " at " : "", place);
    return false;
}

static void enter(tq_gpu *gpu) {
    if (STATE->is_hip) {
        CALL(get_current, &STATE->device_before);
        CALL(set_current, STATE->device);
    } else {
        CALL(push_context, STATE->context);
    }
}

static void leave(tq_gpu *gpu) {
    void *ours = nullptr;
    if (STATE->is_hip) {
        CALL(set_current, STATE->device_before);
    } else {
        CALL(pop_context, &ours);
    }
}

// Machine code for this very device, so the driver may be older than the compiler. HIP's default is that device.
static tq_machine_code compile(tq_gpu *gpu, const char *target) {
    const runtime *calls = gpu->state;
    // NVRTC takes no host functions, not even the declarations in the headers that we share with the CPU.
    const char *options[] = {"-std=c++17", calls->is_hip ? "-O3" : target, "--device-as-default-execution-space"};
    void *program = nullptr;
    tq_machine_code code = {};
    if (!CALL(create_program, &program, tq_kernel_source, "turboquant.cu", 0, nullptr, nullptr)) {
        return code;
    }
    const bool compiled = calls->compile(program, calls->is_hip ? 2 : 3, options) == 0;
    if (check(gpu, "compile", (compiled ? calls->get_code_size : calls->get_log_size)(program, &code.bytes))) {
        code.data = calloc(code.bytes + 1, 1);
    }
    if (!code.data || (compiled ? calls->get_code : calls->get_log)(program, code.data) != 0 || !compiled) {
        tq_gpu_fail(gpu, "the kernels do not compile for %s: %s", gpu->description,
                    code.data && !compiled ? code.data : "");
    }
    calls->destroy_program(&program);
    return code;
}

static void load_kernels(tq_gpu *gpu) {
    int numbers[4] = {};
    char target[64];
    char key[2 * TQ_GPU_TEXT];
    if (!STATE->is_hip) {
        CALL(get_attribute, &numbers[0], CUDA_MAJOR, STATE->device);
        CALL(get_attribute, &numbers[1], CUDA_MINOR, STATE->device);
    }
    CALL(compiler_version, &numbers[2], &numbers[3]);
    snprintf(target, sizeof target, "--gpu-architecture=sm_%d%d", numbers[0], numbers[1]);
    snprintf(key, sizeof key, "%s %s %d.%d", gpu->description, target, numbers[2], numbers[3]);
    tq_machine_code code = tq_kernel_cache_read(key);
    void *module = nullptr;
    if (!code.data || STATE->load_module(&module, code.data) != 0) {
        free(code.data);
        code = compile(gpu, target);
        if (!gpu->failed && CALL(load_module, &module, code.data)) {
            tq_kernel_cache_write(key, code);
        }
    }
    STATE->code = code.data; // a runtime may read it when a kernel is first used
    for (int i = 0; i < TQ_KERNELS && !gpu->failed; i++) {
        CALL(get_function, &STATE->kernels[i], module, tq_kernel_names[i]);
    }
}

static void open_device(tq_gpu *gpu, const char *place) {
    gpu->state = calloc(1, sizeof(runtime));
    if (!gpu->state) {
        tq_gpu_fail(gpu, "%s", tq_status_text(TQ_ERROR_MEMORY));
        return;
    }
    STATE->is_hip = gpu->driver == &tq_driver_hip;
    load(gpu);
    if (gpu->failed || !pick_device(gpu, place) ||
        !(STATE->is_hip || CALL(retain_context, &STATE->context, STATE->device))) {
        return;
    }
    gpu->local_bytes = LOCAL_BYTES;
    enter(gpu);
    if (CALL(get_attribute, &gpu->compute_units, STATE->is_hip ? HIP_UNITS : CUDA_UNITS, STATE->device) &&
        CALL(create_stream, &STATE->stream, STREAM_NON_BLOCKING)) {
        load_kernels(gpu);
    }
    leave(gpu);
}

// HIP keeps an error for the thread's next hipGetLastError, and llama.cpp would abort on ours.
static bool allocated(tq_gpu *gpu, int error) {
    if (error != 0 && STATE->is_hip) {
        STATE->take_last_error();
    }
    return error != RUNTIME_OUT_OF_MEMORY && check(gpu, "allocate", error);
}

static tq_gpu_memory allocate(tq_gpu *gpu, size_t bytes) {
    tq_gpu_memory memory = 0;
    return allocated(gpu, STATE->allocate(&memory, bytes)) ? memory : 0;
}

static void release(tq_gpu *gpu, tq_gpu_memory memory) {
    CALL(release, memory);
}

static void *allocate_pinned(tq_gpu *gpu, size_t bytes) {
    void *data = nullptr;
    return allocated(gpu, STATE->allocate_pinned(&data, bytes, 0)) ? data : nullptr;
}

static void release_pinned(tq_gpu *gpu, void *data) {
    CALL(release_pinned, data);
}

static void upload(tq_gpu *gpu, tq_gpu_place to, const void *from, size_t bytes) {
    CALL(upload, to.memory + to.offset, from, bytes, STATE->stream);
}

static void download(tq_gpu *gpu, void *to, tq_gpu_place from, size_t bytes) {
    CALL(download, to, from.memory + from.offset, bytes, STATE->stream);
}

static void copy(tq_gpu *gpu, tq_gpu_place to, tq_gpu_place from, size_t bytes) {
    CALL(copy, to.memory + to.offset, from.memory + from.offset, bytes, STATE->stream);
}

static void zero(tq_gpu *gpu, tq_gpu_place to, size_t bytes) {
    CALL(fill, to.memory + to.offset, 0, bytes, STATE->stream);
}

static void launch(tq_gpu *gpu, const tq_gpu_launch *work) {
    void *parameters[TQ_BUFFERS + 1] = {[TQ_BUFFERS] = (void *)&work->arguments};
    for (int i = 0; i < TQ_BUFFERS; i++) {
        parameters[i] = (void *)&work->buffers[i];
    }
    CALL(launch, STATE->kernels[work->kernel], (unsigned)work->groups, 1, 1, (unsigned)gpu->group_size, 1, 1,
         (unsigned)work->local_words * 4, STATE->stream, parameters, nullptr);
}

static void wait_for_stream(tq_gpu *gpu) {
    CALL(synchronize, STATE->stream);
}

static void follow_event(tq_gpu *gpu, void *event) {
    CALL(wait_event, STATE->stream, event, 0);
}

static void record_event(tq_gpu *gpu, void *event) {
    CALL(record_event, event, STATE->stream);
}

#define DRIVER(its_name)                                                                                               \
    {its_name, open_device, enter, leave, allocate, release,         allocate_pinned, release_pinned,                  \
     upload,   download,    copy,  zero,  launch,   wait_for_stream, follow_event,    record_event}

const tq_driver tq_driver_cuda = DRIVER("cuda");
const tq_driver tq_driver_hip = DRIVER("hip");
