// Picks a CPU level at run time.
#include "cpu/engines.h"

#include "system/runtime.h"

#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { MOST_ENGINES = 5 };

static int list_engines(const tq_engine *engines[MOST_ENGINES]) {
    int count = 0;
#if defined(TQ_EMULATE)
    engines[count++] = &tq_engine_avx512vnni;
    engines[count++] = &tq_engine_avxvnni;
#elif defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C too.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    unsigned leaf[4] = {};
    __get_cpuid_count(7, 1, &leaf[0], &leaf[1], &leaf[2], &leaf[3]);
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
    if (avx512 && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2")) {
        engines[count++] = &tq_engine_avx512;
    }
    if (avx512) {
        engines[count++] = &tq_engine_avx512vnni;
    }
    if (avx2 && (leaf[0] & 1U << 4)) {
        engines[count++] = &tq_engine_avxvnni;
    }
    if (avx2) {
        engines[count++] = &tq_engine_avx2;
    }
#elif defined(__aarch64__)
    if (tq_has_arm_dot_products()) {
        engines[count++] = &tq_engine_neon;
    }
#endif
    engines[count++] = &tq_engine_scalar;
    return count;
}

const tq_engine *tq_level_find(const char *name) {
    const tq_engine *engines[MOST_ENGINES];
    const int count = list_engines(engines);
    if (!name || !*name || strcasecmp(name, "cpu") == 0) {
        return engines[0];
    }
    for (int i = 0; i < count; i++) {
        if (strcasecmp(name, engines[i]->name) == 0) {
            return engines[i];
        }
    }
    return nullptr;
}

const char *tq_engine_name(int index) {
    const tq_engine *engines[MOST_ENGINES];
    return index >= 0 && index < list_engines(engines) ? engines[index]->name : nullptr;
}
