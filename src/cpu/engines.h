// The CPU levels. A build holds those of its architecture.
#pragma once

#include "cache/engine.h"

extern const tq_engine tq_engine_scalar, tq_engine_avx2, tq_engine_avxvnni, tq_engine_avx512, tq_engine_avx512vnni,
    tq_engine_neon;

// nullptr unless this machine can run it. nullptr, "" and "cpu" name the fastest.
const tq_engine *tq_level_find(const char *name);
