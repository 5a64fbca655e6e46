// What the command asks of the operating system. posix/ and windows/ each have all of it. A call that fails returns
// false, nullptr or -1, and sets errno. Paths are UTF-8, and strings that are returned are the caller's.
#pragma once

#include "system/runtime.h"

#include <stdint.h>

#define OS_FOLDER_SEPARATORS TQ_BY_SYSTEM("/", "/", "/\\")
#define OS_PATH_SEPARATOR TQ_BY_SYSTEM(':', ':', ';')
#define OS_PROGRAM_ENDING TQ_BY_SYSTEM("", "", ".exe")
#define OS_TEMPORARY_VARIABLE TQ_BY_SYSTEM("TMPDIR", "TMPDIR", "TEMP")

// The user's cache folder is this variable's value with this ending, unless XDG_CACHE_HOME is set.
#define OS_HOME_VARIABLE TQ_BY_SYSTEM("HOME", "HOME", "LOCALAPPDATA")
#define OS_CACHE_IN_HOME TQ_BY_SYSTEM("/.cache", "/.cache", "")

// The names that a shared library may have, with %s for its stem.
#define OS_LIBRARY_PATTERNS                                                                                            \
    TQ_BY_SYSTEM("lib%s.so lib%s.so.1 lib%s.so.0", "lib%s.dylib lib%s.1.dylib lib%s.0.dylib", "%s.dll lib%s.dll")

// ---- Files ----

typedef struct {
    bool is_ordinary;
    bool is_folder;
    uint64_t size;
    uint64_t identity[2];
    uint64_t changed[2]; // a time that, unlike that of the contents, cannot be set back
} os_file_status;

bool os_status(const char *path, os_file_status *status);
bool os_can_run(const char *path);
char *os_own_path(void);
char *os_absolute_path(const char *path);
bool os_make_folder(const char *path);
bool os_free_bytes(const char *folder, uint64_t *bytes);

// Removes a file, an empty folder, or a link and not what it points to.
bool os_remove(const char *path);

// Maps an ordinary file that is not empty, for reading.
const void *os_map(const char *path, size_t size);

// Makes a path by which only this process and the programs that it starts can read `target`. On macOS, opening
// /dev/fd/N shares the descriptor's offset, so a second reader would start in the middle.
#define OS_HAS_PRIVATE_PATHS TQ_BY_SYSTEM(true, false, false)
char *os_private_path(const char *target);
bool os_link(const char *path, const char *target);

// Makes a new file that only its owner can read, with a name that replaces the XXXXXX at the end of `path`. It is
// removed when the process ends, even by a signal.
bool os_make_temporary(char *path);

int os_open_sized(const char *path, uint64_t size);
bool os_write_at(int file, uint64_t offset, const void *data, size_t size);

// Writes the file out, closes it, and renames it.
bool os_finish(int file, const char *from, const char *to, bool secret);

// ---- Programs ----

// A nullptr value removes the variable.
bool os_set_variable(const char *name, const char *value);

// From here on, and in a program that this one becomes, a write to a closed socket fails and does not end the process.
void os_survive_closed_sockets(void);

// Returns only on failure.
void os_become(char *const *command);

typedef struct {
    intptr_t process;
    int output; // a descriptor
} os_child;

// Starts a program with no input. It ends when this process does.
bool os_start(char *const *command, bool with_errors, os_child *child);

// The exit status, or 128 plus the signal that ended the program.
int os_wait(os_child child);

int os_processor_count(void);

// ---- Patterns ----

#define OS_PATTERN_KIND TQ_BY_SYSTEM("a regular expression", "a regular expression", "plain text, as Windows needs")

// nullptr if it is not OS_PATTERN_KIND.
void *os_pattern(const char *text);

// Anywhere in the text, in any letter case.
bool os_matches(const void *pattern, const char *text);
