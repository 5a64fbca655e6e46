#include "cli/rewrite.h"

#include "cli/processes.h"
#include "codec/numbers.h"
#include "settings/settings.h"
#include "system/runtime.h"
#include "weights/matrix.h"

#include <stdatomic.h>
#include <stdlib.h>

enum { VALUES_PER_PIECE = 1 << 18, SECONDS_BETWEEN_NOTES = 2 };

typedef struct {
    uint8_t *data;
    size_t size;
} bytes;

// A piece is some rows of one matrix.
typedef struct {
    const rewrite_job *job;
    output_file file;
    uint64_t *offsets;      // by tensor, in the file
    uint64_t *first_pieces; // by tensor, and one more
    atomic_ullong next_piece;
    rewrite_totals *totals; // by thread
} writer;

static size_t written_tensors(const rewrite_job *job) {
    return job->part == KEYS_SHARD ? 0 : job->source->tensor_count;
}

static tensor_type stored_type(tensor_plan plan) {
    return plan.carried ? TQ_CARRIER_TYPE : plan.type;
}

static uint64_t tensor_bytes(const gguf_tensor *tensor, tensor_type type) {
    return rows_of(tensor) * row_bytes_of(type, tensor->shape[0]);
}

rewrite_totals measure_rewrite(const rewrite_job *job) {
    rewrite_totals totals = {};
    for (size_t i = 0; i < written_tensors(job); i++) {
        const model_tensor *tensor = &job->source->tensors[i];
        totals.source_bytes += tensor_bytes(tensor->header, tensor->type);
        totals.bytes += tensor_bytes(tensor->header, job->plans[i].type);
    }
    return totals;
}

// ---- The header ----

static void put(bytes *to, const void *data, size_t size) {
    if (to->data) {
        memcpy(to->data + to->size, data, size);
    }
    to->size += size;
}

static void put_number(bytes *to, uint64_t number, size_t size) {
    put(to, &number, size); // GGUF and every CPU that we run on are little-endian
}

static void put_name(bytes *to, const char *name) {
    put_number(to, strlen(name), 8);
    put(to, name, strlen(name));
}

// Returns 1, for the count of keys.
static uint64_t put_key(bytes *to, const char *key, uint32_t type, uint64_t value) {
    put_name(to, key);
    put_number(to, type, 4);
    put_number(to, value, type == GGUF_U16 ? 2 : 4);
    return 1;
}

// Returns the count of keys.
static uint64_t put_keys(bytes *to, const rewrite_job *job, size_t alignment) {
    const gguf_header *header = &job->source->header;
    const bool typed = job->file_type >= 0;
    uint64_t count = 0;
    for (size_t i = 0; i < header->entry_count && job->part != TENSORS_SHARD; i++) {
        const gguf_entry *entry = &header->entries[i];
        const bool is_type =
            gguf_equals(entry->key, "general.file_type") || gguf_equals(entry->key, "general.quantization_version");
        const bool is_split = entry->key.size > 6 && memcmp(entry->key.data, "split.", 6) == 0;
        if (!is_split && !(is_type && typed) && !gguf_equals(entry->key, "general.alignment")) {
            put(to, entry->whole.data, entry->whole.size);
            count++;
        }
    }
    if (typed) {
        count += put_key(to, "general.quantization_version", GGUF_U32, 2);
        count += put_key(to, "general.file_type", GGUF_U32, (uint64_t)job->file_type);
    }
    if (job->part != WHOLE_MODEL) {
        count += put_key(to, "general.alignment", GGUF_U32, alignment);
        count += put_key(to, "split.no", GGUF_U16, job->part == TENSORS_SHARD);
        count += put_key(to, "split.count", GGUF_U16, 2);
        count += put_key(to, "split.tensors.count", GGUF_I32, job->source->tensor_count);
    }
    return count;
}

