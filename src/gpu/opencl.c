// The driver for OpenCL 1.2.
#include "gpu/open.h"
#include "gpu/opencl_api.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_PLATFORMS = 16, MOST_DEVICES = 64, LOG_BYTES = 1 << 20, MOST_LOCAL_BYTES = 48 << 10 };

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)

typedef struct {
    OPENCL_CALLS(DECLARE)
    cl_device device;
    cl_owner context;
    cl_queue queue;
    cl_function kernels[TQ_KERNELS];
} opencl;

static bool check(tq_gpu *gpu, const char *name, int32_t error) {
    if (error != 0) {
        tq_gpu_fail(gpu, "%s gave OpenCL error %d", name, (int)error);
    }
    return error == 0;
}

#define STATE ((opencl *)gpu->state)
#define CALL(name, ...) check(gpu, #name, STATE->name(__VA_ARGS__))

static bool load(tq_gpu *gpu) {
    const char *name =
        TQ_BY_SYSTEM("libOpenCL.so.1", "/System/Library/Frameworks/OpenCL.framework/OpenCL", "OpenCL.dll");
    void *library = tq_library_open(name);
    bool whole = library && (gpu->state = calloc(1, sizeof(opencl)));
#define LOAD(result, call, ...) whole = whole && (*(void **)&STATE->call = tq_library_symbol(library, #call));
    OPENCL_CALLS(LOAD)
    if (!whole) {
        tq_gpu_fail(gpu, "%s, of OpenCL 1.2 or later, is not installed", name);
    }
    return whole;
}

// Empty if the device does not tell.
static void find_address(const opencl *cl, cl_device device, char *address, size_t size) {
    uint32_t pci[4];
    uint8_t topology[24]; // a kind, of which 1 is PCI, and at the end the bus, device and function
    *address = '\0';
    if (cl->clGetDeviceInfo(device, OPENCL_PCI_INFO, sizeof pci, pci, nullptr) == 0) {
        snprintf(address, size, "%04x:%02x:%02x.%x", pci[0], pci[1], pci[2], pci[3]);
    } else if (cl->clGetDeviceInfo(device, OPENCL_AMD_TOPOLOGY, sizeof topology, topology, nullptr) == 0 &&
               topology[0] == 1) {
        snprintf(address, size, "0000:%02x:%02x.%x", topology[21], topology[22], topology[23]);
    }
}

// GPUs are numbered before processors.
static uint32_t list_devices(const opencl *cl, cl_device devices[MOST_DEVICES]) {
    cl_platform platforms[MOST_PLATFORMS];
    uint32_t platform_count = 0;
    uint32_t count = 0;
    if (cl->clGetPlatformIDs(MOST_PLATFORMS, platforms, &platform_count) != 0) {
        return 0;
    }
    for (int pass = 0; pass < 2; pass++) {
        for (uint32_t i = 0, found = 0; i < TQ_MIN(platform_count, (uint32_t)MOST_PLATFORMS) && count < MOST_DEVICES;
             i++) {
            if (cl->clGetDeviceIDs(platforms[i], pass ? OPENCL_TYPE_CPU : OPENCL_TYPE_GPU, MOST_DEVICES - count,
                                   devices + count, &found) == 0) {
                count = TQ_MIN(count + found, (uint32_t)MOST_DEVICES);
            }
        }
    }
    return count;
}

static bool pick_device(tq_gpu *gpu, const char *place) {
    opencl *cl = gpu->state;
    cl_device devices[MOST_DEVICES];
    const uint32_t count = list_devices(cl, devices);
    for (uint32_t i = 0; i < count; i++) {
        char address[48];
        find_address(cl, devices[i], address, sizeof address);
        cl->clGetDeviceInfo(devices[i], OPENCL_NAME, sizeof gpu->description, gpu->description, nullptr);
        if (tq_gpu_place_names(place, (int)i, address, gpu->description)) {
            cl->device = devices[i];
            uint64_t type = 0;
            cl->clGetDeviceInfo(devices[i], OPENCL_TYPE, sizeof type, &type, nullptr);
            gpu->is_processor = type & OPENCL_TYPE_CPU; // a simulator is of every type
            return true;
        }
    }
    tq_gpu_fail(gpu, "OpenCL has no device%s%s; install the GPU maker's OpenCL driver", *place ? " at " : "", place);
    return false;
}

static cl_code build(tq_gpu *gpu) {
    const opencl *cl = gpu->state;
    const char *source = tq_kernel_source;
    const char *options = gpu->is_processor ? "-cl-std=CL1.2 -w -DTQ_NO_SKIPPED_BARRIERS" : "-cl-std=CL1.2 -w";
    int32_t error = 0;
    cl_code program = cl->clCreateProgramWithSource(cl->context, 1, &source, nullptr, &error);
    if (!check(gpu, "clCreateProgramWithSource", error)) {
        return nullptr;
    }
    if (cl->clBuildProgram(program, 1, &cl->device, options, nullptr, nullptr) == 0) {
        return program;
    }
    char *log = calloc(LOG_BYTES, 1);
    if (log) {
        cl->clGetProgramBuildInfo(program, cl->device, OPENCL_BUILD_LOG, LOG_BYTES - 1, log, nullptr);
    }
    tq_gpu_fail(gpu, "the kernels do not compile for %s: %s", gpu->description, log ? log : "");
    free(log);
    return nullptr;
}

