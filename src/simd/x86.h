// The x86 intrinsics. Tests run the levels that their machine lacks on SIMDe's emulation of them.
#pragma once

#ifdef TQ_EMULATE
#include "emulated_x86.h"
#else
#include <immintrin.h>
#endif
