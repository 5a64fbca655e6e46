// The command's manifest makes UTF-8 the code page of the narrow calls.
#include "system/os.h"

#include <ctype.h>
#include <direct.h>
#include <errno.h>
#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <windows.h>

enum { MOST_TEMPORARY_FILES = 1024, LONGEST_PATH = 32768, LARGEST_WRITE = 1 << 30 };

static char *temporary_files[MOST_TEMPORARY_FILES];
static int temporary_count;
static HANDLE job; // closing it, as the end of this process does, ends the programs in it

static bool succeeded(BOOL result) {
    if (!result) {
        const DWORD error = GetLastError();
        errno = error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND     ? ENOENT
                : error == ERROR_ACCESS_DENIED || error == ERROR_SHARING_VIOLATION ? EACCES
                : error == ERROR_DISK_FULL                                         ? ENOSPC
                : error == ERROR_BAD_EXE_FORMAT                                    ? ENOEXEC
                                                                                   : EIO;
    }
    return result;
}

static HANDLE open_existing(const char *path, DWORD access) {
    HANDLE file = CreateFileA(path, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, nullptr,
                              OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
    return succeeded(file != INVALID_HANDLE_VALUE) ? file : nullptr;
}

bool os_status(const char *path, os_file_status *status) {
    HANDLE file = open_existing(path, FILE_READ_ATTRIBUTES);
    BY_HANDLE_FILE_INFORMATION found = {};
    FILE_BASIC_INFO times = {};
    if (!file) {
        return false;
    }
    const bool on_disk = GetFileType(file) == FILE_TYPE_DISK && GetFileInformationByHandle(file, &found) &&
                         GetFileInformationByHandleEx(file, FileBasicInfo, &times, sizeof times);
    const bool is_folder = found.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY;
    CloseHandle(file);
    *status = (os_file_status){on_disk && !is_folder,
                               is_folder,
                               (uint64_t)found.nFileSizeHigh << 32 | found.nFileSizeLow,
                               {found.dwVolumeSerialNumber, (uint64_t)found.nFileIndexHigh << 32 | found.nFileIndexLow},
                               {(uint64_t)times.ChangeTime.QuadPart, 0}};
    return true;
}

bool os_can_run(const char *path) {
    const size_t length = strlen(path);
    return length > 4 && _stricmp(path + length - 4, OS_PROGRAM_ENDING) == 0;
}

// The short form is ASCII. llama.cpp reads the plug-in's path in whatever code page its build has.
char *os_own_path(void) {
    static char path[LONGEST_PATH];
    const bool found =
        GetModuleFileNameA(nullptr, path, sizeof path) > 0 && GetShortPathNameA(path, path, sizeof path) > 0;
    return succeeded(found) ? os_absolute_path(path) : nullptr;
}

char *os_absolute_path(const char *path) {
    return _access(path, 0) == 0 ? _fullpath(nullptr, path, 0) : nullptr;
}

bool os_make_folder(const char *path) {
    return _mkdir(path) == 0;
}

bool os_free_bytes(const char *folder, uint64_t *bytes) {
    ULARGE_INTEGER available = {};
    const bool found = succeeded(GetDiskFreeSpaceExA(folder, &available, nullptr, nullptr));
    *bytes = available.QuadPart;
    return found;
}

bool os_remove(const char *path) {
    return remove(path) == 0 || _rmdir(path) == 0;
}

const void *os_map(const char *path, size_t size) {
    HANDLE file = open_existing(path, GENERIC_READ);
    HANDLE mapping = file ? CreateFileMappingA(file, nullptr, PAGE_READONLY, 0, 0, nullptr) : nullptr;
    const void *data = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size) : nullptr;
    succeeded(data || !file);
    CloseHandle(mapping);
    CloseHandle(file);
    return data;
}

char *os_private_path(const char *) {
    errno = ENOTSUP;
    return nullptr;
}

bool os_link(const char *path, const char *target) {
    return succeeded(CreateSymbolicLinkA(path, target, 0));
}

static void remove_temporary_files(void) {
    for (int i = 0; i < temporary_count; i++) {
        remove(temporary_files[i]);
    }
}

static BOOL WINAPI clean_up(DWORD) {
    if (job) {
        TerminateJobObject(job, 1);
    }
    remove_temporary_files();
    return FALSE;
}

// Folders of users are private to them already.
bool os_make_temporary(char *path) {
    errno = EMFILE;
    const int file = temporary_count < MOST_TEMPORARY_FILES ? mkstemp(path) : -1;
    if (file < 0) {
        return false;
    }
    temporary_files[temporary_count] = path;
    if (temporary_count++ == 0) {
        atexit(remove_temporary_files);
        SetConsoleCtrlHandler(clean_up, TRUE);
    }
    return _close(file) == 0;
}

int os_open_sized(const char *path, uint64_t size) {
    HANDLE file = open_existing(path, GENERIC_WRITE);
    const bool sized =
        file && succeeded(SetFilePointerEx(file, (LARGE_INTEGER){.QuadPart = (LONGLONG)size}, nullptr, FILE_BEGIN) &&
                          SetEndOfFile(file));
    return sized ? _open_osfhandle((intptr_t)file, 0) : -1;
}

