#include "settings/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void pair_name(type_pair pair, char *name, size_t size) {
    snprintf(name, size, "%s-%s", tq_type_name(pair.keys), tq_type_name(pair.values));
}

int parse_pair_list(const char *list, type_pair pairs[TQ_TYPE_COUNT * TQ_TYPE_COUNT]) {
    bool listed[TQ_TYPE_COUNT][TQ_TYPE_COUNT] = {{false}};
    int count = 0;
    while (*list) {
        char keys[16];
        char values[16];
        int length = 0;
        type_pair pair;
        if (sscanf(list, "%15[^-,]-%15[^,]%n", keys, values, &length) != 2 || tq_type_parse(keys, &pair.keys) != TQ_OK ||
            tq_type_parse(values, &pair.values) != TQ_OK) {
            return -1;
        }
        if (!listed[pair.keys][pair.values]) {
            listed[pair.keys][pair.values] = true;
            pairs[count++] = pair;
        }
        list += length + (list[length] == ',');
    }
    return count;
}

int layer_policy(void) {
    const char *text = getenv(LAYER_POLICY_VARIABLE);
    char *end = NULL;
    const long mode = text ? strtol(text, &end, 10) : 0;
    return (end && end[strspn(end, " \t\r\n")]) || mode < 0 || mode > 1000 ? -1 : (int)mode;
}

// The modes are those of TheTom/llama-cpp-turboquant.
type_pair layer_types(type_pair asked, int layer, int layers) {
    const int mode = layers >= 8 ? layer_policy() : 0;
    const int from_edge = layer < layers - 1 - layer ? layer : layers - 1 - layer;
    const bool in_last_eight = layer >= layers - 8;
    if (tq_type_is_turbo(asked.keys) && ((mode == 1 && from_edge < 4) || (mode == 2 && in_last_eight))) {
        return (type_pair){TQ_Q8_0, TQ_Q8_0};
    }
    if (tq_type_is_turbo(asked.values) && mode >= 5 && mode <= 7) {
        const bool favoured = mode == 6 ? in_last_eight : from_edge < 2;
        asked.values = !favoured ? TQ_TURBO2 : mode == 7 ? TQ_Q8_0 : TQ_TURBO4;
    }
    return asked;
}

void apply_settings(tq_config *config, type_pair asked, int layer, int layers) {
    const type_pair types = layer_types(asked, layer, layers);
    const char *sparse = getenv("TURBO_SPARSE_V");
    config->key_type = types.keys;
    config->value_type = types.values;
    config->dense_values = sparse && sparse[0] == '0';
    config->engine = getenv(ENGINE_VARIABLE);
}
