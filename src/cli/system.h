// Everything that the command asks of the operating system. Failures stop the command with a message.
#pragma once

#include "cli/text.h"
#include "weights/gguf.h"

#include <stdint.h>
#include <stdio.h>

// ---- Files ----

const char *own_path(void);
char *folder_of(const char *path);
const char *name_of(const char *path);
bool is_executable(const char *path);

// In the user's cache folder for turboquant, which need not exist.
char *cache_path(const char *name);
void make_folders(const char *path);
uint64_t free_disk_bytes(const char *folder);

// Empty, with errno set, if the file cannot be read.
gguf_span try_map_file(const char *path);
gguf_span map_file(const char *path);

// A text's lines, trimmed, with no byte order mark. Refuses what is not UTF-8 text of up to 16 MiB.
list read_lines(const char *path);

char *absolute_path(const char *path);
bool is_same_file(const char *a, const char *b);

// A number that changes when the file does.
uint64_t file_stamp(const char *path);

// Keeps one that is there.
void make_link(const char *path, const char *target);

// A descriptor for reading, which stays open in the programs that we start.
int open_for_programs(const char *path);

// Removes all that a folder holds but `kept`.
void remove_others_in(const char *folder, const char *kept);

// A new empty file that is removed when the command ends, even by a signal, unless it has been renamed.
char *temporary_file(const char *prefix);

// A file that is written under a temporary name. What is never written reads as zeros.
typedef struct {
    const char *path;
    const char *temporary;
    int descriptor;
} output_file;

output_file start_output(const char *path, uint64_t size);
void write_at(output_file file, uint64_t offset, const void *data, size_t size); // from any thread
void finish_output(output_file file, bool secret);                               // only its owner may read a secret one

// Writes the whole file or none of it.
void write_file(const char *path, const char *text, size_t size, bool secret);

// ---- Programs ----

// NULL if no folder of PATH has it.
char *search_path(const char *name);

// A shared library that was built or installed with the program.
void *load_library_of(const char *program, const char *name);
void *find_symbol(void *library, const char *name);

// A NULL value removes the variable.
void set_variable(const char *name, const char *value);

_Noreturn void replace_process(list command);

typedef struct {
    list variables;                            // NAME=value, for this program only
    bool with_errors;                          // standard error is captured too, not passed through
    void (*on_output)(const char *all_so_far); // may be NULL
} capture_options;

typedef struct {
    char *output;
    int status; // 128 plus the signal, if one ended the program
} captured;

// Runs a program with no input. A signal that ends this command ends the program too.
captured capture(list command, capture_options options);

// ---- Time and threads ----

double seconds_now(void);
int processor_count(void);
bool errors_go_to_terminal(void);

// Calls `work` on `count` threads, and returns when all have finished.
void run_threads(int count, void (*work)(void *data, int index, int count), void *data);
