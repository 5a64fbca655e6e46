// The kernels as C. A group has one thread, so barriers do nothing. The byte permutations follow the makers' manuals.
#include "double.h"

#include <stdlib.h>

static int group_number, thread_number, thread_count;
static uint32_t *local_memory;

#undef TQ_UNROLL
#define TQ_UNROLL
#define TQ_UNROLL_4
#define TQ_UNROLL_16
#define TQ_ROLLED
#define TQ_LOCAL
#define TQ_ENTRY(groups) static void
#define TQ_LOCAL_PARAMETER
#define TQ_LOCAL_DECLARATION
#define tq_thread() thread_number
#define tq_threads() thread_count
#define tq_group_number() group_number
#define tq_opaque(number) (number)
#define tq_opaque_uniform(number) (number)
#define tq_barrier() (void)0
#define tq_atomic_and(word, bits) (*(word) &= (bits))
#define tq_atomic_or(word, bits) (*(word) |= (bits))
#define tq_atomic_min(word, value) (*(word) = TQ_MIN(*(word), value))
#define tq_prefetch(address) (void)(address)
#define tq_sine_of_turns(turns) sinf(6.2831853F * (turns))

static uint32_t permute(uint64_t bytes, uint32_t selector, int selector_bits) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) {
        const uint32_t choice = selector >> selector_bits * i;
        const uint32_t byte = (uint32_t)(bytes >> 8 * (choice & 7) & 0xFF);
        const uint32_t sign = byte >> 7 ? 0xFF : 0;
        result |= (choice & 8 ? sign : byte) << 8 * i;
    }
    return result;
}

#ifdef DOUBLE_OF_HIP
#define tq_permute_by_bytes(high, low, selector) permute((uint64_t)(high) << 32 | (low), selector, 8)
#else
#define tq_permute_by_nibbles(low, high, selector) permute((uint64_t)(high) << 32 | (low), selector, 4)
#endif

#include "gpu/kernels/entries.h"

void double_run_kernel(tq_kernel kernel, unsigned groups, unsigned threads, size_t local_bytes,
                       uint8_t *const buffers[TQ_BUFFERS], const tq_gpu_arguments *arguments) {
#define ENTRY_OF(name) tq_kernel_##name,
    // NOLINTNEXTLINE(readability-redundant-parentheses): typeof needs them
    static typeof(tq_kernel_write) *const entries[TQ_KERNELS] = {TQ_GPU_KERNELS(ENTRY_OF)};
    const bool by_threads = kernel == TQ_KERNEL_encode || kernel == TQ_KERNEL_prepare_inputs ||
                            kernel == TQ_KERNEL_look_up || kernel == TQ_KERNEL_widen ||
                            kernel == TQ_KERNEL_place_products || kernel == TQ_KERNEL_mask;
    thread_count = by_threads ? (int)threads : 1;
    local_memory = malloc(local_bytes);
    for (group_number = 0; local_memory && group_number < (int)groups; group_number++) {
        memset(local_memory, 0xFF, local_bytes);
        for (thread_number = 0; thread_number < thread_count; thread_number++) {
            entries[kernel](buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], buffers[5], buffers[6],
                            buffers[7], buffers[8], buffers[9], buffers[10], *arguments);
        }
    }
    free(local_memory);
}
