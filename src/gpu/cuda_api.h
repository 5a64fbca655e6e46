// The calls that we use of CUDA's driver API and of HIP, which mirrors it, and of HIP's run-time compiler. All return
// 0 on success. tests/gpu/api_check.cpp compares them with the makers' headers.
#pragma once

#include <stddef.h>
#include <stdint.h>

// Our name, CUDA's, HIP's, and the parameters.
#define RUNTIME_CALLS(X)                                                                                               \
    X(init, cuInit, hipInit, unsigned)                                                                                 \
    X(get_version, cuDriverGetVersion, hipDriverGetVersion, int *)                                                     \
    X(count_devices, cuDeviceGetCount, hipGetDeviceCount, int *)                                                       \
    X(get_device, cuDeviceGet, hipDeviceGet, int *, int)                                                               \
    X(get_name, cuDeviceGetName, hipDeviceGetName, char *, int, int)                                                   \
    X(get_address, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, char *, int, int)                                        \
    X(get_attribute, cuDeviceGetAttribute, hipDeviceGetAttribute, int *, int, int)                                     \
    X(create_stream, cuStreamCreate, hipStreamCreateWithFlags, void **, unsigned)                                      \
    X(synchronize, cuStreamSynchronize, hipStreamSynchronize, void *)                                                  \
    X(wait_event, cuStreamWaitEvent, hipStreamWaitEvent, void *, void *, unsigned)                                     \
    X(record_event, cuEventRecord, hipEventRecord, void *, void *)                                                     \
    X(allocate, cuMemAlloc_v2, hipMalloc, uintptr_t *, size_t)                                                         \
    X(release, cuMemFree_v2, hipFree, uintptr_t)                                                                       \
    X(allocate_pinned, cuMemHostAlloc, hipHostMalloc, void **, size_t, unsigned)                                       \
    X(release_pinned, cuMemFreeHost, hipHostFree, void *)                                                              \
    X(upload, cuMemcpyHtoDAsync_v2, hipMemcpyHtoDAsync, uintptr_t, const void *, size_t, void *)                       \
    X(download, cuMemcpyDtoHAsync_v2, hipMemcpyDtoHAsync, void *, uintptr_t, size_t, void *)                           \
    X(copy, cuMemcpyDtoDAsync_v2, hipMemcpyDtoDAsync, uintptr_t, uintptr_t, size_t, void *)                            \
    X(fill, cuMemsetD8Async, hipMemsetD8Async, uintptr_t, unsigned char, size_t, void *)                               \
    X(load_module, cuModuleLoadData, hipModuleLoadData, void **, const void *)                                         \
    X(get_function, cuModuleGetFunction, hipModuleGetFunction, void **, void *, const char *)                          \
    X(count_residents, cuOccupancyMaxActiveBlocksPerMultiprocessor,                                                    \
      hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)                                  \
    X(launch, cuLaunchKernel, hipModuleLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned,         \
      unsigned, unsigned, void *, void **, void **)

// Each of the rest is in one runtime only, and is listed twice.
#define CUDA_ONLY_CALLS(X)                                                                                             \
    X(retain_context, cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, void **, int)                                \
    X(push_context, cuCtxPushCurrent_v2, cuCtxPushCurrent_v2, void *)                                                  \
    X(pop_context, cuCtxPopCurrent_v2, cuCtxPopCurrent_v2, void **)

#define HIP_ONLY_CALLS(X)                                                                                              \
    X(get_current, hipGetDevice, hipGetDevice, int *)                                                                  \
    X(set_current, hipSetDevice, hipSetDevice, int)                                                                    \
    X(take_last_error, hipGetLastError, hipGetLastError, void)

#define HIPRTC_CALLS(X)                                                                                                \
    X(create_program, hiprtcCreateProgram, hiprtcCreateProgram, void **, const char *, const char *, int,              \
      const char **, const char **)                                                                                    \
    X(compile, hiprtcCompileProgram, hiprtcCompileProgram, void *, int, const char **)                                 \
    X(get_log_size, hiprtcGetProgramLogSize, hiprtcGetProgramLogSize, void *, size_t *)                                \
    X(get_log, hiprtcGetProgramLog, hiprtcGetProgramLog, void *, char *)                                               \
    X(get_code_size, hiprtcGetCodeSize, hiprtcGetCodeSize, void *, size_t *)                                           \
    X(get_code, hiprtcGetCode, hiprtcGetCode, void *, char *)                                                          \
    X(destroy_program, hiprtcDestroyProgram, hiprtcDestroyProgram, void **)

#define DECLARE_CALL(ours, cuda, hip, ...) int (*ours)(__VA_ARGS__); // NOLINT(bugprone-macro-parentheses)

enum {
    RUNTIME_OUT_OF_MEMORY = 2,
    STREAM_NON_BLOCKING = 1,
    CUDA_PTX_TOO_NEW = 222,
    CUDA_UNITS = 16,
    CUDA_MAJOR = 75,
    CUDA_MINOR = 76,
    HIP_UNITS = 63,
};
