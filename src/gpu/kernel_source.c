// The text of the GPU kernels, which cmake/join_kernels.cmake writes into the build folder.
#include "gpu/gpu.h"

const char tq_kernel_source[] = {
#embed "kernels.cl"
    , 0};
