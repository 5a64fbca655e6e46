// Joins what several runs of llama-bench printed into one table, list or array.
#pragma once

#include "cli/text.h"

// `kind` is a value of llama-bench's -o.
void print_merged(const char *kind, list outputs);
