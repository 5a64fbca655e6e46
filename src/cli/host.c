#include "cli/host.h"

#include "gpu/gpu.h"
#include "settings/settings.h"

#include <stdlib.h>
#include <string.h>

enum { SHOWN_LINES = 6 };

char *host_folder(const char *backend) {
    return cache_path(strcmp(backend, "cpu") == 0 ? TQ_HOST_FOLDER : format(TQ_HOST_FOLDER "-%s", backend));
}

char *try_find_program(const char *name) {
    const char *file = os_can_run(name) ? name : format("%s" OS_PROGRAM_ENDING, name);
    if (name_of(name) != name) {
        return is_executable(file) ? format("%s", file) : nullptr;
    }
    char *found = search_path(file);
    const list backends = split(HOST_BACKENDS, ' ');
    for (int i = 0; !found && i < backends.count; i++) {
        char *built = format("%s/build/bin/%s", host_folder(backends.items[i]), file);
        found = is_executable(built) ? built : nullptr;
    }
    return found;
}

char *find_program(const char *name) {
    char *found = try_find_program(name);
    if (!found) {
        note(name_of(name) != name ? "%s is not a program that can be run; give the path of one of llama.cpp's"
                                   : "%s is neither a subcommand nor a program on PATH; give its path, or build "
                                     "llama.cpp with `turboquant host`",
             quoted(name));
        exit(EXIT_NOT_FOUND);
    }
    return found;
}

bool is_rpc_server(const char *program) {
    return strstr(name_of(program), "rpc-server");
}

bool is_bench(const char *program) {
    return strncmp(name_of(program), "llama-bench", strlen("llama-bench")) == 0;
}

const char *plugin_path(void) {
    return own_file("../lib/turboquant/" TQ_PLUGIN_FILE);
}

void load_plugin_with(list pairs) {
    const char *displaced = getenv("GGML_BACKEND_PATH");
    if (displaced && *displaced && strcmp(name_of(displaced), TQ_PLUGIN_FILE) != 0) {
        set_variable(DISPLACED_BACKEND_VARIABLE, displaced);
    }
    set_variable("GGML_BACKEND_PATH", plugin_path());
    set_variable(DEVICES_VARIABLE, pairs.count ? join(pairs, ",") : nullptr);
    // The engines can do without this folder, as in a read-only home.
    const char *kernels = getenv(TQ_KERNEL_CACHE_VARIABLE) ? getenv(TQ_KERNEL_CACHE_VARIABLE) : cache_path("kernels");
    set_variable(TQ_KERNEL_CACHE_VARIABLE, try_make_folders(kernels) ? nullptr : format("%s", kernels));
}

void tell_sequences(const char *program, int slots) {
    const char *name = name_of(program);
    const bool runs_one = is_one_of(format("%.*s", (int)strcspn(name, "."), name),
                                    "llama-cli llama-completion llama-perplexity llama-bench llama-mtmd-cli");
    const char *given = getenv(SEQUENCES_VARIABLE);
    if (given && *given && parse_sequences(given) == 0) {
        refuse(SEQUENCES_VARIABLE " takes the number of slots, as -np does, not %s", quoted(given));
    }
    if (slots > 0 || (runs_one && !(given && *given))) {
        set_variable(SEQUENCES_VARIABLE, format("%d", slots > 0 ? slots : 1));
    }
}

char *last_lines(const char *output) {
    const list lines = split(trimmed(output, strlen(output)), '\n');
    const int skipped = lines.count > SHOWN_LINES ? lines.count - SHOWN_LINES : 0;
    return format("\n    %s", join((list){lines.items + skipped, lines.count - skipped}, "\n    "));
}
