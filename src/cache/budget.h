// Shares the window's slots out among sequences. A sequence that stops growing may be waiting its turn or may be gone;
// nothing tells us which. When the slots are short, these give way in turn:
//
//   1. the windows of idle sequences
//   2. half of the windows of sequences that run together
//   3. the first tokens of idle sequences
//   4. the rest of the running sequences' windows, and then their first tokens
//
// So a sequence that runs alone always has its whole window, whatever earlier ones left behind.
#pragma once

#include "cache/cache.h"

// Sets each lineage's `to_seal`, from counts that are up to date.
void tq_budget_plan(tq_cache *cache);
