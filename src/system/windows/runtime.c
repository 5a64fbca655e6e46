#include "system/runtime.h"

#include "system/whole_pages.h"

#include <windows.h>

enum { PAGE_BYTES = 4096, FEATURE_ARM_DOT_PRODUCTS = 43 };

// Committed pages count against the page file, but take no memory until they are touched.
void *tq_pages_allocate(size_t bytes) {
    return VirtualAlloc(nullptr, bytes ? bytes : 1, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void *tq_pages_reserve(size_t bytes) {
    return tq_pages_allocate(bytes);
}

void *tq_pages_set_aside(size_t bytes) {
    return VirtualAlloc(nullptr, bytes ? bytes : 1, MEM_RESERVE, PAGE_READWRITE);
}

bool tq_pages_commit(void *start, size_t bytes) {
    return bytes == 0 || VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE);
}

// Unlocking pages that are not locked takes them out of the working set.
void tq_pages_release(const void *start, size_t bytes) {
    char *first = (char *)start;
    const size_t whole = tq_whole_pages(&first, bytes, PAGE_BYTES);
    VirtualUnlock(first, whole);
}

void tq_pages_discard(void *start, size_t bytes) {
    char *first = start;
    const size_t whole = tq_whole_pages(&first, bytes, PAGE_BYTES);
    const bool zeroed =
        whole > 0 && VirtualFree(first, whole, MEM_DECOMMIT) && VirtualAlloc(first, whole, MEM_COMMIT, PAGE_READWRITE);
    tq_zero_around(start, bytes, first, zeroed ? whole : 0);
}

void tq_pages_free(void *start, size_t) {
    if (start) {
        VirtualFree(start, 0, MEM_RELEASE);
    }
}

// With a path, the libraries that it needs are looked for beside it.
void *tq_library_open(const char *name) {
    char path[4 * MAX_PATH];
    const bool is_path =
        strpbrk(name, "/\\") && GetFullPathNameA(name, sizeof path, path, nullptr) - 1 < sizeof path - 1;
    return is_path ? LoadLibraryExA(path, nullptr, LOAD_WITH_ALTERED_SEARCH_PATH) : LoadLibraryA(name);
}

void *tq_library_loaded(const char *name) {
    return GetModuleHandleA(name);
}

void *tq_library_symbol(void *library, const char *name) {
    return (void *)GetProcAddress(library, name);
}

void *tq_ggml_symbol(const char *name) {
    const char *const modules[] = {"ggml-base.dll", "ggml.dll", "libggml-base.dll", "libggml.dll"};
    void *symbol = nullptr;
    for (size_t i = 0; !symbol && i < sizeof modules / sizeof *modules; i++) {
        const HMODULE module = GetModuleHandleA(modules[i]);
        symbol = module ? tq_library_symbol(module, name) : nullptr;
    }
    return symbol;
}

bool tq_has_arm_dot_products(void) {
    return IsProcessorFeaturePresent(FEATURE_ARM_DOT_PRODUCTS);
}

double tq_seconds(void) {
    LARGE_INTEGER ticks;
    LARGE_INTEGER rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}
