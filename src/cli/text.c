#include "cli/text.h"

#include "codec/numbers.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PRINT_LINE(pattern)                                                                                            \
    va_list arguments;                                                                                                 \
    va_start(arguments, pattern);                                                                                      \
    fputs("turboquant: ", stderr);                                                                                     \
    vfprintf(stderr, pattern, arguments);                                                                              \
    fputc('\n', stderr);                                                                                               \
    va_end(arguments)

void note(const char *pattern, ...) {
    PRINT_LINE(pattern);
}

void fail(const char *pattern, ...) {
    PRINT_LINE(pattern);
    exit(EXIT_FAILURE);
}

void refuse(const char *pattern, ...) {
    PRINT_LINE(pattern);
    exit(EXIT_USAGE);
}

static void *checked(void *memory) {
    if (!memory) {
        fail("out of memory");
    }
    return memory;
}

void *allocate(size_t count, size_t size) {
    return checked(calloc(count ? count : 1, size));
}

void *reallocate(void *items, size_t count, size_t size) {
    return checked(realloc(items, (count ? count : 1) * size));
}

char *format(const char *pattern, ...) {
    va_list arguments;
    va_start(arguments, pattern);
    char *text = nullptr;
    const int length = vasprintf(&text, pattern, arguments);
    va_end(arguments);
    return checked(length < 0 ? nullptr : text);
}

char *quoted(const char *text) {
    bool plain = *text != '\0';
    for (const char *c = text; *c; c++) {
        plain &= isalnum((unsigned char)*c) || strchr("_-+.,/:@%", *c);
    }
    if (plain) {
        return format("%s", text);
    }
    char *result = allocate(4 * strlen(text) + 3, 1);
    char *end = result;
    *end++ = '\'';
    for (; *text; text++) {
        end += *text == '\'' ? snprintf(end, 5, "'\\''") : snprintf(end, 2, "%c", *text);
    }
    *end = '\'';
    return result;
}

char *json_quoted(const char *text) {
    char *result = allocate(6 * strlen(text) + 3, 1);
    char *end = result;
    *end++ = '"';
    for (; *text; text++) {
        const bool special = (unsigned char)*text < ' ' || *text == '"' || *text == '\\';
        end += special ? snprintf(end, 7, "\\u%04x", (unsigned char)*text) : snprintf(end, 2, "%c", *text);
    }
    *end = '"';
    return result;
}

char *trimmed(const char *text, size_t length) {
    for (; length > 0 && isspace((unsigned char)*text); length--) {
        text++;
    }
    while (length > 0 && isspace((unsigned char)text[length - 1])) {
        length--;
    }
    return format("%.*s", (int)length, text);
}

char *lower_case(const char *text) {
    char *result = format("%s", text);
    for (char *c = result; *c; c++) {
        *c = (char)tolower((unsigned char)*c);
    }
    return result;
}

uint64_t hash_of(const char *text) {
    return tq_hash(0, text, strlen(text));
}

void push(list *to, const char *item) {
    // Room doubles whenever the count reaches a power of two.
    if ((to->count & (to->count - 1)) == 0) {
        to->items = reallocate(to->items, 2 * (size_t)to->count + 2, sizeof *to->items);
    }
    to->items[to->count++] = (char *)item;
    to->items[to->count] = nullptr;
}

void push_each(list *to, const char *const *items) {
    for (; items && *items; items++) {
        push(to, *items);
    }
}

int index_of(list items, const char *item) {
    for (int i = 0; i < items.count; i++) {
        if (strcmp(items.items[i], item) == 0) {
            return i;
        }
    }
    return -1;
}

list split(const char *text, char separator) {
    list pieces = {};
    for (const char *end; (end = strchr(text, separator)); text = end + 1) {
        push(&pieces, trimmed(text, (size_t)(end - text)));
    }
    push(&pieces, trimmed(text, strlen(text)));
    return pieces;
}

char *join(list items, const char *separator) {
    size_t size = 1;
    for (int i = 0; i < items.count; i++) {
        size += strlen(items.items[i]) + strlen(separator);
    }
    char *text = allocate(size, 1);
    size_t used = 0;
    for (int i = 0; i < items.count; i++) {
        used += (size_t)snprintf(text + used, size - used, "%s%s", i ? separator : "", items.items[i]);
    }
    return text;
}

int parse_number(const char *what, const char *text, int least, int most) {
    char *end = nullptr;
    const long long number = strtoll(text, &end, 10);
    if (end == text || *end || number < least || number > most) {
        refuse("%s takes a whole number from %d to %d, not %s", what, least, most, quoted(text));
    }
    return (int)number;
}

const char *flag_value(list arguments, int *index) {
    if (*index + 1 >= arguments.count) {
        refuse("%s needs a value", arguments.items[*index]);
    }
    return arguments.items[++*index];
}

bool is_one_of(const char *flag, const char *spellings) {
    const size_t length = strlen(flag);
    for (const char *at = spellings; length > 0 && (at = strstr(at, flag)); at++) {
        if ((at == spellings || at[-1] == ' ') && (at[length] == ' ' || at[length] == '\0') && !strchr(flag, ' ')) {
            return true;
        }
    }
    return false;
}
