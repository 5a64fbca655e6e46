// The names of types and of errors.
#include "turboquant.h"

#include <string.h>
#include <strings.h>

static const char *const type_names[TQ_TYPE_COUNT] = {"turbo2", "turbo2.5", "turbo3", "turbo3.5",
                                                      "turbo4", "q8_0",     "f16"};

const char *tq_version(void) {
    return TQ_VERSION;
}

const char *tq_status_text(tq_status status) {
    switch (status) {
    case TQ_OK:
        return "no error";
    case TQ_ERROR_ARGUMENT:
        return "an argument is missing or out of range";
    case TQ_ERROR_SHAPE:
        return "the head size is not a multiple of 16 up to 768";
    case TQ_ERROR_LIMIT:
        return "a size is past its limit (16777216 cells, 1024 heads, 32768 tokens in a batch)";
    case TQ_ERROR_MEMORY:
        return "out of memory";
    case TQ_ERROR_ENGINE:
        return "the engine is unknown or cannot run on this machine";
    case TQ_ERROR_DEVICE:
        return "the GPU failed";
    }
    return "unknown error";
}

const char *tq_type_name(tq_type type) {
    return (unsigned)type < TQ_TYPE_COUNT ? type_names[type] : "unknown";
}

bool tq_type_is_turbo(tq_type type) {
    return (unsigned)type <= TQ_TURBO4;
}

tq_status tq_type_parse(const char *name, tq_type *type) {
    for (tq_type candidate = 0; name && type && candidate < TQ_TYPE_COUNT; candidate++) {
        const size_t length = strlen(type_names[candidate]);
        if (strncasecmp(name, type_names[candidate], length) != 0) {
            continue;
        }
        if (name[length] == '\0' || (tq_type_is_turbo(candidate) && strcmp(name + length, "_0") == 0)) {
            *type = candidate;
            return TQ_OK;
        }
    }
    return TQ_ERROR_ARGUMENT;
}
