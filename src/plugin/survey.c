#include "plugin/survey.h"

#include "plugin/review.h"
#include "settings/settings.h"

#include <stdio.h>

static cache_buffer imagined = {.imagined = true};

void survey_node(proxy *owner, const host_tensor *node) {
    imagined.owner = owner;
    for (int i = 0; i < HOST_SOURCES; i++) {
        host_tensor *source = root_of(node->src[i]);
        if (type_of(source) == &owner->default_type && !source->extra && cache_tensor_layer(source->name) >= 0) {
            cache_buffer_add(&imagined, source);
        }
    }
    host_tensor *nodes[] = {(host_tensor *)node};
    graph_review review;
    review_graph(&(host_graph){.n_nodes = 1, .nodes = nodes}, &review);
}

size_t survey_tensors(host_buffer_type *type, host_tensor **tensors, int count) {
    size_t other_bytes = 0;
    for (int i = 0; i < count; i++) {
        host_tensor *tensor = tensors[i];
        if (!tensor->extra && !tensor->view_src && cache_tensor_layer(tensor->name) >= 0) {
            cache_buffer_add(&imagined, tensor);
        }
        cache_tensor *entry = cache_tensor_layer(tensor->name) >= 0 ? tensor->extra : nullptr;
        if (!entry || entry->surveyed) {
            other_bytes += entry || tensor->view_src ? 0 : ggml.nbytes(tensor);
            continue;
        }
        entry->surveyed = true;
        if (!entry->layer) {
            printf(SURVEY_PLAIN_LINE " %d %d\n", (int)(tensor->ne[1] * tensor->ne[2]), (int)tensor->nb[1]);
        } else if (entry->side == TQ_KEYS) {
            const tq_config *config = &entry->layer->config;
            printf(SURVEY_LAYER_LINE " %d %d %d %d %d %d %d %d\n", config->cells, entry->layer_number, config->heads,
                   config->key_size, config->value_size, config->values_in_keys,
                   engine_of(owner_of(type))->gpu != nullptr, entry->layer->sequences);
        }
    }
    return other_bytes;
}
