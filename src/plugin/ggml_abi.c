// Picks the layout of the host's tables. Versions alone cannot tell, since tables have changed within one, so the
// version, the exported functions and a probe must all agree.
#include "plugin/ggml_abi.h"

#include "system/runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define VERSION(major, minor, patch) ((major) * 1000000L + (minor) * 1000L + (patch))

enum { MARKERS = 3, PROBE_SLOTS = 64 };

host_functions ggml;
host_layout abi;

// Each came with a layout.
static const char *const markers[MARKERS] = {"ggml_backend_tensor_set_2d", "ggml_backend_buft_alloc_buffer_n",
                                             "ggml_backend_tensor_set_n"};

static const struct {
    host_layout layout;
    long first_version;
    long last_version;
} layouts[MARKERS] = {
    {{"b8738", 2, sizeof(host_older_type_table), sizeof(host_older_buffer_table)},
     VERSION(0, 9, 11),
     VERSION(0, 27, 999)},
    {{"v0.7.0", 3, sizeof(host_type_table), sizeof(host_older_buffer_table)}, VERSION(0, 25, 3), VERSION(0, 29, 999)},
    {{"v0.9.0", 3, sizeof(host_type_table), sizeof(host_buffer_table)}, VERSION(0, 27, 0), VERSION(1, 0, 0)},
};

// Returns the name of one that is missing, or nullptr.
static const char *find_functions(void) {
    const char *missing = nullptr;
#define FIND(result, name, ...)                                                                                        \
    *(void **)&ggml.name = tq_ggml_symbol("ggml_" #name);                                                              \
    missing = missing || ggml.name ? missing : "ggml_" #name;
    HOST_FUNCTIONS(FIND)
    return missing;
}

static long version_number(const char *text) {
    long number = 0;
    for (int part = 0; part < 3; part++) {
        char *end = nullptr;
        number = number * 1000 + strtol(text, &end, 10);
        text = end + (*end == '.');
    }
    return number;
}

// ggml's getters return a field of a struct. In one whose words point at themselves, that shows where the field is.
static bool probe_agrees(const host_layout *layout) {
    void *words[PROBE_SLOTS];
    for (int i = 0; i < PROBE_SLOTS; i++) {
        words[i] = &words[i];
    }
    const char *start = (const char *)words;
    host_device *cpu = ggml.backend_dev_by_type(HOST_DEVICE_CPU);
    return (const char *)ggml.backend_buft_get_device((void *)words) == start + layout->type_table_bytes &&
           (const char *)ggml.backend_buffer_get_type((void *)words) == start + layout->buffer_table_bytes &&
           (const char *)ggml.backend_get_device((void *)words) == start + offsetof(host_backend, device) &&
           (const char *)ggml.backend_dev_backend_reg((void *)words) == start + offsetof(host_device, reg) &&
           ggml.backend_dev_backend_reg(cpu)->api_version == layout->api_version;
}

abi_verdict abi_bind(char *why, size_t size) {
    const char *missing = find_functions();
    int present = 0;
    while (present < MARKERS && tq_ggml_symbol(markers[present])) {
        present++;
    }
    if (!ggml.version) {
        snprintf(why, size, "this llama.cpp is static or very old: it exports no ggml_version for a plug-in to find");
        return ABI_REFUSED;
    }
    const long version = version_number(ggml.version());
    const bool is_newer = present == MARKERS && version > layouts[MARKERS - 1].last_version;
    if (present == 0 && version <= layouts[0].first_version) {
        snprintf(why, size, "this llama.cpp, with ggml %s, is older than b8738", ggml.version());
    } else if (missing) {
        snprintf(why, size, "this llama.cpp, with ggml %s, lacks %s", ggml.version(), missing);
    } else if (!ggml.backend_dev_by_type(HOST_DEVICE_CPU)) {
        snprintf(why, size, "this llama.cpp has loaded no CPU backend");
    } else if (present == 0 || version < layouts[present - 1].first_version ||
               (version > layouts[present - 1].last_version && !is_newer) ||
               !probe_agrees(&layouts[present - 1].layout)) {
        snprintf(why, size, "this llama.cpp, with ggml %s, has tables in a layout that we do not know", ggml.version());
    } else {
        abi = layouts[present - 1].layout;
        return is_newer ? ABI_NEWER : ABI_KNOWN;
    }
    return ABI_REFUSED;
}

void abi_make_buffer_type(host_buffer_type *type, host_type_table table, host_device *device) {
    const host_older_type_table older = {table.get_name,     table.alloc_buffer,   table.get_alignment,
                                         table.get_max_size, table.get_alloc_size, table.is_host};
    *type = (host_buffer_type){};
    memcpy(type, abi.type_table_bytes == sizeof older ? (const void *)&older : (const void *)&table,
           abi.type_table_bytes);
    type->rest[abi.type_table_bytes / sizeof(void *) - 1] = device;
}

// ggml takes the table by value, so the call itself differs.
host_buffer *abi_make_buffer(host_buffer_type *type, host_buffer_table table, void *context, size_t size) {
    void *make = tq_ggml_symbol("ggml_backend_buffer_init");
    if (!make) {
        return nullptr;
    }
    if (abi.buffer_table_bytes == sizeof table) {
        return ((host_buffer * (*)(host_buffer_type *, host_buffer_table, void *, size_t)) make)(type, table, context,
                                                                                                 size);
    }
    host_older_buffer_table older;
    memcpy(&older, &table, sizeof older);
    return ((host_buffer * (*)(host_buffer_type *, host_older_buffer_table, void *, size_t)) make)(type, older, context,
                                                                                                   size);
}
