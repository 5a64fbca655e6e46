// turboquant host: picks a backend, and hands over to the script that `make host` runs too.
#include "cli/commands.h"
#include "cli/host.h"

#include <string.h>

const char host_help[] =
    "usage: turboquant host [--backend NAME] [--dry-run]\n"
    "\n"
    "Builds llama.cpp v1.0.0, unchanged, into the cache folder. turboquant uses it for a program that is not on PATH.\n"
    "It needs a C++ compiler, CMake and Python, and takes from ten minutes to an hour.\n"
    "\n"
    "    --backend NAME  cuda, hip, vulkan or cpu; by default the first whose compiler and driver are installed.\n"
    "                    On macOS, cpu includes Metal\n"
    "    --dry-run       print the command that would run\n"
    "\n"
    "    turboquant host --backend vulkan\n";

static const struct {
    const char *name;
    const char *compiler;
    const char *driver;
    const char *option;
} backends[] = {
    {"cuda", "nvcc", "libcuda.so.1", "-DGGML_CUDA=ON"},
    {"hip", "hipcc", "libamdhip64.so", "-DGGML_HIP=ON"},
    {"vulkan", "glslc", "libvulkan.so.1", "-DGGML_VULKAN=ON"},
    {"cpu", nullptr, nullptr, nullptr},
};

enum { CPU = sizeof backends / sizeof *backends - 1 };

static bool is_wanted(int backend, const char *asked) {
    if (asked) {
        return strcmp(asked, backends[backend].name) == 0;
    }
    const bool has_compiler = search_path(backends[backend].compiler);
    const bool has_driver = has_compiler && tq_library_open(backends[backend].driver);
    if (has_compiler && !has_driver) {
        note("%s is installed and %s is not, so %s is passed over", backends[backend].compiler,
             backends[backend].driver, backends[backend].name);
    }
    return has_driver;
}

int command_host(list arguments) {
    const char *asked = nullptr;
    bool dry_run = false;
    for (int i = 0; i < arguments.count; i++) {
        if (strcmp(arguments.items[i], "--backend") == 0) {
            asked = lower_case(flag_value(arguments, &i));
        } else if (strcmp(arguments.items[i], "--dry-run") == 0) {
            dry_run = true;
        } else {
            refuse("host has no flag %s; see turboquant host --help", quoted(arguments.items[i]));
        }
    }
    if (asked && !is_one_of(asked, HOST_BACKENDS)) {
        refuse("--backend takes cuda, hip, vulkan or cpu, not %s", quoted(asked));
    }
    const char *shell = search_path("sh");
    if (!shell) {
        fail("building llama.cpp needs a POSIX shell; on Windows, unpack one of llama.cpp's own releases and put it on "
             "PATH");
    }
    int backend = 0;
    while (backend < CPU && !is_wanted(backend, asked)) {
        backend++;
    }
    if (backend < CPU && !search_path(backends[backend].compiler)) {
        fail("%s needs %s on PATH; install that toolkit, or use --backend cpu", backends[backend].name,
             backends[backend].compiler);
    }
    list command = {};
    PUSH(&command, shell, own_file("../share/turboquant/host.sh"), host_folder(backends[backend].name),
         backends[backend].option);
    if (!dry_run) {
        replace_process(command);
    }
    for (int i = 0; i < command.count; i++) {
        printf("%s%c", quoted(command.items[i]), i + 1 < command.count ? ' ' : '\n');
    }
    return 0;
}
