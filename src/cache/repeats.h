// Attention averages values, and their errors with them. But equal values get equal codes, so the errors of a token
// that is repeated many times would add up instead. Such values get a little noise before they are coded, different
// for each, which makes their errors independent.
#pragma once

#include "cache/mirror.h"

// How many of the first slots that are about to be packed are compared with each other. They are listed by lineage and
// then by age.
int tq_repeat_group(const tq_cache *cache, const int32_t *slots, int count);

// Changes one head of the values of such slots, on a CPU.
void tq_dither_slots(const tq_cache *cache, const int32_t *slots, int count, int head);

// The same for all heads of imported values that are about to be coded for the first time.
void tq_dither_rows(const tq_cache *cache, const tq_transfer *values);
