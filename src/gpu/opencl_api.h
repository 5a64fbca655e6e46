// The calls of OpenCL 1.2 that we use. tests/gpu/api_check.c compares them with Khronos's header.
#pragma once

#include <stddef.h>
#include <stdint.h>

// The tags are those of that header, so that the types compare equal.
// NOLINTBEGIN(bugprone-reserved-identifier)
typedef struct _cl_platform_id *cl_platform;
typedef struct _cl_device_id *cl_device;
typedef struct _cl_context *cl_owner;
typedef struct _cl_command_queue *cl_queue;
typedef struct _cl_mem *cl_buffer;
typedef struct _cl_program *cl_code;
typedef struct _cl_kernel *cl_function;
typedef struct _cl_event *cl_mark; // NOLINTEND(bugprone-reserved-identifier)

#define CL_AFTER uint32_t, const cl_mark *, cl_mark *

#define OPENCL_CALLS(X)                                                                                                \
    X(int32_t, clGetPlatformIDs, uint32_t, cl_platform *, uint32_t *)                                                  \
    X(int32_t, clGetDeviceIDs, cl_platform, uint64_t, uint32_t, cl_device *, uint32_t *)                               \
    X(int32_t, clGetDeviceInfo, cl_device, uint32_t, size_t, void *, size_t *)                                         \
    X(cl_owner, clCreateContext, const intptr_t *, uint32_t, const cl_device *,                                        \
      void (*)(const char *, const void *, size_t, void *), void *, int32_t *)                                         \
    X(cl_queue, clCreateCommandQueue, cl_owner, cl_device, uint64_t, int32_t *)                                        \
    X(cl_code, clCreateProgramWithSource, cl_owner, uint32_t, const char **, const size_t *, int32_t *)                \
    X(int32_t, clBuildProgram, cl_code, uint32_t, const cl_device *, const char *, void (*)(cl_code, void *), void *)  \
    X(int32_t, clGetProgramBuildInfo, cl_code, cl_device, uint32_t, size_t, void *, size_t *)                          \
    X(cl_function, clCreateKernel, cl_code, const char *, int32_t *)                                                   \
    X(int32_t, clGetKernelWorkGroupInfo, cl_function, cl_device, uint32_t, size_t, void *, size_t *)                   \
    X(int32_t, clSetKernelArg, cl_function, uint32_t, size_t, const void *)                                            \
    X(cl_buffer, clCreateBuffer, cl_owner, uint64_t, size_t, void *, int32_t *)                                        \
    X(int32_t, clReleaseMemObject, cl_buffer)                                                                          \
    X(int32_t, clEnqueueWriteBuffer, cl_queue, cl_buffer, uint32_t, size_t, size_t, const void *, CL_AFTER)            \
    X(int32_t, clEnqueueReadBuffer, cl_queue, cl_buffer, uint32_t, size_t, size_t, void *, CL_AFTER)                   \
    X(int32_t, clEnqueueCopyBuffer, cl_queue, cl_buffer, cl_buffer, size_t, size_t, size_t, CL_AFTER)                  \
    X(int32_t, clEnqueueFillBuffer, cl_queue, cl_buffer, const void *, size_t, size_t, size_t, CL_AFTER)               \
    X(int32_t, clEnqueueNDRangeKernel, cl_queue, cl_function, uint32_t, const size_t *, const size_t *,                \
      const size_t *, CL_AFTER)                                                                                        \
    X(int32_t, clFlush, cl_queue)                                                                                      \
    X(int32_t, clFinish, cl_queue)

// Our names, then that header's.
#define OPENCL_CONSTANTS(X)                                                                                            \
    X(OPENCL_TYPE_CPU, 2, CL_DEVICE_TYPE_CPU)                                                                          \
    X(OPENCL_TYPE_GPU, 4, CL_DEVICE_TYPE_GPU)                                                                          \
    X(OPENCL_READ_WRITE, 1, CL_MEM_READ_WRITE)                                                                         \
    X(OPENCL_TYPE, 0x1000, CL_DEVICE_TYPE)                                                                             \
    X(OPENCL_UNITS, 0x1002, CL_DEVICE_MAX_COMPUTE_UNITS)                                                               \
    X(OPENCL_LOCAL_BYTES, 0x1023, CL_DEVICE_LOCAL_MEM_SIZE)                                                            \
    X(OPENCL_NAME, 0x102B, CL_DEVICE_NAME)                                                                             \
    X(OPENCL_BUILD_LOG, 0x1183, CL_PROGRAM_BUILD_LOG)                                                                  \
    X(OPENCL_KERNEL_GROUP, 0x11B0, CL_KERNEL_WORK_GROUP_SIZE)                                                          \
    X(OPENCL_KERNEL_LOCAL_BYTES, 0x11B2, CL_KERNEL_LOCAL_MEM_SIZE)                                                     \
    X(OPENCL_AMD_TOPOLOGY, 0x4037, CL_DEVICE_TOPOLOGY_AMD)                                                             \
    X(OPENCL_PCI_INFO, 0x410F, CL_DEVICE_PCI_BUS_INFO_KHR)

#define OPENCL_DEFINE_CONSTANT(ours, value, theirs) ours = (value),
enum { OPENCL_CONSTANTS(OPENCL_DEFINE_CONSTANT) };
