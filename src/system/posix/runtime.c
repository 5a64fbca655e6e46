#include "system/runtime.h"

#include "system/whole_pages.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

static void *map(void *place, size_t bytes, int flags) {
    void *start = mmap(place, bytes ? bytes : 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | flags, -1, 0);
    return start == MAP_FAILED ? nullptr : start;
}

void *tq_pages_allocate(size_t bytes) {
    return map(nullptr, bytes, 0);
}

void *tq_pages_reserve(size_t bytes) {
    void *start = map(nullptr, bytes, MAP_NORESERVE);
#ifdef MADV_NOHUGEPAGE
    if (start) {
        // One huge page would outweigh what most of these ranges ever hold.
        madvise(start, bytes, MADV_NOHUGEPAGE);
    }
#endif
    return start;
}

void *tq_pages_set_aside(size_t bytes) {
    return tq_pages_reserve(bytes);
}

bool tq_pages_commit(void *, size_t) {
    return true;
}

void tq_pages_release(const void *start, size_t bytes) {
    char *first = (char *)start;
    const size_t whole = tq_whole_pages(&first, bytes, (size_t)sysconf(_SC_PAGESIZE));
    madvise(first, whole, MADV_DONTNEED);
}

void tq_pages_discard(void *start, size_t bytes) {
    char *first = start;
    const size_t whole = tq_whole_pages(&first, bytes, (size_t)sysconf(_SC_PAGESIZE));
#ifdef __linux__
    const bool zeroed = whole > 0 && madvise(first, whole, MADV_DONTNEED) == 0;
#else
    const bool zeroed = whole > 0 && map(first, whole, MAP_FIXED); // only Linux's advice zeroes
#endif
    tq_zero_around(start, bytes, first, zeroed ? whole : 0);
}

void tq_pages_free(void *start, size_t bytes) {
    if (start) {
        munmap(start, bytes ? bytes : 1);
    }
}

void *tq_library_open(const char *name) {
    return dlopen(name, RTLD_NOW);
}

void *tq_library_loaded(const char *name) {
    return dlopen(name, RTLD_NOW | RTLD_NOLOAD);
}

void *tq_library_symbol(void *library, const char *name) {
    return dlsym(library, name);
}

void *tq_ggml_symbol(const char *name) {
    return dlsym(RTLD_DEFAULT, name);
}

bool tq_has_arm_dot_products(void) {
#if defined(__APPLE__)
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(__aarch64__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

double tq_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}
