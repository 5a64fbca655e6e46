#include "settings/settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void pair_name(type_pair pair, char *name, size_t size) {
    if (pair.keys == STOCK_CACHE) {
        snprintf(name, size, WEIGHTS_DEVICE);
    } else {
        snprintf(name, size, "%s-%s", tq_type_name(pair.keys), tq_type_name(pair.values));
    }
}

static bool parse_pair(const char *name, size_t length, type_pair *pair) {
    char keys[16];
    char values[16];
    int used = 0;
    *pair = (type_pair){STOCK_CACHE, STOCK_CACHE};
    return (length == strlen(WEIGHTS_DEVICE) && memcmp(name, WEIGHTS_DEVICE, length) == 0) ||
           (sscanf(name, "%15[^-,]-%15[^,]%n", keys, values, &used) == 2 && (size_t)used == length &&
            tq_type_parse(keys, &pair->keys) == TQ_OK && tq_type_parse(values, &pair->values) == TQ_OK);
}

int parse_pair_list(const char *list, type_pair pairs[MOST_DEVICES]) {
    bool listed[STOCK_CACHE + 1][STOCK_CACHE + 1] = {{false}};
    int count = 0;
    while (*list) {
        const size_t length = strcspn(list, ",");
        type_pair pair;
        if (!parse_pair(list, length, &pair)) {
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

// -1 unless the text is a whole number up to `most`.
static int parse_count(const char *text, int most) {
    char *end = nullptr;
    const long count = strtol(text, &end, 10);
    return end[strspn(end, " \t\r\n")] || count < 0 || count > most ? -1 : (int)count;
}

int layer_policy(void) {
    const char *text = getenv(LAYER_POLICY_VARIABLE);
    return text ? parse_count(text, 1000) : 0;
}

int parse_sequences(const char *text) {
    const int count = text ? parse_count(text, TQ_MAX_CELLS) : 0;
    return count > 0 ? count : 0;
}

int unified_sequences(void) {
    const int ours = parse_sequences(getenv(SEQUENCES_VARIABLE));
    const int stock = parse_sequences(getenv("LLAMA_ARG_N_PARALLEL"));
    if (ours > 0) {
        return ours;
    }
    return stock > 0 ? stock : TQ_USUAL_SEQUENCES;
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