static void open_device(tq_gpu *gpu, const char *place) {
    if (!load(gpu) || !pick_device(gpu, place)) {
        return;
    }
    opencl *cl = gpu->state;
    uint32_t units = 1;
    uint64_t local_bytes = 0;
    int32_t error = 0;
    CALL(clGetDeviceInfo, cl->device, OPENCL_UNITS, sizeof units, &units, nullptr);
    CALL(clGetDeviceInfo, cl->device, OPENCL_LOCAL_BYTES, sizeof local_bytes, &local_bytes, nullptr);
    gpu->compute_units = (int)units;
    gpu->local_bytes = TQ_MIN(local_bytes, (uint64_t)MOST_LOCAL_BYTES);
    cl->context = cl->clCreateContext(nullptr, 1, &cl->device, nullptr, nullptr, &error);
    cl->queue =
        check(gpu, "clCreateContext", error) ? cl->clCreateCommandQueue(cl->context, cl->device, 0, &error) : nullptr;
    cl_code program = check(gpu, "clCreateCommandQueue", error) ? build(gpu) : nullptr;
    for (int i = 0; program && i < TQ_KERNELS && !gpu->failed; i++) {
        size_t largest = 0;
        uint64_t own_bytes = 0;
        cl->kernels[i] = cl->clCreateKernel(program, tq_kernel_names[i], &error);
        if (check(gpu, "clCreateKernel", error) &&
            CALL(clGetKernelWorkGroupInfo, cl->kernels[i], cl->device, OPENCL_KERNEL_GROUP, sizeof largest, &largest,
                 nullptr) &&
            CALL(clGetKernelWorkGroupInfo, cl->kernels[i], cl->device, OPENCL_KERNEL_LOCAL_BYTES, sizeof own_bytes,
                 &own_bytes, nullptr)) {
            gpu->group_size = (int)TQ_MIN((size_t)gpu->group_size, largest);
            gpu->local_bytes = TQ_MIN(gpu->local_bytes, local_bytes - TQ_CEIL_DIV(own_bytes, 16) * 16);
        }
    }
}

static void enter(tq_gpu *) {
}

// A queue may hold its commands back until it is flushed.
static void leave(tq_gpu *gpu) {
    CALL(clFlush, STATE->queue);
}

static cl_buffer buffer_of(tq_gpu_memory memory) {
    return (cl_buffer)memory; // NOLINT(performance-no-int-to-ptr)
}

static tq_gpu_memory allocate(tq_gpu *gpu, size_t bytes) {
    return (tq_gpu_memory)STATE->clCreateBuffer(STATE->context, OPENCL_READ_WRITE, bytes, nullptr, nullptr);
}

static void release(tq_gpu *gpu, tq_gpu_memory memory) {
    CALL(clReleaseMemObject, buffer_of(memory));
}

static void *allocate_pinned(tq_gpu *, size_t bytes) {
    return malloc(bytes);
}

static void release_pinned(tq_gpu *, void *data) {
    free(data);
}

static void upload(tq_gpu *gpu, tq_gpu_place to, const void *from, size_t bytes) {
    CALL(clEnqueueWriteBuffer, STATE->queue, buffer_of(to.memory), false, to.offset, bytes, from, 0, nullptr, nullptr);
}

static void download(tq_gpu *gpu, void *to, tq_gpu_place from, size_t bytes) {
    CALL(clEnqueueReadBuffer, STATE->queue, buffer_of(from.memory), false, from.offset, bytes, to, 0, nullptr, nullptr);
}

static void copy(tq_gpu *gpu, tq_gpu_place to, tq_gpu_place from, size_t bytes) {
    CALL(clEnqueueCopyBuffer, STATE->queue, buffer_of(from.memory), buffer_of(to.memory), from.offset, to.offset, bytes,
         0, nullptr, nullptr);
}

static void zero(tq_gpu *gpu, tq_gpu_place to, size_t bytes) {
    static const uint32_t nothing = 0;
    const size_t unit = (to.offset | bytes) % sizeof nothing ? 1 : sizeof nothing;
    CALL(clEnqueueFillBuffer, STATE->queue, buffer_of(to.memory), &nothing, unit, to.offset, bytes, 0, nullptr,
         nullptr);
}

static void launch(tq_gpu *gpu, const tq_gpu_launch *work) {
    cl_function kernel = STATE->kernels[work->kernel];
    const size_t group = (size_t)gpu->group_size;
    const size_t threads = work->groups * group;
    for (uint32_t i = 0; i < TQ_BUFFERS; i++) {
        CALL(clSetKernelArg, kernel, i, sizeof work->buffers[i], &work->buffers[i]);
    }
    CALL(clSetKernelArg, kernel, TQ_BUFFERS, sizeof work->arguments, &work->arguments);
    CALL(clSetKernelArg, kernel, TQ_BUFFERS + 1, TQ_CEIL_DIV(work->local_words, 4) * 16, nullptr);
    if (!gpu->failed) {
        CALL(clEnqueueNDRangeKernel, STATE->queue, kernel, 1, nullptr, &threads, &group, 0, nullptr, nullptr);
    }
}

static void wait_for_queue(tq_gpu *gpu) {
    CALL(clFinish, STATE->queue);
}

const tq_driver tq_driver_opencl = {
    .name = "opencl",
    .open = open_device,
    .enter = enter,
    .leave = leave,
    .allocate = allocate,
    .release = release,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .upload = upload,
    .download = download,
    .copy = copy,
    .zero = zero,
    .launch = launch,
    .wait = wait_for_queue,
};
