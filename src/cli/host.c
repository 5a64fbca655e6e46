#include "cli/host.h"

#include "settings/settings.h"

#include <stdlib.h>
#include <string.h>

enum { SHOWN_LINES = 6 };

char *find_program(const char *name) {
    const bool is_path = strchr(name, '/');
    char *const candidates[] = {
        is_path ? format("%s", name) : search_path(name),
        is_path ? NULL : format("%s/host/bin/%s", folder_of(folder_of(own_path())), name),
        is_path ? NULL : cache_path(format("%s/build/bin/%s", TQ_HOST_FOLDER, name)),
    };
    for (size_t i = 0; i < sizeof candidates / sizeof *candidates; i++) {
        if (candidates[i] && is_executable(candidates[i])) {
            return candidates[i];
        }
    }
    note(is_path
             ? "%s is not a program that can be run; give the path of one of llama.cpp's"
             : "%s is neither a subcommand nor a program on PATH; give its path, or build llama.cpp with `make host`",
         quoted(name));
    exit(EXIT_NOT_FOUND);
}

void load_plugin_with(list devices) {
    const char *plugin = format("%s/lib/libturboquant-plugin.so", folder_of(folder_of(own_path())));
    const char *displaced = getenv("GGML_BACKEND_PATH");
    if (!try_map_file(plugin).data) {
        fail("the plug-in %s is missing; run `make`", quoted(plugin));
    }
    if (displaced && *displaced && strcmp(name_of(displaced), name_of(plugin)) != 0) {
        set_variable(DISPLACED_BACKEND_VARIABLE, displaced);
    }
    set_variable("GGML_BACKEND_PATH", plugin);
    set_variable(DEVICES_VARIABLE, join(devices, ","));
}

char *last_lines(const char *output) {
    const list lines = split(trimmed(output, strlen(output)), '\n');
    const int skipped = lines.count > SHOWN_LINES ? lines.count - SHOWN_LINES : 0;
    return format("\n    %s", join((list){lines.items + skipped, lines.count - skipped}, "\n    "));
}

list check_plugin_loads(const char *program, const char *ours) {
    list command = {0};
    PUSH(&command, program, "--list-devices");
    const captured listing = capture(command, (capture_options){.with_errors = true});
    const char *start = strstr(listing.output, "Available devices:");
    const list lines = split(start ? start : "", '\n');
    list stock = {0};
    bool loaded = false;
    for (int i = 1; i < lines.count; i++) {
        const char *colon = strstr(lines.items[i], ": ");
        const char *name = colon ? trimmed(lines.items[i], (size_t)(colon - lines.items[i])) : "";
        loaded |= strcmp(name, ours) == 0;
        if (colon && strstr(colon, " MiB free)") && !strstr(colon, "TurboQuant") && strcmp(name, "BLAS") != 0) {
            push(&stock, name);
        }
    }
    if (!loaded) {
        fail("%s cannot load the plug-in, which needs llama.cpp v1.0.0 built with shared libraries. Build that with "
             "`make host`, or use a stock cache (-ctk q8_0 -ctv q8_0). Asked for its devices, it said:%s",
             quoted(program), last_lines(listing.output));
    }
    return stock;
}
