#include "cpu/engines.h"
#include "gpu/open.h"

const tq_engine *tq_engine_find(const char *name) {
    const tq_engine *level = tq_level_find(name);
    tq_gpu *gpu = level ? nullptr : tq_gpu_open(name);
    return gpu && !tq_gpu_problem(gpu) ? &gpu->engine : level;
}

const char *tq_engine_resolve(const char *name) {
    const tq_engine *engine = tq_engine_find(name);
    return engine ? engine->name : nullptr;
}

const char *tq_engine_problem(const char *name) {
    if (tq_level_find(name)) {
        return nullptr;
    }
    const tq_gpu *gpu = tq_gpu_open(name);
    return gpu ? tq_gpu_problem(gpu) : tq_status_text(TQ_ERROR_ENGINE);
}
