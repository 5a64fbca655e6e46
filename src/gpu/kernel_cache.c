#include "gpu/kernel_cache.h"

#include "gpu/gpu.h"

#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_PATH = 4096, LARGEST_CODE = 64 << 20 };

// A file starts with these. Two writers write the same bytes, and a reader ignores a file that is not yet whole.
typedef struct {
    uint64_t bytes;
    uint64_t hash;
} header;

static FILE *open_file(const char *key, const char *mode) {
    const char *folder = getenv(TQ_KERNEL_CACHE_VARIABLE);
    const uint64_t name = tq_hash(tq_hash(0, tq_kernel_source, strlen(tq_kernel_source)), key, strlen(key));
    char path[LONGEST_PATH];
    const bool named =
        folder && *folder && snprintf(path, sizeof path, "%s/%016llx", folder, (unsigned long long)name) < LONGEST_PATH;
    return named ? fopen(path, mode) : nullptr;
}

tq_machine_code tq_kernel_cache_read(const char *key) {
    FILE *file = open_file(key, "rb");
    header found = {};
    char *data = file && fread(&found, sizeof found, 1, file) == 1 && found.bytes <= LARGEST_CODE
                     ? malloc(found.bytes + 1)
                     : nullptr;
    if (data && (fread(data, 1, found.bytes, file) != found.bytes || tq_hash(0, data, found.bytes) != found.hash)) {
        free(data);
        data = nullptr;
    }
    if (file) {
        fclose(file);
    }
    return (tq_machine_code){data, found.bytes};
}

void tq_kernel_cache_write(const char *key, tq_machine_code code) {
    FILE *file = open_file(key, "wb");
    if (file) {
        fwrite(&(header){code.bytes, tq_hash(0, code.data, code.bytes)}, sizeof(header), 1, file);
        fwrite(code.data, 1, code.bytes, file);
        fclose(file);
    }
}
