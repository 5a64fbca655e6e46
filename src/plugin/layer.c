#include "plugin/layer.h"

#include "gpu/open.h"
#include "plugin/twins.h"
#include "settings/settings.h"
#include "system/runtime.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static tq_half *plain_row(const cache_tensor *entry, int cell) {
    return (tq_half *)((uint8_t *)entry->tensor.data + (size_t)cell * row_bytes(entry));
}

static bool is_blank(const packed_layer *layer, int cell) {
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES && layer->sides[side]; side++) {
        const uint8_t *row = (const uint8_t *)plain_row(layer->sides[side], cell);
        if (row[0] != 0 || memcmp(row, row + 1, row_bytes(layer->sides[side]) - 1) != 0) {
            return false;
        }
    }
    return true;
}

// Rows that were written or restored before any graph attended to them.
static tq_status take_plain_rows(packed_layer *layer) {
    tq_status status = TQ_OK;
    for (int first = 0, end = 0; first < layer->config.cells && status == TQ_OK; first = end + 1) {
        for (end = first; end < layer->config.cells && !is_blank(layer, end);) {
            end++;
        }
        for (tq_side side = TQ_KEYS; end > first && status == TQ_OK && side <= TQ_VALUES && layer->sides[side];
             side++) {
            status = tq_cache_import(layer->cache, side, first, end - first, plain_row(layer->sides[side], first));
        }
    }
    return status;
}

void give_up_on_gpu(proxy *owner) {
    give_up("the GPU failed: %s; restart, or set " ENGINE_VARIABLE "=cpu", tq_gpu_problem(engine_of(owner)->gpu));
}

void give_up_on_layer(const cache_tensor *entry, const char *work, tq_status status) {
    const tq_gpu *gpu = engine_of(entry->buffer->owner)->gpu;
    if (status == TQ_ERROR_DEVICE) {
        give_up_on_gpu(entry->buffer->owner);
    }
    if (status == TQ_ERROR_ENGINE) {
        give_up("the engine cannot serve heads of this size here; set " ENGINE_VARIABLE "=cpu");
    }
    give_up("cannot %s %s: %s%s", work, entry->tensor.name, tq_status_text(status),
            status != TQ_ERROR_MEMORY ? ""
            : gpu                     ? " on the GPU; use a smaller -c, -np or -ngl"
                                      : "; use a smaller -c or -np");
}

static void note_change(cache_buffer *buffer) {
    buffer->changed = true;
    buffer->settled = false;
}

static void give_to_layer(cache_tensor *entry, packed_layer *layer, tq_side side) {
    entry->layer = layer;
    entry->side = side;
    if (entry->touched && layer->cache) {
        tq_pages_discard(entry->tensor.data, ggml.nbytes(&entry->tensor));
    }
}

void layer_pack(cache_tensor *keys, cache_tensor *values, tq_config shape, int model_layers) {
    proxy *owner = keys->buffer->owner;
    packed_layer made = {.config = shape, .sides = {keys, values}, .number = keys->buffer->packed_layers};
    tq_config *config = &made.config;
    apply_settings(config, (type_pair){owner->types[TQ_KEYS], owner->types[TQ_VALUES]}, keys->layer_number,
                   model_layers);
    config->cells = cell_count(keys);
    config->engine = engine_of(owner)->name;
    made.sequences = keys->tensor.ne[2] > 1 ? (int)keys->tensor.ne[2] : unified_sequences();
    if (config->cells > TQ_MAX_CELLS) {
        give_up("a cache of %d cells is past the limit of %d; use a smaller -c", config->cells, TQ_MAX_CELLS);
    }
    if (keys->rope.offset >= (values ? 0 : shape.value_size) && keys->rope.offset + keys->rope.size <= shape.key_size) {
        config->rope = keys->rope;
    }
    tq_status status = tq_cache_size_for(config, made.sequences, &made.bytes);
    if (status == TQ_ERROR_SHAPE || (!values && config->key_type == TQ_F16)) {
        const char *reason = status == TQ_OK ? "under MLA only -ctk counts, and it is f16" : tq_status_text(status);
        layer_keep_plain(keys, "%s", reason);
        layer_keep_plain(values ? values : keys, "%s", reason);
        return;
    }
    status =
        status == TQ_OK && !keys->buffer->imagined ? tq_cache_create_for(config, made.sequences, &made.cache) : status;
    for (tq_side side = TQ_KEYS; made.cache && side <= TQ_VALUES && made.sides[side]; side++) {
        twin_take_back(made.sides[side]);
    }
    if (made.cache && (keys->touched || (values && values->touched))) {
        status = take_plain_rows(&made);
    }
    packed_layer *layer = status == TQ_OK ? malloc(sizeof *layer) : nullptr;
    if (!layer) {
        give_up_on_layer(keys, "pack", status == TQ_OK ? TQ_ERROR_MEMORY : status);
    }
    *layer = made;
    give_to_layer(keys, layer, TQ_KEYS);
    if (values) {
        give_to_layer(values, layer, TQ_VALUES);
    }
    keys->buffer->packed_layers++;
    note_change(keys->buffer);
}

