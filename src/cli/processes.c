// The part of system.h that deals with processes, signals and threads.
#include "cli/system.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MOST_TEMPORARY_FILES = 1024 };

// What a signal has to clean up.
static char *volatile temporary_files[MOST_TEMPORARY_FILES];
static volatile sig_atomic_t temporary_count;
static volatile pid_t running_child;

static void remove_temporary_files(void) {
    for (int i = 0; i < temporary_count; i++) {
        unlink(temporary_files[i]);
    }
}

static void clean_up_and_end(int number) {
    if (running_child > 0) {
        kill(running_child, SIGKILL);
        waitpid(running_child, NULL, 0);
    }
    remove_temporary_files();
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void) {
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGBUS, SIGABRT};
    signal(SIGXFSZ, SIG_IGN); // the write then fails, with a message
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (signal(numbers[i], clean_up_and_end) == SIG_IGN) {
            signal(numbers[i], SIG_IGN); // as under nohup
        }
    }
}

char *temporary_file(const char *prefix) {
    catch_signals();
    char *path = format("%s.XXXXXX", prefix);
    const int file = temporary_count < MOST_TEMPORARY_FILES ? mkstemp(path) : -1;
    if (file < 0) {
        fail("cannot write in %s: %s", quoted(folder_of(path)), strerror(errno));
    }
    temporary_files[temporary_count] = path;
    if (temporary_count++ == 0) {
        atexit(remove_temporary_files);
    }
    close(file);
    return path;
}

char *search_path(const char *name) {
    const char *path = getenv("PATH");
    const list folders = split(path ? path : "", ':');
    for (int i = 0; i < folders.count; i++) {
        char *candidate = format("%s/%s", folders.items[i], name);
        if (*folders.items[i] && is_executable(candidate)) {
            return candidate;
        }
    }
    return NULL;
}

void *load_library_of(const char *program, const char *name) {
    const char *folder = folder_of(absolute_path(program));
    void *library = dlopen(format("%s/%s.so.1", folder, name), RTLD_NOW);
    library = library ? library : dlopen(format("%s/../lib/%s.so.1", folder, name), RTLD_NOW);
    if (!library) {
        fail("%s comes without %s.so.1; build llama.cpp v1.0.0 with `make host`", quoted(program), name);
    }
    return library;
}

void *find_symbol(void *library, const char *name) {
    void *symbol = dlsym(library, name);
    if (!symbol) {
        fail("%s; build llama.cpp v1.0.0 with `make host`", dlerror());
    }
    return symbol;
}

void set_variable(const char *name, const char *value) {
    if ((value ? setenv(name, value, 1) : unsetenv(name)) != 0) {
        fail("cannot set %s: %s", name, strerror(errno));
    }
}

void replace_process(list command) {
    fflush(NULL);
    execv(command.items[0], command.items);
    note("cannot run %s: %s", quoted(command.items[0]), strerror(errno));
    _exit(EXIT_NOT_FOUND - 1);
}

static char *read_all(int file, void (*on_output)(const char *all_so_far)) {
    size_t capacity = 4096;
    size_t size = 0;
    char *text = allocate(capacity, 1);
    for (ssize_t got; (got = read(file, text + size, capacity - size - 1)) != 0;) {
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

captured capture(list command, capture_options options) {
    int ends[2];
    catch_signals();
    fflush(NULL);
    const pid_t child = pipe(ends) == 0 ? fork() : -1;
    if (child < 0) {
        fail("cannot start %s: %s", quoted(command.items[0]), strerror(errno));
    }
    if (child == 0) {
        temporary_count = 0;
        dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
        dup2(ends[1], STDOUT_FILENO);
        dup2(options.with_errors ? ends[1] : STDERR_FILENO, STDERR_FILENO);
        close(ends[0]);
        close(ends[1]);
        for (int i = 0; i < options.variables.count; i++) {
            putenv(options.variables.items[i]);
        }
        replace_process(command);
    }
    running_child = child;
    close(ends[1]);
    captured result = {.output = read_all(ends[0], options.on_output)};
    close(ends[0]);
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    running_child = 0;
    result.status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    return result;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

int processor_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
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
    return NULL;
}

void run_threads(int count, void (*work)(void *data, int index, int count), void *data) {
    thread_start *starts = allocate((size_t)count, sizeof *starts);
    for (int index = 1; index < count; index++) {
        starts[index] = (thread_start){.work = work, .data = data, .index = index, .count = count};
        const int error = pthread_create(&starts[index].thread, NULL, start_thread, &starts[index]);
        if (error) {
            fail("cannot start %d threads: %s", count, strerror(error));
        }
    }
    work(data, 0, count);
    for (int index = 1; index < count; index++) {
        pthread_join(starts[index].thread, NULL);
    }
    free(starts);
}