// Only measures if `to` has no data. `offsets` gets where each tensor starts in the file, and then the file's size.
static void put_header(bytes *to, const rewrite_job *job, uint64_t *offsets) {
    const size_t alignment = job->part == WHOLE_MODEL ? GGUF_ALIGNMENT : TQ_MATRIX_ALIGNMENT;
    const size_t count = written_tensors(job);
    put(to, "GGUF\3\0\0", 8);
    put_number(to, count, 8);
    put_number(to, put_keys(&(bytes){}, job, alignment), 8);
    put_keys(to, job, alignment);
    offsets[0] = 0;
    for (size_t i = 0; i < count; i++) {
        const gguf_tensor *tensor = job->source->tensors[i].header;
        put_name(to, tensor->name);
        put_number(to, tensor->dims, 4);
        put(to, tensor->shape, tensor->dims * sizeof *tensor->shape);
        put_number(to, stored_type(job->plans[i]), 4);
        put_number(to, offsets[i], 8);
        offsets[i + 1] =
            offsets[i] + TQ_CEIL_DIV(tensor_bytes(tensor, stored_type(job->plans[i])), alignment) * alignment;
    }
    for (size_t i = 0; i <= count; i++) {
        offsets[i] += TQ_CEIL_DIV(to->size, alignment) * alignment;
    }
}

// ---- The tensors ----

static size_t rows_per_piece(const gguf_tensor *tensor) {
    return TQ_CEIL_DIV(TQ_CEIL_DIV(VALUES_PER_PIECE, tensor->shape[0]), TQ_GROUP) * TQ_GROUP;
}

static uint64_t pieces_per_matrix(const gguf_tensor *tensor) {
    return TQ_CEIL_DIV(tensor->shape[1], rows_per_piece(tensor));
}

static double squared_distance(const float *a, const float *b, size_t count) {
    float lanes[TQ_GROUP] = {};
    double sum = 0;
    for (size_t first = 0; first < count; first += TQ_GROUP) {
        for (size_t i = 0; i < TQ_MIN(count - first, TQ_GROUP); i++) {
            const float difference = a[first + i] - (b ? b[first + i] : 0);
            lanes[i] += difference * difference;
        }
    }
    for (size_t i = 0; i < TQ_GROUP; i++) {
        sum += lanes[i];
    }
    return sum;
}

static void convert_rows(const model_tensor *tensor, tensor_plan plan, const uint8_t *from, size_t rows, uint8_t *to,
                         rewrite_totals *totals) {
    const size_t columns = tensor->header->shape[0];
    float *values = reallocate(nullptr, 2 * rows * columns, sizeof *values);
    float *decoded = values + rows * columns;
    decode_rows(tensor->type, from, rows, columns, values);
    const double energy = squared_distance(values, nullptr, rows * columns);
    if (!isfinite(energy)) {
        fail("%s holds values that are not finite, so the model is damaged", quoted(tensor->header->name));
    }
    encode_rows(plan.type, values, rows, columns, plan.importance, to);
    decode_rows(plan.type, to, rows, columns, decoded);
    totals->energy += energy;
    totals->error += squared_distance(values, decoded, rows * columns);
    free(values);
}

static void write_piece(const writer *out, size_t index, uint64_t piece, rewrite_totals *totals) {
    const model_tensor *tensor = &out->job->source->tensors[index];
    const gguf_tensor *header = tensor->header;
    tensor_plan plan = out->job->plans[index];
    const size_t matrix = piece / pieces_per_matrix(header);
    const size_t first = piece % pieces_per_matrix(header) * rows_per_piece(header);
    const size_t rows = TQ_MIN(header->shape[1] - first, rows_per_piece(header));
    const size_t source_row = row_bytes_of(tensor->type, header->shape[0]);
    const size_t row_bytes = row_bytes_of(plan.type, header->shape[0]);
    const uint8_t *from = tensor->data + (matrix * header->shape[1] + first) * source_row;
    uint8_t *made = reallocate(nullptr, rows, row_bytes);
    uint64_t offset = (matrix * header->shape[1] + first) * row_bytes;
    if (plan.carried) {
        const tq_matrix_shape shape = {weight_type_of(plan.type), header->shape[1], header->shape[0] / TQ_BLOCK};
        uint8_t mark[TQ_MARK_BYTES];
        for (size_t row = 0; row < rows; row += TQ_GROUP) {
            tq_group_pack(
                (tq_group){shape.type, from + row * row_bytes, tq_group_rows(shape, first + row), shape.blocks},
                made + row * row_bytes);
        }
        tq_mark_write(shape.type, mark);
        write_at(out->file, out->offsets[index] + tq_mark_offset(shape, matrix), mark, first == 0 ? sizeof mark : 0);
        offset = tq_group_offset(shape, matrix, first);
    } else if (plan.type != tensor->type) {
        plan.importance = plan.importance ? plan.importance + matrix * header->shape[0] : nullptr;
        convert_rows(tensor, plan, from, rows, made, totals);
    } else {
        memcpy(made, from, rows * row_bytes);
    }
    write_at(out->file, out->offsets[index] + offset, made, rows * row_bytes);
    tq_pages_release(from, rows * source_row);
    free(made);
}

