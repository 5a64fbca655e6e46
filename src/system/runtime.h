// What the library and the plug-in ask of the operating system. posix/ and windows/ each have all of it.
#pragma once

#include <stddef.h>

#if defined(_WIN32)
#define TQ_BY_SYSTEM(on_linux, on_macos, on_windows) on_windows
#define TQ_EXPORT __declspec(dllexport)
#elif defined(__APPLE__)
#define TQ_BY_SYSTEM(on_linux, on_macos, on_windows) on_macos
#else
#define TQ_BY_SYSTEM(on_linux, on_macos, on_windows) on_linux
#endif

#ifndef TQ_EXPORT
#define TQ_EXPORT __attribute__((visibility("default")))
#endif

// MinGW's "printf" means Microsoft's, which lacks %zu.
#define TQ_PRINTF(pattern, first) __attribute__((format(TQ_BY_SYSTEM(printf, printf, gnu_printf), pattern, first)))

// ---- Zeroed memory that costs nothing until it is written ----

// For memory that will fill up: fails if the system could never provide it.
void *tq_pages_allocate(size_t bytes);

// For memory of which little will be used: takes address space only, and on Windows a share of the page file.
void *tq_pages_reserve(size_t bytes);

// Windows counts those against its page file even while they are untouched. These count, and may be touched, only as
// far as they have been committed.
void *tq_pages_set_aside(size_t bytes);
bool tq_pages_commit(void *start, size_t bytes);

// Zeroes a range of such memory and gives its whole pages back to the system.
void tq_pages_discard(void *start, size_t bytes);

void tq_pages_free(void *start, size_t bytes);

// Says that a range will not be read soon. Pages of a mapped file are read again when needed; others may be lost.
void tq_pages_release(const void *start, size_t bytes);

// ---- Shared libraries, which are never unloaded ----

// nullptr if it cannot be loaded.
void *tq_library_open(const char *name);
void *tq_library_loaded(const char *name); // only if the process has it already
void *tq_library_symbol(void *library, const char *name);

// A function of the ggml that this process has loaded, or nullptr.
void *tq_ggml_symbol(const char *name);

// ---- The processor ----

bool tq_has_arm_dot_products(void);
double tq_seconds(void);
