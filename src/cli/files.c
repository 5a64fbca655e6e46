// The part of system.h that reads and writes files.
#include "cli/system.h"

#include "codec/numbers.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { LARGEST_TEXT = 16 << 20, OPEN_FOLDERS = 4, FIRST_INHERITED = 100 };

char *absolute_path(const char *path) {
    char *resolved = realpath(path, NULL);
    if (!resolved) {
        fail("cannot find %s: %s", quoted(path), strerror(errno));
    }
    return resolved;
}

const char *own_path(void) {
    return absolute_path("/proc/self/exe");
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
    return base && *base ? format("%s/turboquant/%s", base, name)
                         : format("%s/.cache/turboquant/%s", home ? home : "", name);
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

list read_lines(const char *path) {
    const gguf_span file = map_file(path);
    if (file.size > LARGEST_TEXT || memchr(file.data, '\0', file.size)) {
        refuse("%s is not UTF-8 text of up to 16 MiB; save it as UTF-8", quoted(path));
    }
    const char *text = format("%.*s", (int)file.size, (const char *)file.data);
    text += strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    return split(join(split(text, '\r'), "\n"), '\n');
}

bool is_same_file(const char *a, const char *b) {
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

uint64_t file_stamp(const char *path) {
    struct stat status;
    if (stat(path, &status) != 0) {
        fail("cannot read %s: %s", quoted(path), strerror(errno));
    }
    // The time of the last change of status, unlike that of the contents, cannot be set back.
    return tq_mix(tq_mix(tq_mix((uint64_t)status.st_size) + (uint64_t)status.st_ctim.tv_sec) +
                  (uint64_t)status.st_ctim.tv_nsec);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void remove_others_in(const char *folder, const char *kept) {
    DIR *entries = opendir(folder);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        if (entry->d_name[0] != '.' && strcmp(entry->d_name, kept) != 0) {
            nftw(format("%s/%s", folder, entry->d_name), remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
        }
    }
    if (entries) {
        closedir(entries);
    }
}

static _Noreturn void fail_to_write(const char *path) {
    fail("cannot write %s: %s", quoted(path), strerror(errno));
}

void make_link(const char *path, const char *target) {
    if (symlink(target, path) != 0 && errno != EEXIST) {
        fail_to_write(path);
    }
}

int open_for_programs(const char *path) {
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    const int inherited = file >= 0 ? fcntl(file, F_DUPFD, FIRST_INHERITED) : -1;
    if (inherited < 0) {
        fail("cannot read %s: %s", quoted(path), strerror(errno));
    }
    close(file);
    return inherited;
}

output_file start_output(const char *path, uint64_t size) {
    struct stat status;
    if (stat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        refuse("%s is a folder or a device; give the name of a file", quoted(path));
    }
    const char *temporary = temporary_file(path);
    const output_file file = {path, temporary, open(temporary, O_WRONLY | O_CLOEXEC)};
    if (file.descriptor < 0 || ftruncate(file.descriptor, (off_t)size) != 0) {
        fail_to_write(path);
    }
    return file;
}

void write_at(output_file file, uint64_t offset, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        const ssize_t written = pwrite(file.descriptor, (const char *)data + done, size - done, (off_t)(offset + done));
        if (written < 0 && errno != EINTR) {
            fail_to_write(file.path);
        }
        done += written > 0 ? (size_t)written : 0;
    }
}

void finish_output(output_file file, bool secret) {
    const mode_t withheld = umask(0);
    umask(withheld);
    if ((!secret && fchmod(file.descriptor, 0666 & ~withheld) != 0) || fsync(file.descriptor) != 0 ||
        close(file.descriptor) != 0 || rename(file.temporary, file.path) != 0) {
        fail_to_write(file.path);
    }
}

void write_file(const char *path, const char *text, size_t size, bool secret) {
    const output_file file = start_output(path, size);
    write_at(file, 0, text, size);
    finish_output(file, secret);
}