bool os_write_at(int file, uint64_t offset, const void *data, size_t size) {
    DWORD written = 0;
    for (size_t done = 0; done < size; done += written) {
        OVERLAPPED place = {.Offset = (DWORD)(offset + done), .OffsetHigh = (DWORD)((offset + done) >> 32)};
        const DWORD piece = (DWORD)(size - done < LARGEST_WRITE ? size - done : LARGEST_WRITE);
        if (!succeeded(WriteFile((HANDLE)_get_osfhandle(file), (const char *)data + done, piece, &written, &place))) {
            return false;
        }
    }
    return true;
}

bool os_finish(int file, const char *from, const char *to, bool) {
    return _commit(file) == 0 && _close(file) == 0 && succeeded(MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING));
}

bool os_set_variable(const char *name, const char *value) {
    return _putenv_s(name, value ? value : "") == 0;
}

// Quotes each argument as the C runtime reads it back: backslashes double only before a quotation mark.
static char *command_line(char *const *command) {
    size_t size = 1;
    for (char *const *word = command; *word; word++) {
        size += 2 * strlen(*word) + 3;
    }
    char *line = calloc(size, 1);
    for (char *end = line; line && *command; command++) {
        *end++ = '"';
        for (const char *c = *command; *c; c++) {
            const char after_backslashes = c[strspn(c, "\\")];
            if (*c == '"' || (*c == '\\' && (after_backslashes == '"' || after_backslashes == '\0'))) {
                *end++ = '\\';
            }
            *end++ = *c;
        }
        *end++ = '"';
        *end++ = command[1] ? ' ' : '\0';
    }
    return line;
}

static HANDLE start(char *const *command, HANDLE input, HANDLE output, HANDLE errors) {
    if (!job) {
        JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {.BasicLimitInformation.LimitFlags =
                                                           JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE};
        job = CreateJobObjectA(nullptr, nullptr);
        SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
    }
    STARTUPINFOA setup = {.cb = sizeof setup,
                          .dwFlags = STARTF_USESTDHANDLES,
                          .hStdInput = input,
                          .hStdOutput = output,
                          .hStdError = errors};
    PROCESS_INFORMATION made = {};
    char *line = command_line(command);
    if (line && succeeded(CreateProcessA(command[0], line, nullptr, nullptr, TRUE, CREATE_SUSPENDED, nullptr, nullptr,
                                         &setup, &made))) {
        AssignProcessToJobObject(job, made.hProcess);
        ResumeThread(made.hThread);
        CloseHandle(made.hThread);
    }
    free(line);
    return made.hProcess;
}

// The program gets Ctrl+C too, and decides what it means.
static BOOL WINAPI leave_to_program(DWORD event) {
    return event == CTRL_C_EVENT || event == CTRL_BREAK_EVENT;
}

// Windows has no exec, so this process waits and ends as the program does.
// Windows sends no signal for that.
void os_survive_closed_sockets(void) {
}

void os_become(char *const *command) {
    SetConsoleCtrlHandler(leave_to_program, TRUE);
    HANDLE process =
        start(command, GetStdHandle(STD_INPUT_HANDLE), GetStdHandle(STD_OUTPUT_HANDLE), GetStdHandle(STD_ERROR_HANDLE));
    if (process) {
        exit(os_wait((os_child){(intptr_t)process, -1}));
    }
}

bool os_start(char *const *command, bool with_errors, os_child *child) {
    SECURITY_ATTRIBUTES inherited = {.nLength = sizeof inherited, .bInheritHandle = TRUE};
    HANDLE reading = nullptr;
    HANDLE writing = nullptr;
    if (!succeeded(CreatePipe(&reading, &writing, &inherited, 0))) {
        return false;
    }
    SetHandleInformation(reading, HANDLE_FLAG_INHERIT, 0);
    HANDLE nothing = CreateFileA("NUL", GENERIC_READ, FILE_SHARE_READ, &inherited, OPEN_EXISTING, 0, nullptr);
    HANDLE process = start(command, nothing, writing, with_errors ? writing : GetStdHandle(STD_ERROR_HANDLE));
    CloseHandle(nothing);
    CloseHandle(writing);
    *child = (os_child){(intptr_t)process, _open_osfhandle((intptr_t)reading, _O_RDONLY | _O_TEXT)};
    return process != nullptr;
}

int os_wait(os_child child) {
    DWORD status = 1;
    WaitForSingleObject((HANDLE)child.process, INFINITE);
    GetExitCodeProcess((HANDLE)child.process, &status);
    CloseHandle((HANDLE)child.process);
    return (int)status;
}

int os_processor_count(void) {
    return (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

// The C library has no regular expressions. A dot stands for itself, with or without a backslash.
void *os_pattern(const char *text) {
    char *plain = strpbrk(text, "^$*+?()[]{}|") ? nullptr : calloc(strlen(text) + 1, 1);
    for (char *end = plain; plain && *text; text++) {
        *end = (char)tolower((unsigned char)*text);
        end += text[0] != '\\' || text[1] != '.';
    }
    return plain;
}

bool os_matches(const void *pattern, const char *text) {
    for (; *text; text++) {
        if (_strnicmp(text, pattern, strlen(pattern)) == 0) {
            return true;
        }
    }
    return false;
}
