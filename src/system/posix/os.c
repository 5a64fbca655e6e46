#include "system/os.h"

#include <errno.h>
#include <fcntl.h>
#include <regex.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __APPLE__
#include <limits.h>
#include <mach-o/dyld.h>
#define st_ctim st_ctimespec
#endif

enum { MOST_TEMPORARY_FILES = 1024, FIRST_INHERITED = 100, CANNOT_RUN = 126 };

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
        waitpid(running_child, nullptr, 0);
    }
    remove_temporary_files();
    signal(number, SIG_DFL);
    raise(number);
}

static void catch_signals(void) {
    const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGBUS, SIGABRT};
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        if (signal(numbers[i], clean_up_and_end) == SIG_IGN) {
            signal(numbers[i], SIG_IGN); // as under nohup
        }
    }
}

bool os_status(const char *path, os_file_status *status) {
    struct stat found;
    if (stat(path, &found) != 0) {
        return false;
    }
    *status = (os_file_status){S_ISREG(found.st_mode),
                               S_ISDIR(found.st_mode),
                               (uint64_t)found.st_size,
                               {(uint64_t)found.st_dev, found.st_ino},
                               {(uint64_t)found.st_ctim.tv_sec, (uint64_t)found.st_ctim.tv_nsec}};
    return true;
}

bool os_can_run(const char *path) {
    return access(path, X_OK) == 0;
}

char *os_own_path(void) {
#ifdef __APPLE__
    char path[PATH_MAX];
    uint32_t size = sizeof path;
    return _NSGetExecutablePath(path, &size) == 0 ? realpath(path, nullptr) : nullptr;
#else
    return realpath("/proc/self/exe", nullptr);
#endif
}

char *os_absolute_path(const char *path) {
    return realpath(path, nullptr);
}

bool os_make_folder(const char *path) {
    return mkdir(path, 0777) == 0;
}

bool os_free_bytes(const char *folder, uint64_t *bytes) {
    struct statvfs status;
    const bool found = statvfs(folder, &status) == 0;
    *bytes = found ? (uint64_t)status.f_bavail * status.f_frsize : 0;
    return found;
}

bool os_remove(const char *path) {
    return remove(path) == 0;
}

static void close_quietly(int file) {
    const int error = errno;
    if (file >= 0) {
        close(file);
    }
    errno = error;
}

const void *os_map(const char *path, size_t size) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    void *data = file >= 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    close_quietly(file);
    return data == MAP_FAILED ? nullptr : data;
}

char *os_private_path(const char *target) {
    const int file = open(target, O_RDONLY | O_CLOEXEC);
    const int inherited = file >= 0 ? fcntl(file, F_DUPFD, FIRST_INHERITED) : -1;
    close_quietly(file);
    char *path = nullptr;
    return inherited >= 0 && asprintf(&path, "/dev/fd/%d", inherited) >= 0 ? path : nullptr;
}

bool os_link(const char *path, const char *target) {
    return symlink(target, path) == 0;
}

bool os_make_temporary(char *path) {
    catch_signals();
    signal(SIGXFSZ, SIG_IGN); // a write then fails, with a message
    errno = EMFILE;
    const int file = temporary_count < MOST_TEMPORARY_FILES ? mkstemp(path) : -1;
    if (file < 0) {
        return false;
    }
    temporary_files[temporary_count] = path;
    if (temporary_count++ == 0) {
        atexit(remove_temporary_files);
    }
    close(file);
    return true;
}

int os_open_sized(const char *path, uint64_t size) {
    const int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file >= 0 && ftruncate(file, (off_t)size) != 0) {
        close_quietly(file);
        return -1;
    }
    return file;
}

bool os_write_at(int file, uint64_t offset, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t written = pwrite(file, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR) {
            return false;
        }
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

bool os_finish(int file, const char *from, const char *to, bool secret) {
    const mode_t withheld = umask(0);
    umask(withheld);
    return (secret || fchmod(file, 0666 & ~withheld) == 0) && fsync(file) == 0 && close(file) == 0 &&
           rename(from, to) == 0;
}

bool os_set_variable(const char *name, const char *value) {
    return (value ? setenv(name, value, 1) : unsetenv(name)) == 0;
}

void os_survive_closed_sockets(void) {
    signal(SIGPIPE, SIG_IGN);
}

void os_become(char *const *command) {
    execv(command[0], command);
}

bool os_start(char *const *command, bool with_errors, os_child *child) {
    int ends[2];
    catch_signals();
    const pid_t process = pipe(ends) == 0 ? fork() : -1;
    if (process < 0) {
        return false;
    }
    if (process == 0) {
        temporary_count = 0;
        const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
        if (nothing >= 0) {
            dup2(nothing, STDIN_FILENO);
        }
        dup2(ends[1], STDOUT_FILENO);
        dup2(with_errors ? ends[1] : STDERR_FILENO, STDERR_FILENO);
        close(ends[0]);
        close(ends[1]);
        os_become(command);
        perror(command[0]);
        _exit(CANNOT_RUN);
    }
    running_child = process;
    close(ends[1]);
    *child = (os_child){process, ends[0]};
    return true;
}

int os_wait(os_child child) {
    int status = 0;
    while (waitpid((pid_t)child.process, &status, 0) < 0 && errno == EINTR) {
    }
    running_child = 0;
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

int os_processor_count(void) {
#ifdef __linux__
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
#else
    const long count = sysconf(_SC_NPROCESSORS_ONLN);
    return count > 0 ? (int)count : 1;
#endif
}

void *os_pattern(const char *text) {
    regex_t *pattern = malloc(sizeof *pattern);
    if (pattern && regcomp(pattern, text, REG_EXTENDED | REG_ICASE | REG_NOSUB) != 0) {
        free(pattern);
        return nullptr;
    }
    return pattern;
}

bool os_matches(const void *pattern, const char *text) {
    return regexec(pattern, text, 0, nullptr, 0) == 0;
}
