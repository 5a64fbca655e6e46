// What differs between OpenCL C, CUDA and HIP. The kernels need nothing else, and no header of any toolkit.
#pragma once

#define TQ_ON_DEVICE

#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)

#define TQ_GLOBAL __global
#define TQ_LOCAL __local
#define TQ_ENTRY(groups) __kernel void
#define TQ_LOCAL_PARAMETER , __local uint4 *local_memory
#define TQ_LOCAL_DECLARATION
#define inline __attribute__((always_inline)) inline
#define uint64_t ulong
#define tq_thread() ((int)get_local_id(0))
#define tq_threads() ((int)get_local_size(0))
#define tq_group_number() ((int)get_group_id(0))
#define tq_barrier() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define tq_opaque(number) (number)
#define tq_opaque_uniform(number) (number)
#define tq_atomic_and atomic_and
#define tq_atomic_or atomic_or
#define tq_atomic_min atomic_min
#define tq_float_from_bits(bits) as_float((uint)(bits))
#define tq_float_bits(value) as_uint((float)(value))
#define tq_sine_of_turns(turns) sinpi(2 * (turns))
#define tq_prefetch(address) (void)(address)
#define fabsf fabs
#define fmaf fma
#define fmaxf fmax
#define fminf fmin
#define rintf rint
#define sqrtf sqrt
#define exp2f exp2

static inline float tq_half_to_float(ushort bits) {
    return vload_half(0, (const half *)&bits);
}

static inline ushort tq_float_to_half(float value) {
    ushort bits;
    vstore_half_rte(value, 0, (half *)&bits);
    return bits;
}

// OpenCL C reserves these names.
#define half half_number
#define quad quad_number

#else

#define TQ_GLOBAL
#define TQ_LOCAL
#define TQ_LOCAL_PARAMETER
#define TQ_LOCAL_DECLARATION extern __attribute__((shared, aligned(16))) unsigned local_memory[];
#define uint64_t unsigned long long
#undef NAN
#undef INFINITY
#undef isfinite
#define NAN tq_float_from_bits(0x7FC00000U)
#define INFINITY tq_float_from_bits(0x7F800000U)
#define isfinite(value) (fabsf(value) < INFINITY)

#if defined(__HIP__)

// The default bound of 1024 threads leaves each too few registers.
#define TQ_ENTRY(groups) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, 256))) void
#define inline __attribute__((device, always_inline)) inline
#define size_t __SIZE_TYPE__
#define tq_thread() ((int)__builtin_amdgcn_workitem_id_x())
#define tq_threads() ((int)__builtin_amdgcn_workgroup_size_x())
#define tq_group_number() ((int)__builtin_amdgcn_workgroup_id_x())
#define tq_barrier()                                                                                                   \
    (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"), __builtin_amdgcn_s_barrier(),                              \
     __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"))
#define TQ_REGISTER "+v"
#define tq_opaque_uniform(number) (number) // it stays in a scalar register
#define tq_atomic_and(word, bits) __atomic_fetch_and(word, bits, __ATOMIC_RELAXED)
#define tq_atomic_or(word, bits) __atomic_fetch_or(word, bits, __ATOMIC_RELAXED)
#define tq_atomic_min(word, value) __atomic_fetch_min(word, value, __ATOMIC_RELAXED)
#define tq_float_from_bits(bits) __builtin_bit_cast(float, (unsigned)(bits))
#define tq_float_bits(value) __builtin_bit_cast(unsigned, (float)(value))
#define tq_half_to_float(bits) ((float)__builtin_bit_cast(_Float16, (unsigned short)(bits)))
#define tq_float_to_half(value) __builtin_bit_cast(unsigned short, (_Float16)(value))
#define tq_sine_of_turns __builtin_amdgcn_sinf
#define tq_prefetch(address) (void)(address)
#define tq_permute_by_bytes __builtin_amdgcn_perm
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf
#define exp2f __builtin_exp2f
#if defined(__GFX11__) || defined(__GFX12__)
#define tq_dot_bytes(a, b, sum) __builtin_amdgcn_sudot4(true, (int)(a), true, (int)(b), sum, false)
#elif defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__) || defined(__gfx942__) ||                      \
    defined(__gfx950__) || defined(__gfx1030__) || defined(__gfx1031__) || defined(__gfx1032__)
#define tq_dot_bytes(a, b, sum) __builtin_amdgcn_sdot4((int)(a), (int)(b), sum, false)
#endif

#else

#define TQ_ENTRY(groups) extern "C" __attribute__((global, launch_bounds(TQ_USUAL_GROUP, groups))) void
#define inline __attribute__((device, always_inline)) __inline__
#define tq_thread() ((int)threadIdx.x)
#define tq_threads() ((int)blockDim.x)
#define tq_group_number() ((int)blockIdx.x)
#define tq_barrier() __syncthreads()
#define TQ_REGISTER "+r"
#define tq_opaque_uniform tq_opaque
#define tq_atomic_and atomicAnd
#define tq_atomic_or atomicOr
#define tq_atomic_min atomicMin
#define tq_float_from_bits __uint_as_float
#define tq_float_bits __float_as_uint
#define tq_sine_of_turns(turns) sinpif(2 * (turns))
#define tq_prefetch(address) asm volatile("prefetch.global.L2 [%0];" : : "l"(address))
#define tq_permute_by_nibbles permute_by_nibbles
#define tq_select_bits select_bits
#define exp2f fast_exp2
#define tq_dot_bytes dot_bytes

// NVRTC 12.0 declares __dp4a and never defines it.
static inline int dot_bytes(unsigned a, unsigned b, int sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// Unlike __byte_perm, this keeps each selector's top bit, which asks for copies of the byte's sign.
static inline unsigned permute_by_nibbles(unsigned low, unsigned high, unsigned selector) {
    unsigned bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

// The compiler would take two instructions for a constant mask.
static inline unsigned select_bits(unsigned mask, unsigned inside, unsigned outside) {
    unsigned bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(inside), "r"(outside), "r"(mask));
    return bits;
}

static inline float fast_exp2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

static inline float tq_half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

static inline unsigned short tq_float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#endif

// The same number, of which the compiler then knows nothing.
static inline int tq_opaque(int number) {
    asm volatile("" : TQ_REGISTER(number));
    return number;
}

#endif

#define int8_t signed char
#define uint8_t unsigned char
#define uint16_t unsigned short
#define int32_t int
#define uint32_t unsigned
#define TQ_UNROLL _Pragma("unroll")
#define TQ_UNROLL_4 _Pragma("unroll 4")
#define TQ_UNROLL_16 _Pragma("unroll 16")
#define TQ_ROLLED _Pragma("unroll 1")
