// Compiles only if our declarations of a GPU runtime agree with its maker's headers: the same count of parameters, each
// of the same size and passed the same way. -DCHECK_CUDA, -DCHECK_HIP or -DCHECK_OPENCL picks the runtime.
#include <type_traits>

template <class... Ours, class OurResult, class... Theirs, class TheirResult>
constexpr bool agree(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
    return sizeof(OurResult) == sizeof(TheirResult) &&
           ((sizeof(Ours) == sizeof(Theirs) && std::is_scalar_v<Theirs> && !std::is_floating_point_v<Theirs>) && ...);
}

#define CHECK(theirs, ...) static_assert(agree(static_cast<int (*)(__VA_ARGS__)>(nullptr), &theirs));

#if defined(CHECK_CUDA)
#include "gpu/cuda_api.h"

#include <cuda.h>

#define CHECK_CALL(ours, cuda, hip, ...) CHECK(cuda, __VA_ARGS__)
RUNTIME_CALLS(CHECK_CALL)
CUDA_ONLY_CALLS(CHECK_CALL)
static_assert(+RUNTIME_OUT_OF_MEMORY == CUDA_ERROR_OUT_OF_MEMORY && +STREAM_NON_BLOCKING == CU_STREAM_NON_BLOCKING);
static_assert(+CUDA_PTX_TOO_NEW == CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
static_assert(+CUDA_UNITS == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(+CUDA_MAJOR == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(+CUDA_MINOR == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);

#elif defined(CHECK_HIP)
#define __HIP_PLATFORM_AMD__
#include "gpu/cuda_api.h"

#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

// C++ has templates of these too.
#define hipMalloc *static_cast<hipError_t (*)(void **, size_t)>(hipMalloc)
#define hipHostMalloc *static_cast<hipError_t (*)(void **, size_t, unsigned)>(hipHostMalloc)
#define CHECK_CALL(ours, cuda, hip, ...) CHECK(hip, __VA_ARGS__)
RUNTIME_CALLS(CHECK_CALL)
HIPRTC_CALLS(CHECK_CALL)
HIP_ONLY_CALLS(CHECK_CALL)
static_assert(+RUNTIME_OUT_OF_MEMORY == hipErrorOutOfMemory && STREAM_NON_BLOCKING == hipStreamNonBlocking);
static_assert(+HIP_UNITS == hipDeviceAttributeMultiprocessorCount);

#else
#define CL_TARGET_OPENCL_VERSION 120
#include "gpu/opencl_api.h"

#include <CL/cl_ext.h>

#define CHECK_CALL(result, name, ...) static_assert(std::is_same_v<result(__VA_ARGS__), decltype(name)>);
#define CHECK_CONSTANT(ours, value, theirs) static_assert((ours) == (theirs));
OPENCL_CALLS(CHECK_CALL)
OPENCL_CONSTANTS(CHECK_CONSTANT)
#endif
