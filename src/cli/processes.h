// Programs, their libraries and variables, and threads. Failures stop the command with a message.
#pragma once

#include "cli/files.h"

// nullptr if no folder of PATH has it.
char *search_path(const char *name);

// A shared library that was built or installed with the program. The first returns nullptr if there is none.
char *find_library_of(const char *program, const char *stem);
void *load_library_of(const char *program, const char *stem);
void *find_symbol(void *library, const char *name);

// A nullptr value removes the variable.
void set_variable(const char *name, const char *value);
list variables_set(void); // the names given to it so far

[[noreturn]] void replace_process(list command);

typedef struct {
    list variables;                            // NAME=value, or NAME to remove one, for this program only
    bool with_errors;                          // standard error is captured too, not passed through
    void (*on_output)(const char *all_so_far); // may be nullptr
} capture_options;

typedef struct {
    char *output;
    int status; // 128 plus the signal, if one ended the program
} captured;

// Runs a program with no input. A signal that ends this command ends the program too.
captured capture(list command, capture_options options);

bool errors_go_to_terminal(void);

// Calls `work` on `count` threads, and returns when all have finished.
void run_threads(int count, void (*work)(void *data, int index, int count), void *data);
