// The GPU kernels as text: the source that cmake/join_kernels.cmake writes into the build folder, and its PTX.
#include "gpu/gpu.h"

const char tq_kernel_source[] = {
#embed "kernels.cl"
    , 0};

const char tq_kernel_ptx[] = {
#embed "kernels.ptx"
    , 0};
