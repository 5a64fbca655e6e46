#pragma once

#include <stdint.h>
#include <string.h>

// Shrinks a range to its whole pages, and returns their bytes.
static inline size_t tq_whole_pages(char **start, size_t bytes, size_t page) {
    const size_t head = (page - (uintptr_t)*start % page) % page;
    *start += head < bytes ? head : bytes;
    return bytes > head ? (bytes - head) / page * page : 0;
}

// Zeroes what lies in a range before and after a part of it.
static inline void tq_zero_around(char *start, size_t bytes, char *part, size_t part_bytes) {
    memset(start, 0, (size_t)(part - start));
    memset(part + part_bytes, 0, bytes - (size_t)(part - start) - part_bytes);
}
