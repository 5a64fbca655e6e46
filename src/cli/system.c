#include "cli/system.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MOST_TEMPORARY_FILES = 1024 };

// What a signal has to clean up.
static char *volatile temporary_files[MOST_TEMPORARY_FILES];
static volatile sig_atomic_t temporary_count;
static volatile pid_t running_child;

const char *own_path(void) {
    const char *path = realpath("/proc/self/exe", NULL);
    if (!path) {
        fail("cannot find my own program file: %s", strerror(errno));
    }
    return path;
}

const char *name_of(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *folder_of(const char *path) {
    const int length = (int)(name_of(path) - path);
    return length == 0 ? format(".") : format("%.*s", length > 1 ? length - 1 : 1, path);
}

bool is_executable(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

char *cache_path(const char *name) {
    const char *base = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    return base && *base ? format("%s/turboquant/%s", base, name) : format("%s/.cache/turboquant/%s", home ? home : "", name);
}

void make_folders(const char *path) {
    for (size_t length = 1; length <= strlen(path); length++) {
        if (path[length] == '/' || path[length] == '\0') {
            const char *folder = format("%.*s", (int)length, path);
            if (mkdir(folder, 0777) != 0 && errno != EEXIST) {
                fail("cannot make the folder %s: %s", quoted(folder), strerror(errno));
            }
        }
    }
}

uint64_t free_disk_bytes(const char *folder) {
    struct statvfs status;
    if (statvfs(folder, &status) != 0) {
        fail("cannot use the folder %s: %s", quoted(folder), strerror(errno));
    }
    return (uint64_t)status.f_bavail * status.f_frsize;
}

gguf_span try_map_file(const char *path) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat status;
    void *data = MAP_FAILED;
    if (file >= 0 && fstat(file, &status) == 0) {
        errno = S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
        if (S_ISREG(status.st_mode)) {
            data = status.st_size ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0) : (void *)"";
        }
    }
    const int error = errno;
    if (file >= 0) {
        close(file);
    }
    errno = error;
    return data == MAP_FAILED ? (gguf_span){0} : (gguf_span){data, (size_t)status.st_size};
}

gguf_span map_file(const char *path) {
    const gguf_span file = try_map_file(path);
    if (!file.data) {
        fail("cannot read %s: %s", quoted(path), errno == ESPIPE ? "it is not an ordinary file" : strerror(errno));
    }
    return file;
}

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
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGBUS, SIGXFSZ};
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

void publish_file(const char *temporary, const char *path, bool secret) {
    const mode_t withheld = umask(0);
    umask(withheld);
    if ((!secret && chmod(temporary, 0666 & ~withheld) != 0) || rename(temporary, path) != 0) {
        fail("cannot write %s: %s", quoted(path), strerror(errno));
    }
}

void write_file(const char *path, const char *text, size_t size, bool secret) {
    const char *temporary = temporary_file(path);
    FILE *file = fopen(temporary, "wb");
    if (!file || fwrite(text, 1, size, file) != size || fclose(file) != 0) {
        fail("cannot write %s: %s", quoted(path), strerror(errno));
    }
    publish_file(temporary, path, secret);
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
