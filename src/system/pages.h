// Zeroed memory that costs nothing until it is written.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// For memory that will fill up: fails if the system could never provide it.
void *tq_pages_allocate(size_t bytes);

// For memory of which little will be used: takes address space only.
void *tq_pages_reserve(size_t bytes);

// Gives back a range's whole pages, if it can. Those of a mapped file are read again when needed; others are lost.
bool tq_pages_release(const void *start, size_t bytes);

// Zeroes a range and gives its whole pages back to the system.
void tq_pages_discard(void *start, size_t bytes);

void tq_pages_free(void *start, size_t bytes);
