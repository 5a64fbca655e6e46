#include "cli/imatrix.h"

#include "cli/files.h"
#include "cli/tensor_types.h"

#include <math.h>
#include <string.h>

typedef struct {
    const char *name;
    gguf_span sums; // floats, perhaps unaligned
} entry;

struct imatrix {
    const char *path;
    entry *entries;
    size_t count;
};

[[noreturn]] static void fail_on(const imatrix *file, const char *cause) {
    fail("cannot read the importance matrix %s: %s", quoted(file->path), cause);
}

static void read_gguf(imatrix *to, gguf_span file) {
    static const char ending[] = ".in_sum2";
    gguf_header header;
    const char *error = gguf_parse(file, &header);
    if (error) {
        fail_on(to, error);
    }
    to->entries = allocate(header.tensor_count, sizeof *to->entries);
    for (const gguf_tensor *tensor = header.tensors; tensor < header.tensors + header.tensor_count; tensor++) {
        const char *end = strrchr(tensor->name, '.');
        if (end && strcmp(end, ending) == 0) {
            if (tensor->type != TYPE_F32 || tensor->elements > tensor->span / sizeof(float)) {
                fail_on(to, "it is cut short, or its sums are not floats");
            }
            const gguf_span sums = {file.data + header.data_start + tensor->offset, tensor->elements * sizeof(float)};
            to->entries[to->count++] = (entry){trimmed(tensor->name, (size_t)(end - tensor->name)), sums};
        }
    }
    gguf_free(&header);
}

static gguf_span take(const imatrix *file, gguf_span *rest, uint64_t size) {
    if (size > rest->size) {
        fail_on(file, "it is cut short, or is not one that llama-imatrix wrote");
    }
    *rest = (gguf_span){rest->data + size, rest->size - size};
    return (gguf_span){rest->data - size, size};
}

static uint64_t take_count(const imatrix *file, gguf_span *rest) {
    uint32_t count;
    memcpy(&count, take(file, rest, sizeof count).data, sizeof count);
    return count;
}

// A count of entries, each with a name, a count of calls, and sums.
static void read_legacy(imatrix *to, gguf_span rest) {
    const uint64_t count = take_count(to, &rest);
    take(to, &(gguf_span){rest.data, rest.size}, count * 3 * sizeof(uint32_t));
    for (to->entries = allocate(count, sizeof *to->entries); to->count < count; to->count++) {
        const gguf_span name = take(to, &rest, take_count(to, &rest));
        take_count(to, &rest);
        to->entries[to->count] = (entry){trimmed((const char *)name.data, name.size),
                                         take(to, &rest, take_count(to, &rest) * sizeof(float))};
    }
}

imatrix *read_imatrix(const char *path) {
    imatrix *made = allocate(1, sizeof *made);
    const gguf_span file = map_file(path);
    made->path = path;
    (file.size >= 4 && memcmp(file.data, "GGUF", 4) == 0 ? read_gguf : read_legacy)(made, file);
    if (made->count == 0) {
        fail_on(made, "it has no sums of activations");
    }
    return made;
}

// Only the ratios within a matrix matter, so each row is brought to a mean of 1. An expert that saw no token is all
// ones.
static void normalise(const imatrix *file, float *row, size_t columns) {
    double sum = 0;
    for (size_t i = 0; i < columns; i++) {
        if (!isfinite(row[i]) || row[i] < 0) {
            fail_on(file, "it has a sum that is negative or not finite");
        }
        sum += row[i];
    }
    for (size_t i = 0; i < columns; i++) {
        row[i] = sum > 0 ? (float)(row[i] / sum * (double)columns) : 1;
    }
}

const float *importance_of(const imatrix *from, const gguf_tensor *tensor) {
    for (const entry *found = from->entries; found < from->entries + from->count; found++) {
        if (strcmp(found->name, tensor->name) != 0) {
            continue;
        }
        const size_t count = tensor->elements / tensor->shape[1];
        if (found->sums.size != count * sizeof(float)) {
            fail_on(from, format("its size for %s is not this model's", quoted(tensor->name)));
        }
        float *rows = memcpy(allocate(count, sizeof *rows), found->sums.data, found->sums.size);
        for (size_t first = 0; first < count; first += tensor->shape[0]) {
            normalise(from, rows + first, tensor->shape[0]);
        }
        return rows;
    }
    return nullptr;
}
