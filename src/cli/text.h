// Messages, strings and lists of strings. The command is short-lived: it frees none of these, and stops when memory
// runs out.
#pragma once

#include "system/runtime.h"

#include <stdint.h>

#define PRINTF_LIKE TQ_PRINTF(1, 2)

enum { EXIT_USAGE = 2, EXIT_NOT_FOUND = 127 };

// One line on standard error.
PRINTF_LIKE void note(const char *pattern, ...);

// The same, then exits with status 1, or with EXIT_USAGE.
[[noreturn]] PRINTF_LIKE void fail(const char *pattern, ...);
[[noreturn]] PRINTF_LIKE void refuse(const char *pattern, ...);

void *allocate(size_t count, size_t size);
void *reallocate(void *items, size_t count, size_t size);
PRINTF_LIKE char *format(const char *pattern, ...);

// As a POSIX shell would read it back.
char *quoted(const char *text);
char *json_quoted(const char *text);

char *trimmed(const char *text, size_t length);
char *lower_case(const char *text);
uint64_t hash_of(const char *text);

// Always ends with nullptr once it has an item.
typedef struct {
    char **items;
    int count;
} list;

void push(list *to, const char *item);
void push_each(list *to, const char *const *items); // up to nullptr
#define PUSH(to, ...) push_each(to, (const char *const[]){__VA_ARGS__, nullptr})
int index_of(list items, const char *item); // -1 if absent

// Trims each piece.
list split(const char *text, char separator);
char *join(list items, const char *separator);

// Refuses anything but a whole number from `least` to `most`. `what` names the flag.
int parse_number(const char *what, const char *text, int least, int most);

// The value that follows the flag at *index, which it advances.
const char *flag_value(list arguments, int *index);

// Whether `flag` is one of the spellings, which spaces separate.
bool is_one_of(const char *flag, const char *spellings);
