#include "cli/files.h"

#include "codec/numbers.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>

enum { LARGEST_TEXT = 16 << 20 };

char *absolute_path(const char *path) {
    char *resolved = os_absolute_path(path);
    if (!resolved) {
        fail("cannot find %s: %s", quoted(path), strerror(errno));
    }
    return resolved;
}

const char *own_path(void) {
    const char *path = os_own_path();
    if (!path) {
        fail("cannot find this program's own file: %s", strerror(errno));
    }
    return path;
}

char *own_file(const char *relative_path) {
    const char *path = format("%s/%s", folder_of(own_path()), relative_path);
    char *resolved = os_absolute_path(path);
    if (!resolved) {
        fail("%s is missing; install turboquant again", quoted(path));
    }
    return resolved;
}

const char *name_of(const char *path) {
    for (const char *separator; (separator = strpbrk(path, OS_FOLDER_SEPARATORS));) {
        path = separator + 1;
    }
    return path;
}

char *folder_of(const char *path) {
    const int length = (int)(name_of(path) - path);
    return length == 0 ? format(".") : format("%.*s", length > 1 ? length - 1 : 1, path);
}

bool is_executable(const char *path) {
    os_file_status status;
    return os_status(path, &status) && status.is_ordinary && os_can_run(path);
}

char *cache_path(const char *name) {
    const char *base = getenv("XDG_CACHE_HOME");
    const char *home = getenv(OS_HOME_VARIABLE);
    return base && *base ? format("%s/turboquant/%s", base, name)
                         : format("%s" OS_CACHE_IN_HOME "/turboquant/%s", home ? home : "", name);
}

const char *try_make_folders(const char *path) {
    for (size_t length = 1; length <= strlen(path); length++) {
        const char *folder = strchr(OS_FOLDER_SEPARATORS, path[length]) ? format("%.*s", (int)length, path) : nullptr;
        os_file_status status;
        if (folder && !os_status(format("%s/", folder), &status) && !os_make_folder(folder) && errno != EEXIST) {
            return folder;
        }
    }
    return nullptr;
}

void make_folders(const char *path) {
    const char *failed = try_make_folders(path);
    if (failed) {
        fail("cannot make the folder %s: %s", quoted(failed), strerror(errno));
    }
}

uint64_t free_disk_bytes(const char *folder) {
    uint64_t bytes = 0;
    if (!os_free_bytes(folder, &bytes)) {
        fail("cannot use the folder %s: %s", quoted(folder), strerror(errno));
    }
    return bytes;
}

gguf_span try_map_file(const char *path) {
    os_file_status status;
    if (!os_status(path, &status)) {
        return (gguf_span){};
    }
    errno = status.is_folder ? EISDIR : ESPIPE;
    const void *data = !status.is_ordinary ? nullptr : status.size ? os_map(path, status.size) : "";
    return (gguf_span){data, data ? status.size : 0};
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
    os_file_status first;
    os_file_status second;
    return os_status(a, &first) && os_status(b, &second) &&
           memcmp(first.identity, second.identity, sizeof first.identity) == 0;
}

uint64_t file_stamp(const char *path) {
    os_file_status status;
    if (!os_status(path, &status)) {
        fail("cannot read %s: %s", quoted(path), strerror(errno));
    }
    return tq_mix(tq_mix(tq_mix(status.size) + status.changed[0]) + status.changed[1]);
}

void remove_others_in(const char *folder, const char *kept) { // NOLINT(misc-no-recursion): as deep as the folders
    DIR *entries = opendir(folder);
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        const char *path = format("%s/%s", folder, entry->d_name);
        if (!is_one_of(entry->d_name, ". ..") && strcmp(entry->d_name, kept) != 0 && !os_remove(path) &&
            (errno == ENOTEMPTY || errno == EEXIST)) {
            remove_others_in(path, "");
            os_remove(path);
        }
    }
    if (entries) {
        closedir(entries);
    }
}

char *temporary_file(const char *prefix) {
    char *path = format("%s.XXXXXX", prefix);
    if (!os_make_temporary(path)) {
        fail("cannot write in %s: %s", quoted(folder_of(path)), strerror(errno));
    }
    return path;
}

static void check_written(bool written, const char *path) {
    if (!written) {
        fail("cannot write %s: %s", quoted(path), strerror(errno));
    }
}

output_file start_output(const char *path, uint64_t size) {
    os_file_status status;
    if (os_status(path, &status) && !status.is_ordinary) {
        refuse("%s is a folder or a device; give the name of a file", quoted(path));
    }
    const char *temporary = temporary_file(path);
    const output_file file = {path, temporary, os_open_sized(temporary, size)};
    check_written(file.descriptor >= 0, path);
    return file;
}

void write_at(output_file file, uint64_t offset, const void *data, size_t size) {
    check_written(os_write_at(file.descriptor, offset, data, size), file.path);
}

void finish_output(output_file file, bool secret) {
    check_written(os_finish(file.descriptor, file.temporary, file.path, secret), file.path);
}

void write_file(const char *path, const char *text, size_t size, bool secret) {
    const output_file file = start_output(path, size);
    write_at(file, 0, text, size);
    finish_output(file, secret);
}
