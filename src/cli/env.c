// turboquant env: the variables that a launch would set, for a program that something else starts.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/options.h"

#include <stdlib.h>
#include <string.h>

const char env_help[] =
    "usage: turboquant env [PROGRAM] [--format FORMAT] [llama.cpp flags]\n"
    "\n"
    "Prints the variables that make llama.cpp pack its cache when something else starts it. PROGRAM is llama-server "
    "by\n"
    "default. Give the flags for cache types, devices and layers here and not to the program, where they would\n"
    "override the variables. A partial -ngl needs -m too.\n"
    "\n"
    "    --format  sh (default), powershell, systemd, docker (for --env-file), llama-swap or json\n"
    "\n"
    "    eval \"$(turboquant env -ctk turbo3 -ctv turbo3)\"\n";

// Puts `escape` before each of the special characters, or doubles them if it is 0.
static char *escaped(const char *text, const char *special, char escape) {
    char *result = allocate(2 * strlen(text) + 1, 1);
    for (char *end = result; *text; text++) {
        if (strchr(special, *text)) {
            *end++ = (char)(escape ? escape : *text);
        }
        *end++ = *text;
    }
    return result;
}

static const char *setting_in(const char *form, const char *name, const char *value) {
    const char *both = format("%s=%s", name, value);
    if (strpbrk(value, "\r\n") && is_one_of(form, "systemd docker")) {
        refuse("%s has a line break, which the format %s cannot hold", name, form);
    }
    // PowerShell takes curly quotation marks for its own, so a literal cannot simply double the plain ones.
    if (strstr(value, "\xE2\x80") && strcmp(form, "powershell") == 0) {
        refuse("%s has punctuation that PowerShell may misread; use --format json", name);
    }
    return strcmp(form, "sh") == 0           ? format("export %s=%s", name, quoted(value))
           : strcmp(form, "powershell") == 0 ? format("$env:%s = '%s'", name, escaped(value, "'", 0))
           : strcmp(form, "systemd") == 0 ? format("Environment=\"%s\"", escaped(escaped(both, "\\\"", '\\'), "%", 0))
           : strcmp(form, "llama-swap") == 0 ? format("  - %s", json_quoted(both))
           : strcmp(form, "json") == 0       ? format("  %s: %s", json_quoted(name), json_quoted(value))
                                             : both;
}

int command_env(list arguments) {
    const bool names_program = arguments.count > 0 && arguments.items[0][0] != '-';
    const char *form = "sh";
    list flags = {};
    for (int i = names_program; i < arguments.count; i++) {
        if (strcmp(arguments.items[i], "--format") == 0) {
            form = lower_case(flag_value(arguments, &i));
        } else {
            push(&flags, arguments.items[i]);
        }
    }
    if (!is_one_of(form, "sh powershell systemd docker llama-swap json")) {
        refuse("--format takes sh, powershell, systemd, docker, llama-swap or json, not %s", quoted(form));
    }
    const char *program = find_program(names_program ? arguments.items[0] : "llama-server");
    list unmanaged = {};
    const options asked = overlay(options_from_environment(), options_from_arguments(flags, &unmanaged));
    if (is_rpc_server(program) || is_bench(program)) {
        refuse("%s reads no variables; start it as: turboquant %s ...", name_of(program), quoted(program));
    }
    if (has_tq_weights(asked.values[OPTION_MODEL]) || has_tq_weights(asked.values[OPTION_DRAFT_MODEL])) {
        refuse("TQ weights need the launcher; have the front end start `turboquant %s`, or use `turboquant convert`",
               name_of(program));
    }
    const list command = prepare_launch(program, flags);
    if (command.count > 1 + unmanaged.count) {
        note("llama.cpp has no variable for a draft's device; also give it -devd %s",
             quoted(command.items[command.count - 1]));
    }
    list lines = {};
    const list names = variables_set();
    for (int i = 0; i < names.count; i++) {
        const char *value = getenv(names.items[i]);
        PUSH(&lines, value ? setting_in(form, names.items[i], value) : nullptr);
    }
    const bool is_json = strcmp(form, "json") == 0;
    printf("%s%s\n%s",
           is_json                           ? "{\n"
           : strcmp(form, "llama-swap") == 0 ? "env:\n"
                                             : "",
           join(lines, is_json ? ",\n" : "\n"), is_json ? "}\n" : "");
    return 0;
}
