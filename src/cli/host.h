// Finding llama.cpp's programs, and getting them to load the plug-in.
#pragma once

#include "cli/model.h"
#include "cli/processes.h"

// A path is used as it is. A name is looked up on PATH, then in the host that `make host` builds.
char *find_program(const char *name);

// Sets the variables by which llama.cpp loads the plug-in with these devices.
void load_plugin_with(list devices);

// Asks the program for its devices, and stops with the cause unless `ours` is among them. Returns the stock ones.
list check_plugin_loads(const char *program, const char *ours);

// The last few lines of a program's output, indented, for an error message.
char *last_lines(const char *output);
