// Compiling the kernels takes seconds, so their machine code is kept in the folder that a variable names, if it is set.
#pragma once

#include <stddef.h>

typedef struct {
    char *data; // the caller frees it
    size_t bytes;
} tq_machine_code;

// `key` names the device and the compiler. Nothing, if the file is missing or damaged.
tq_machine_code tq_kernel_cache_read(const char *key);
void tq_kernel_cache_write(const char *key, tq_machine_code code);
