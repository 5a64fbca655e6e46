#include "cli/hosted.h"

#include "cli/probe.h"
#include "cli/processes.h"
#include "cli/rewrite.h"
#include "codec/numbers.h"
#include "settings/settings.h"
#include "weights/matrix.h"

#include <errno.h>
#include <stdlib.h>

enum { LONGEST_STEM = 200 };

static bool can_carry(const model_tensor *tensor) {
    const gguf_tensor *header = tensor->header;
    return is_tq_type(tensor->type) && tq_matrix_fits((tq_matrix_shape){weight_type_of(tensor->type), header->shape[1],
                                                                        header->shape[0] / TQ_BLOCK});
}

// Tensors too small for a mark are expanded.
static tensor_plan *plan_copy(const model *source) {
    tensor_plan *plans = allocate(source->tensor_count, sizeof *plans);
    for (size_t i = 0; i < source->tensor_count; i++) {
        const model_tensor *tensor = &source->tensors[i];
        plans[i].carried = can_carry(tensor);
        plans[i].type = plans[i].carried || !is_tq_type(tensor->type) ? tensor->type : TYPE_F32;
    }
    return plans;
}

static void write_copy(const model *source, const char *folder, bool header_only) {
    rewrite_job job = {source, plan_copy(source), -1, os_processor_count(), header_only, TENSORS_SHARD};
    remove_others_in(folder_of(folder), name_of(folder));
    make_folders(folder);
    if (!header_only) {
        note("%s has TQ weights; writing a copy of %.0f MiB for llama.cpp, once, in %s (XDG_CACHE_HOME moves it)",
             quoted(source->paths.items[0]), (double)measure_rewrite(&job).bytes / MIB, quoted(folder));
    }
    rewrite_model(&job, format("%s/tensors", folder));
    job.part = KEYS_SHARD;
    rewrite_model(&job, format("%s/keys", folder));
}

static void make_link(const char *path, const char *target) {
    if (!os_link(path, target) && errno != EEXIST) {
        fail("cannot write %s: %s", quoted(path), strerror(errno));
    }
}

// The copy is a split model, and llama.cpp opens neither shard under its real name. The name that it needs for the
// first is a link to a descriptor that only our programs inherit, so stock llama.cpp finds no file there.
static const char *link_shards(const char *folder, const char *name) {
    const char *keys = os_private_path(format("%s/keys", folder));
    if (!keys) {
        fail("cannot read %s: %s", quoted(format("%s/keys", folder)), strerror(errno));
    }
    const char *links = format("%s/%s", folder, name_of(keys));
    const char *ending = strrchr(name, '.');
    const char *stem =
        format("%s/%.*s", links, (int)TQ_MIN(ending ? (size_t)(ending - name) : strlen(name), LONGEST_STEM), name);
    make_folders(links);
    make_link(format("%s-00001-of-00002.gguf", stem), keys);
    make_link(format("%s-00002-of-00002.gguf", stem), "../tensors");
    return format("%s-00001-of-00002.gguf", stem);
}

const char *hosted_path(const char *path) {
    if (!has_tq_weights(path)) {
        return path;
    }
    if (!OS_HAS_PRIVATE_PATHS) {
        refuse("TQ weights run on Linux only; `turboquant convert` makes a file of %s that runs here", quoted(path));
    }
    set_variable(WEIGHTS_VARIABLE, "1");
    load_tensor_types(launched_program());
    const model source = open_model(path);
    const bool header_only = getenv(SURVEY_VARIABLE) != nullptr;
    uint64_t stamp = TQ_MATRIX_LAYOUT;
    for (int i = 0; i < source.paths.count; i++) {
        stamp = tq_mix(stamp + file_stamp(source.paths.items[i]));
    }
    const char *folder =
        cache_path(format("%s/%016llx/%016llx", header_only ? "headers" : "weights",
                          (unsigned long long)hash_of(absolute_path(path)), (unsigned long long)stamp));
    if (!try_map_file(format("%s/keys", folder)).data || !try_map_file(format("%s/tensors", folder)).data) {
        write_copy(&source, folder, header_only);
    }
    return link_shards(folder, name_of(path));
}
