// The drivers for CUDA and HIP. They use the device's primary context, as llama.cpp does, so its addresses and events
// are valid here.
#include "gpu/cuda_api.h"
#include "gpu/hiprtc.h"
#include "gpu/open.h"

#include <stdio.h>
#include <stdlib.h>

// A group may have this much local memory on every device without asking for more.
enum { LOCAL_BYTES = 48 << 10 };
enum { OLDEST_ARCHITECTURE = 61 }; // that tools/make_ptx.py compiles for

typedef struct {
    RUNTIME_CALLS(DECLARE_CALL)
    CUDA_ONLY_CALLS(DECLARE_CALL)
    HIP_ONLY_CALLS(DECLARE_CALL)
    bool is_hip;
    int device;
    int device_before;
    char address[48];
    void *context;
    void *own_stream;
    void *stream; // in use
    char *code;
    void *kernels[TQ_KERNELS];
} runtime;

static const char CUDA_NAMES[] = TQ_BY_SYSTEM("libcuda.so.1", "libcuda.dylib", "nvcuda.dll");
static const char HIP_NAMES[] =
    TQ_BY_SYSTEM("libamdhip64.so.7 libamdhip64.so.6 libamdhip64.so.5 /opt/rocm/lib/libamdhip64.so", "libamdhip64.dylib",
                 "amdhip64_7.dll amdhip64_6.dll");

#define STATE ((runtime *)gpu->state)
#define CALL(name, ...) check(gpu, #name, STATE->name(__VA_ARGS__))

// HIP keeps an error for the thread's next hipGetLastError, and llama.cpp would abort on ours.
static bool succeeded(tq_gpu *gpu, int error) {
    if (error != 0 && STATE->is_hip) {
        STATE->take_last_error();
    }
    return error == 0;
}

static bool check(tq_gpu *gpu, const char *name, int error) {
    if (!succeeded(gpu, error)) {
        tq_gpu_fail(gpu, "%s gave error %d in our call %s", STATE->is_hip ? "HIP" : "CUDA", error, name);
    }
    return error == 0;
}

#define LOAD(ours, cuda, hip, ...)                                                                                     \
    tq_gpu_find_call(gpu, library, (const char *[]){#cuda, #hip}[STATE->is_hip], &STATE->ours);

static void load(tq_gpu *gpu) {
    void *library = tq_gpu_open_library(gpu, STATE->is_hip ? HIP_NAMES : CUDA_NAMES);
    RUNTIME_CALLS(LOAD)
    if (STATE->is_hip) {
        HIP_ONLY_CALLS(LOAD)
    } else {
        CUDA_ONLY_CALLS(LOAD)
    }
}

static bool pick_device(tq_gpu *gpu, const char *place) {
    int count = 0;
    if (!CALL(init, 0) || !CALL(get_version, &gpu->driver_version) || !CALL(count_devices, &count)) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        if (CALL(get_device, &STATE->device, i) &&
            CALL(get_name, gpu->description, sizeof gpu->description, STATE->device) &&
            CALL(get_address, STATE->address, sizeof STATE->address, STATE->device) &&
            tq_gpu_place_names(place, i, STATE->address, gpu->description)) {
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

// The driver compiles PTX for its device, and keeps the result.
static void *load_ptx(tq_gpu *gpu) {
    int major = 0;
    int minor = 0;
    void *module = nullptr;
    CALL(get_attribute, &major, CUDA_MAJOR, STATE->device);
    CALL(get_attribute, &minor, CUDA_MINOR, STATE->device);
    if (10 * major + minor < OLDEST_ARCHITECTURE) {
        tq_gpu_fail(gpu, "%s has compute capability %d.%d, and the kernels need 6.1", gpu->description, major, minor);
        return nullptr;
    }
    const int error = STATE->load_module(&module, tq_kernel_ptx);
    if (error == CUDA_PTX_TOO_NEW) {
        tq_gpu_fail(gpu, "NVIDIA's driver is too old: the kernels need one for CUDA 12");
    }
    check(gpu, "load_module", error);
    return module;
}

// Two GPUs of one machine may have the same name and different architectures, so the key has the address too.
static void *load_hip_code(tq_gpu *gpu) {
    char key[2 * TQ_GPU_TEXT];
    snprintf(key, sizeof key, "%s %s", gpu->description, STATE->address);
    tq_machine_code code = tq_kernel_cache_read(key);
    void *module = nullptr;
    if (!code.data || !succeeded(gpu, STATE->load_module(&module, code.data))) {
        free(code.data);
        code = tq_hiprtc_compile(gpu);
        if (!gpu->failed && CALL(load_module, &module, code.data)) {
            tq_kernel_cache_write(key, code);
        }
    }
    STATE->code = code.data; // the runtime may read it when a kernel is first used
    return module;
}

static void load_kernels(tq_gpu *gpu) {
    void *module = STATE->is_hip ? load_hip_code(gpu) : load_ptx(gpu);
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
        CALL(create_stream, &STATE->own_stream, STREAM_NON_BLOCKING)) {
        STATE->stream = STATE->own_stream;
        load_kernels(gpu);
    }
    leave(gpu);
}

// Running out of memory does not fail the GPU.
static bool allocated(tq_gpu *gpu, int error) {
    return error == RUNTIME_OUT_OF_MEMORY ? succeeded(gpu, error) : check(gpu, "allocate", error);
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

static void use_stream(tq_gpu *gpu, void *stream) {
    STATE->stream = stream ? stream : STATE->own_stream;
}

static int resident_groups(tq_gpu *gpu, tq_kernel kernel, size_t local_words) {
    int groups = 0;
    CALL(count_residents, &groups, STATE->kernels[kernel], gpu->group_size, local_words * 4);
    return groups;
}

#define DRIVER(its_name)                                                                                               \
    {its_name,        open_device,     enter,           leave,        allocate,     release,                           \
     allocate_pinned, release_pinned,  upload,          download,     copy,         zero,                              \
     launch,          wait_for_stream, resident_groups, follow_event, record_event, use_stream}

const tq_driver tq_driver_cuda = DRIVER("cuda");
const tq_driver tq_driver_hip = DRIVER("hip");
