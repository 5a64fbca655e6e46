#include "gpu/hiprtc.h"

#include "gpu/cuda_api.h"
#include "gpu/open.h"

#include <stdio.h>
#include <stdlib.h>

enum { LONGEST_PATH = 4096, LARGEST_CODE = 64 << 20 };

static const char LIBRARY_NAMES[] = TQ_BY_SYSTEM(
    "libhiprtc.so.7 libhiprtc.so.6 libhiprtc.so.5 /opt/rocm/lib/libhiprtc.so", "libhiprtc.dylib",
    "hiprtc07.dll hiprtc0702.dll hiprtc0701.dll hiprtc0700.dll hiprtc0604.dll hiprtc0602.dll hiprtc0601.dll");

#define LOAD(ours, cuda, hip, ...) tq_gpu_find_call(gpu, library, #hip, &calls.ours);

tq_machine_code tq_hiprtc_compile(tq_gpu *gpu) {
    struct {
        HIPRTC_CALLS(DECLARE_CALL)
    } calls;
    void *library = tq_gpu_open_library(gpu, LIBRARY_NAMES);
    HIPRTC_CALLS(LOAD)
    tq_machine_code code = {};
    void *program = nullptr;
    if (gpu->failed || calls.create_program(&program, tq_kernel_source, "turboquant.cu", 0, nullptr, nullptr) != 0) {
        tq_gpu_fail(gpu, "hiprtc does not take the kernels' source");
        return code;
    }
    const char *options[] = {"-std=c++17", "-O3"};
    const bool compiled = calls.compile(program, 2, options) == 0;
    if ((compiled ? calls.get_code_size : calls.get_log_size)(program, &code.bytes) == 0) {
        code.data = calloc(code.bytes + 1, 1);
    }
    if (!code.data || (compiled ? calls.get_code : calls.get_log)(program, code.data) != 0 || !compiled) {
        tq_gpu_fail(gpu, "the kernels do not compile for %s: %s", gpu->description,
                    code.data && !compiled ? code.data : "");
    }
    calls.destroy_program(&program);
    return code;
}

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