void layer_destroy(packed_layer *layer) {
    if (!layer) {
        return;
    }
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES && layer->sides[side]; side++) {
        layer->sides[side]->layer = nullptr;
    }
    tq_cache_destroy(layer->cache);
    free(layer);
}

void layer_clear(packed_layer *layer) {
    tq_cache_clear(layer->cache);
    layer->written[TQ_KEYS] = layer->written[TQ_VALUES] = false;
}

void layer_keep_plain(cache_tensor *entry, const char *reason, ...) {
    if (entry->plain_reason[0]) {
        return;
    }
    va_list arguments;
    va_start(arguments, reason);
    vsnprintf(entry->plain_reason, sizeof entry->plain_reason, reason, arguments);
    va_end(arguments);
    note_change(entry->buffer);
    packed_layer *layer = entry->layer;
    for (tq_side side = TQ_KEYS; layer && side <= TQ_VALUES && layer->sides[side]; side++) {
        const tq_status status =
            tq_cache_export(layer->cache, side, 0, layer->config.cells, plain_row(layer->sides[side], 0));
        if (status != TQ_OK) {
            give_up_on_layer(layer->sides[side], "unpack", status);
        }
        layer->sides[side]->touched = true;
        memmove(layer->sides[side]->plain_reason, entry->plain_reason, sizeof entry->plain_reason);
    }
    layer_destroy(layer);
}

static void report_plain(const cache_buffer *buffer) {
    int total = 0;
    for (const cache_tensor *entry = buffer->tensors; entry; entry = entry->next) {
        total++;
    }
    for (const cache_tensor *entry = buffer->tensors; entry; entry = entry->next) {
        const cache_tensor *first = nullptr;
        int count = 0;
        size_t bytes = 0;
        for (const cache_tensor *other = buffer->tensors; !entry->layer && other; other = other->next) {
            if (!other->layer && strcmp(other->plain_reason, entry->plain_reason) == 0) {
                first = first ? first : other;
                count++;
                bytes += ggml.nbytes(&other->tensor);
            }
        }
        if (first == entry) {
            say("%d of %d cache tensors stay uncompressed (%.1f MiB, from %s on): %s", count, total,
                (double)bytes / MIB, entry->tensor.name,
                entry->plain_reason[0] ? entry->plain_reason : "no attention has read them so far");
        }
    }
}

void report_crowding(const packed_layer *layer) {
    cache_buffer *buffer = layer->sides[TQ_KEYS]->buffer;
    if (layer->cache && layer->cache->running > layer->sequences && !buffer->crowded) {
        buffer->crowded = true;
        say("%d sequences run in a cache made for %d, so each keeps fewer precise tokens; set " SEQUENCES_VARIABLE
            " to the number of slots",
            layer->cache->running, layer->sequences);
    }
}

void report_buffer(cache_buffer *buffer) {
    const packed_layer *example = nullptr;
    bool undecided = false;
    double bytes = 0;
    double values = 0;
    for (const cache_tensor *entry = buffer->tensors; buffer->changed && entry; entry = entry->next) {
        undecided |= !entry->layer && !entry->plain_reason[0];
        example = entry->layer ? entry->layer : example;
        bytes += (double)(!entry->layer            ? ggml.nbytes(&entry->tensor)
                          : entry->side == TQ_KEYS ? entry->layer->bytes
                                                   : 0);
        values += (double)entry->tensor.ne[0] * cell_count(entry);
    }
    // A graph may come in pieces, so wait while each piece decides more.
    const bool wait = buffer->imagined || !buffer->changed || (undecided && !buffer->settled);
    buffer->settled = true;
    if (wait) {
        return;
    }
    buffer->changed = false;
    if (example) {
        const proxy *owner = buffer->owner;
        char sequences[32] = "";
        if (example->sequences > 1) {
            snprintf(sequences, sizeof sequences, ", %d sequences", example->sequences);
        }
        say("K %s, V %s, %d cells, %.1f MiB, %.2f bits/value (f16: %.1f MiB), engine %s, host %s%s",
            tq_type_name(owner->types[TQ_KEYS]),
            tq_type_name(owner->types[example->sides[TQ_VALUES] ? TQ_VALUES : TQ_KEYS]), example->config.cells,
            bytes / MIB, bytes * 8 / values, values * 2 / MIB, tq_engine_resolve(example->config.engine),
            ggml.backend_dev_name(owner->inner), sequences);
    }
    report_plain(buffer);
}
