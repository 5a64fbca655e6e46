#include "cli/processes.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

char *search_path(const char *name) {
    const char *path = getenv("PATH");
    const list folders = split(path ? path : "", OS_PATH_SEPARATOR);
    for (int i = 0; i < folders.count; i++) {
        char *candidate = format("%s/%s", folders.items[i], name);
        if (*folders.items[i] && is_executable(candidate)) {
            return candidate;
        }
    }
    return nullptr;
}

char *find_library_of(const char *program, const char *stem) {
    const char *folder = folder_of(absolute_path(program));
    const list places = split(". ../lib ../lib64", ' ');
    const list patterns = split(OS_LIBRARY_PATTERNS, ' ');
    for (int i = 0; i < places.count * patterns.count; i++) {
        const char *name = format(patterns.items[i % patterns.count], stem);
        char *path = os_absolute_path(format("%s/%s/%s", folder, places.items[i / patterns.count], name));
        if (path) {
            return path;
        }
    }
    return nullptr;
}

void *load_library_of(const char *program, const char *stem) {
    const char *path = find_library_of(program, stem);
    void *library = path ? tq_library_open(path) : nullptr;
    if (!library) {
        fail("%s comes without the library %s; `turboquant host` builds a llama.cpp that has it", quoted(program),
             stem);
    }
    return library;
}

void *find_symbol(void *library, const char *name) {
    void *symbol = tq_library_symbol(library, name);
    if (!symbol) {
        fail("this llama.cpp lacks %s; `turboquant host` builds one that has it", name);
    }
    return symbol;
}

static list names_set;

static void put_variable(const char *name, const char *value) {
    if (!os_set_variable(name, value)) {
        fail("cannot set %s: %s", name, strerror(errno));
    }
}

void set_variable(const char *name, const char *value) {
    put_variable(name, value);
    PUSH(&names_set, index_of(names_set, name) < 0 ? name : nullptr);
}

list variables_set(void) {
    return names_set;
}

void replace_process(list command) {
    fflush(nullptr);
    os_become(command.items);
    note("cannot run %s: %s", quoted(command.items[0]), strerror(errno));
    exit(EXIT_NOT_FOUND - 1);
}

static char *read_all(int file, void (*on_output)(const char *all_so_far)) {
    size_t capacity = 4096;
    size_t size = 0;
    char *text = allocate(capacity, 1);
    for (ssize_t got; (got = read(file, text + size, (unsigned)(capacity - size - 1))) != 0;) {
        if (got < 0 && errno != EINTR) {
            fail("cannot read a program's output: %s", strerror(errno));
        }
        for (; got > 0; got--, size++) {
            text[size] = (char)(text[size] ? text[size] : ' ');
        }
        text[size] = '\0';
        if (on_output) {
            on_output(text);
        }
        if (capacity - size < 2048) {
            text = reallocate(text, capacity *= 2, 1);
        }
    }
    return text;
}

// Sets NAME=value, or removes NAME, and returns the setting that undoes it.
static char *apply_setting(const char *setting) {
    const char *equals = strchr(setting, '=');
    char *name = equals ? format("%.*s", (int)(equals - setting), setting) : format("%s", setting);
    const char *old = getenv(name);
    char *undo = old ? format("%s=%s", name, old) : name;
    put_variable(name, equals ? equals + 1 : nullptr);
    return undo;
}

captured capture(list command, capture_options options) {
    list undo = {};
    for (int i = 0; i < options.variables.count; i++) {
        push(&undo, apply_setting(options.variables.items[i]));
    }
    os_child child;
    fflush(nullptr);
    if (!os_start(command.items, options.with_errors, &child)) {
        fail("cannot start %s: %s", quoted(command.items[0]), strerror(errno));
    }
    while (undo.count > 0) {
        apply_setting(undo.items[--undo.count]);
    }
    char *output = read_all(child.output, options.on_output);
    close(child.output);
    return (captured){output, os_wait(child)};
}

bool errors_go_to_terminal(void) {
    return isatty(STDERR_FILENO);
}

typedef struct {
    pthread_t thread;
    void (*work)(void *data, int index, int count);
    void *data;
    int index;
    int count;
} thread_start;

static void *start_thread(void *argument) {
    const thread_start *start = argument;
    start->work(start->data, start->index, start->count);
    return nullptr;
}

void run_threads(int count, void (*work)(void *data, int index, int count), void *data) {
    thread_start *starts = allocate((size_t)count, sizeof *starts);
    for (int index = 1; index < count; index++) {
        starts[index] = (thread_start){.work = work, .data = data, .index = index, .count = count};
        const int error = pthread_create(&starts[index].thread, nullptr, start_thread, &starts[index]);
        if (error) {
            fail("cannot start %d threads: %s", count, strerror(error));
        }
    }
    work(data, 0, count);
    for (int index = 1; index < count; index++) {
        pthread_join(starts[index].thread, nullptr);
    }
    free(starts);
}
