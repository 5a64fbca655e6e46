// The kernels' entry points. The build joins target.h, this file and all that it includes into one source.
#pragma once

#include "gpu/kernels/attend.h"
#include "gpu/kernels/encode.h"
#include "gpu/kernels/finish.h"
#include "gpu/kernels/mask.h"
#include "gpu/kernels/prefill.h"
#include "gpu/kernels/weights.h"

// An entry says how many groups a compute unit should hold, which bounds its registers.
#define TQ_DEFINE_ENTRY(name)                                                                                          \
    TQ_ENTRY(TQ_KERNEL_##name == TQ_KERNEL_attend4 ? 4 : TQ_KERNEL_##name == TQ_KERNEL_attend8 ? 2 : 3)                \
    tq_kernel_##name(TQ_GLOBAL uint8_t *keys, TQ_GLOBAL uint8_t *values, TQ_GLOBAL uint8_t *tables,                    \
                     TQ_GLOBAL uint8_t *common, TQ_GLOBAL uint8_t *input0, TQ_GLOBAL uint8_t *input1,                  \
                     TQ_GLOBAL uint8_t *input2, TQ_GLOBAL uint8_t *input3, TQ_GLOBAL uint8_t *input4,                  \
                     TQ_GLOBAL uint8_t *input5, TQ_GLOBAL uint8_t *output,                                             \
                     tq_gpu_arguments given TQ_LOCAL_PARAMETER) {                                                      \
        TQ_LOCAL_DECLARATION                                                                                           \
        const call c = {keys,                                                                                          \
                        values,                                                                                        \
                        tables,                                                                                        \
                        common,                                                                                        \
                        input0 + given.offsets[0],                                                                     \
                        input1 + given.offsets[1],                                                                     \
                        input2 + given.offsets[2],                                                                     \
                        input3 + given.offsets[3],                                                                     \
                        input4 + given.offsets[4],                                                                     \
                        input5 + given.offsets[5],                                                                     \
                        output + given.offsets[6],                                                                     \
                        (TQ_LOCAL uint32_t *)local_memory,                                                             \
                        given};                                                                                        \
        run_##name(&c);                                                                                                \
    }

TQ_GPU_KERNELS(TQ_DEFINE_ENTRY)
