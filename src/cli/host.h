// Finding llama.cpp's programs, and getting them to load the plug-in.
#pragma once

#include "cli/model.h"
#include "cli/processes.h"

// The backends that `turboquant host` can build for, in the order in which their builds are looked for.
#define HOST_BACKENDS "cuda hip vulkan cpu"

char *host_folder(const char *backend);

// A path is used as it is. A name is looked up on PATH, then in the hosts that we build. nullptr if there is none.
char *try_find_program(const char *name);
char *find_program(const char *name);

bool is_rpc_server(const char *program);
bool is_bench(const char *program);
const char *plugin_path(void);

// Sets the variables by which llama.cpp loads the plug-in with the devices of these pairs.
void load_plugin_with(list pairs);

// Tells the plug-in how many sequences share a unified cache. `slots` is the count that -np gives, or 0.
void tell_sequences(const char *program, int slots);

// The last few lines of a program's output, indented, for an error message.
char *last_lines(const char *output);
