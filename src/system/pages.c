#include "system/pages.h"

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static void *map(size_t bytes, int flags) {
    void *start = mmap(NULL, bytes ? bytes : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void *tq_pages_allocate(size_t bytes) {
    return map(bytes, 0);
}

void *tq_pages_reserve(size_t bytes) {
    void *start = map(bytes, MAP_NORESERVE);
    if (start) {
        // One huge page would outweigh what most of these ranges ever hold.
        madvise(start, bytes, MADV_NOHUGEPAGE);
    }
    return start;
}

// The bytes before a range's first whole page, and in its whole pages.
static size_t whole_pages(const void *start, size_t bytes, size_t *head) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    *head = (page - (uintptr_t)start % page) % page;
    return bytes > *head ? (bytes - *head) / page * page : 0;
}

bool tq_pages_release(const void *start, size_t bytes) {
    size_t head = 0;
    const size_t whole = whole_pages(start, bytes, &head);
    return whole > 0 && madvise((char *)start + head, whole, MADV_DONTNEED) == 0;
}

void tq_pages_discard(void *start, size_t bytes) {
    size_t head = 0;
    const size_t whole = whole_pages(start, bytes, &head);
    if (!tq_pages_release(start, bytes)) {
        memset(start, 0, bytes);
        return;
    }
    memset(start, 0, head);
    memset((char *)start + head + whole, 0, bytes - head - whole);
}

void tq_pages_free(void *start, size_t bytes) {
    if (start) {
        munmap(start, bytes ? bytes : 1);
    }
}
