// A router starts its children itself, from presets that it reads. It gets a translated copy of them.
#pragma once

#include "cli/options.h"

// Writes the copy into the cache folder and returns its path. As in llama.cpp, presets override the environment and
// flags override presets. The devices that the copy names are added to `pairs`. The models share
// one environment, so `slots` is raised to the most that any of them has.
const char *translate_presets(const char *path, options environment, options flags, list *pairs, int *slots);
