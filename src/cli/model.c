#include "cli/model.h"

#include "cli/files.h"

#include <string.h>

enum { LONGEST_ROW = 1 << 24, MOST_SHARDS = 99999 };

gguf_header read_header(const char *path) {
    gguf_header header;
    const char *error = gguf_parse(map_file(path), &header);
    if (error) {
        fail("cannot read the model %s: %s", quoted(path), error);
    }
    return header;
}

// As much of the header as can be read.
static gguf_header try_header(const char *path) {
    gguf_header header = {};
    const gguf_span file = path ? try_map_file(path) : (gguf_span){};
    if (file.data) {
        gguf_parse(file, &header);
    }
    return header;
}

int count_layers(const char *path) {
    gguf_header header = try_header(path);
    const uint64_t layers = gguf_model_number(&header, "block_count", 0);
    gguf_free(&header);
    return layers < INT16_MAX ? (int)layers : 0;
}

// Empty if the file is one of several and is not named as the first.
static list shard_paths(const char *path, const gguf_header *header) {
    const uint64_t count = gguf_number(header, "split.count", 1);
    list paths = {};
    if (count <= 1) {
        push(&paths, path);
        return paths;
    }
    const char *ending = format("-00001-of-%05llu.gguf", (unsigned long long)count);
    const size_t stem = strlen(path) - strlen(ending);
    const bool is_first = count <= MOST_SHARDS && strlen(path) >= strlen(ending) && strcmp(path + stem, ending) == 0;
    for (int shard = 1; is_first && shard <= (int)count; shard++) {
        push(&paths, format("%.*s-%05d-of-%05d.gguf", (int)stem, path, shard, (int)count));
    }
    return paths;
}

bool has_tq_weights(const char *path) {
    gguf_header header = try_header(path);
    const list paths = shard_paths(path, &header);
    bool found = tq_has_private_types(&header);
    for (int i = 1; i < paths.count && !found; i++) {
        gguf_free(&header);
        header = try_header(paths.items[i]);
        found = tq_has_private_types(&header);
    }
    gguf_free(&header);
    return found;
}

static void add_tensors(model *to, const char *path, const gguf_header *shard, unsigned schemes) {
    to->tensors = reallocate(to->tensors, to->tensor_count + shard->tensor_count, sizeof *to->tensors);
    for (const gguf_tensor *tensor = shard->tensors; tensor < shard->tensors + shard->tensor_count; tensor++) {
        const tensor_type type = tq_written_id(tensor, schemes);
        const size_t row_bytes = tensor->shape[0] <= LONGEST_ROW ? row_bytes_of(type, tensor->shape[0]) : 0;
        if (row_bytes == 0 || tensor->elements == 0) {
            fail("cannot read the model %s: %s is empty, has an unknown type, or has rows that its type cannot hold "
                 "or of more than %d",
                 quoted(path), quoted(tensor->name), LONGEST_ROW);
        }
        if (rows_of(tensor) * row_bytes > tensor->span) {
            fail("cannot read the model %s: it is cut short in %s", quoted(path), quoted(tensor->name));
        }
        to->tensors[to->tensor_count++] =
            (model_tensor){tensor, type, shard->file.data + shard->data_start + tensor->offset};
    }
}

model open_model(const char *path) {
    model opened = {.header = read_header(path)};
    opened.paths = shard_paths(path, &opened.header);
    if (opened.paths.count == 0) {
        fail("%s is a shard of a split model; give the first, whose name ends in -00001-of-N.gguf", quoted(path));
    }
    gguf_header *shards = allocate((size_t)opened.paths.count, sizeof *shards);
    unsigned schemes = TQ_ALL_SCHEMES;
    for (int i = 0; i < opened.paths.count; i++) {
        shards[i] = i == 0 ? opened.header : read_header(opened.paths.items[i]);
        schemes = tq_schemes_that_fit(&shards[i], schemes);
        if (opened.paths.count > 1 && gguf_number(&shards[i], "split.no", 0) != (uint64_t)i) {
            fail("%s is not shard %d of its model", quoted(opened.paths.items[i]), i + 1);
        }
        if (!schemes) {
            fail("cannot read the model %s: it has tensor types that are not llama.cpp's, and their sizes fit no "
                 "numbering of TQ3_1S and TQ4_1S; it is cut short, or comes from another fork",
                 quoted(opened.paths.items[i]));
        }
    }
    for (int i = 0; i < opened.paths.count; i++) {
        add_tensors(&opened, opened.paths.items[i], &shards[i], schemes);
    }
    if (opened.paths.count > 1 && gguf_number(&opened.header, "split.tensors.count", 0) != opened.tensor_count) {
        fail("the shards of %s do not have the tensors that the first one counts", quoted(path));
    }
    return opened;
}
