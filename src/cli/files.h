// Paths and files. Failures stop the command with a message.
#pragma once

#include "cli/text.h"
#include "system/os.h"
#include "weights/gguf.h"

#include <stdint.h>
#include <stdio.h>

const char *own_path(void);
char *folder_of(const char *path);
const char *name_of(const char *path);
bool is_executable(const char *path);

// In the user's cache folder for turboquant, which need not exist.
char *cache_path(const char *name);
void make_folders(const char *path);
const char *try_make_folders(const char *path); // returns the one that it could not make, or nullptr
uint64_t free_disk_bytes(const char *folder);

// A file that is installed with the command, by its path from the command's folder.
char *own_file(const char *relative_path);

// Empty, with errno set, if the file cannot be read.
gguf_span try_map_file(const char *path);
gguf_span map_file(const char *path);

// A text's lines, trimmed, with no byte order mark. Refuses what is not UTF-8 text of up to 16 MiB.
list read_lines(const char *path);

char *absolute_path(const char *path);
bool is_same_file(const char *a, const char *b);

// A number that changes when the file does.
uint64_t file_stamp(const char *path);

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