static void write_pieces(void *data, int thread, int) {
    writer *out = data;
    const size_t tensors = written_tensors(out->job);
    double last_note = tq_seconds();
    size_t index = 0;
    for (uint64_t piece = out->next_piece++; piece < out->first_pieces[tensors]; piece = out->next_piece++) {
        while (piece >= out->first_pieces[index + 1]) {
            index++;
        }
        write_piece(out, index, piece - out->first_pieces[index], &out->totals[thread]);
        if (thread == 0 && tq_seconds() - last_note > SECONDS_BETWEEN_NOTES) {
            last_note = tq_seconds();
            note("%3.0f%%, tensor %zu of %zu", 100.0 * (double)piece / (double)out->first_pieces[tensors], index + 1,
                 tensors);
        }
    }
}

static void check_target(const rewrite_job *job, const char *path, uint64_t needed) {
    for (int i = 0; i < job->source->paths.count; i++) {
        if (is_same_file(job->source->paths.items[i], path)) {
            refuse("the output %s is the input; give it another name", quoted(path));
        }
    }
    const uint64_t available = free_disk_bytes(folder_of(path));
    if (needed > available) {
        fail("%s needs %.0f MiB, and its disk has %.0f free", quoted(path), (double)needed / MIB,
             (double)available / MIB);
    }
}

rewrite_totals rewrite_model(const rewrite_job *job, const char *path) {
    const size_t tensors = written_tensors(job);
    rewrite_totals totals = measure_rewrite(job);
    writer out = {.job = job,
                  .offsets = allocate(tensors + 1, sizeof(uint64_t)),
                  .first_pieces = allocate(tensors + 1, sizeof(uint64_t))};
    bytes header = {};
    put_header(&header, job, out.offsets);
    check_target(job, path, header.size + (job->header_only ? 0 : totals.bytes));
    header = (bytes){allocate(header.size, 1), 0};
    put_header(&header, job, out.offsets);
    for (size_t i = 0; i < tensors && !job->header_only; i++) {
        const gguf_tensor *tensor = job->source->tensors[i].header;
        out.first_pieces[i + 1] = out.first_pieces[i] + pieces_per_matrix(tensor) * tensor->shape[2] * tensor->shape[3];
    }
    out.totals = allocate((size_t)job->threads, sizeof *out.totals);
    out.file = start_output(path, out.offsets[tensors]);
    write_at(out.file, 0, header.data, header.size);
    run_threads(job->threads, write_pieces, &out);
    finish_output(out.file, false);
    for (int i = 0; i < job->threads; i++) {
        totals.energy += out.totals[i].energy;
        totals.error += out.totals[i].error;
    }
    return totals;
}

void print_rewrite(const rewrite_job *job, rewrite_totals totals) {
    double values = 0;
    list counts = {};
    for (tensor_type type = 0; type <= TQ_WRITTEN_ID + TQ4_1S; type++) {
        size_t count = 0;
        for (size_t i = 0; i < job->source->tensor_count; i++) {
            count += job->plans[i].type == type;
            values += job->plans[i].type == type ? (double)job->source->tensors[i].header->elements : 0;
        }
        PUSH(&counts, count ? format("%zu %s", count, tensor_type_name(type)) : nullptr);
    }
    printf("tensors: %s\n", join(counts, ", "));
    printf("size: %.2f MiB to %.2f MiB (%+.1f%%), %.2f bits per weight\n", (double)totals.source_bytes / MIB,
           (double)totals.bytes / MIB, 100 * ((double)totals.bytes / (double)totals.source_bytes - 1),
           8 * (double)totals.bytes / values);
    if (totals.energy > 0) {
        printf("error added: %.3f%% RMS, in the tensors that changed\n", 100 * sqrt(totals.error / totals.energy));
    }
}
