#include "cli/hosted.h"

#include "cli/rewrite.h"
#include "cli/system.h"
#include "codec/numbers.h"
#include "settings/settings.h"
#include "weights/matrix.h"

#include <stdlib.h>

static const char *host_program;

void host_models_for(const char *program) {
    host_program = program;
}

static bool can_carry(const model_tensor *tensor) {
    const gguf_tensor *header = tensor->header;
    return is_tq_type(tensor->type) &&
           tq_matrix_fits((tq_matrix_shape){weight_type_of(tensor->type), header->shape[1], header->shape[0] / TQ_BLOCK});
}

// Marks spoil the results of stock llama.cpp only by way of a product that every token passes. A model with none has
// TQ types in its embeddings alone; like tensors too small for a mark, those are expanded.
static tensor_plan *plan_copy(const model *source) {
    tensor_plan *plans = allocate(source->tensor_count, sizeof *plans);
    bool in_layers = false;
    for (size_t i = 0; i < source->tensor_count; i++) {
        in_layers |= can_carry(&source->tensors[i]) && strstr(source->tensors[i].header->name, "blk.");
    }
    for (size_t i = 0; i < source->tensor_count; i++) {
        const model_tensor *tensor = &source->tensors[i];
        plans[i].carried = in_layers && can_carry(tensor);
        plans[i].type = plans[i].carried || !is_tq_type(tensor->type) ? tensor->type : can_carry(tensor) ? TYPE_F16 : TYPE_F32;
    }
    return plans;
}

const char *hosted_path(const char *path) {
    if (!has_tq_weights(path)) {
        return path;
    }
    load_tensor_types(host_program);
    const model source = open_model(path);
    const bool header_only = getenv(SURVEY_VARIABLE) != NULL;
    uint64_t stamp = TQ_MATRIX_LAYOUT;
    for (int i = 0; i < source.paths.count; i++) {
        stamp = tq_mix(stamp + file_stamp(source.paths.items[i]));
    }
    // The copy keeps its name, which servers show as the model's.
    const char *kind = header_only ? "headers" : "weights";
    const char *versions = cache_path(format("%s/%016llx", kind, (unsigned long long)hash_of(absolute_path(path))));
    const char *folder = format("%s/%016llx", versions, (unsigned long long)stamp);
    const char *copy = format("%s/%s", folder, name_of(path));
    if (try_map_file(copy).data) {
        return copy;
    }
    remove_others_in(versions, name_of(folder));
    make_folders(folder);
    const rewrite_job job = {&source, plan_copy(&source), -1, processor_count(), header_only};
    if (!header_only) {
        note("%s has TQ weights; writing a copy of %.0f MiB for llama.cpp, once, in %s (XDG_CACHE_HOME moves it)", quoted(path),
             (double)measure_rewrite(&job).bytes / MIB, quoted(folder));
    }
    rewrite_model(&job, copy);
    return copy;
}
