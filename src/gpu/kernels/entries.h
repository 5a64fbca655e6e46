// The kernels' entry points. The build joins target.h, this file and all that it includes into one source.
#pragma once

#include "gpu/kernels/attend.h"
#include "gpu/kernels/encode.h"
#include "gpu/kernels/prefill.h"
#include "gpu/kernels/weights.h"

#define TQ_DEFINE_ENTRY(name)                                                                                          \
    TQ_ENTRY tq_kernel_##name(TQ_GLOBAL uint8_t *keys, TQ_GLOBAL uint8_t *values, TQ_GLOBAL uint8_t *tables,           \
                              TQ_GLOBAL uint8_t *common, TQ_GLOBAL uint8_t *input0, TQ_GLOBAL uint8_t *input1,         \
                              TQ_GLOBAL uint8_t *input2, TQ_GLOBAL uint8_t *input3, TQ_GLOBAL uint8_t *output,         \
                              tq_gpu_arguments given TQ_LOCAL_PARAMETER) {                                             \
        TQ_LOCAL_DECLARATION                                                                                           \
        const call c = {keys,                                                                                          \
                        values,                                                                                        \
                        tables,                                                                                        \
                        common,                                                                                        \
                        input0 + given.offsets[0],                                                                     \
                        input1 + given.offsets[1],                                                                     \
                        input2 + given.offsets[2],                                                                     \
                        input3 + given.offsets[3],                                                                     \
                        output + given.offsets[4],                                                                     \
                        (TQ_LOCAL uint32_t *)local_memory,                                                             \
                        given};                                                                                        \
        run_##name(&c);                                                                                                \
    }

TQ_GPU_KERNELS(TQ_DEFINE_ENTRY)
