// turboquant PROGRAM ARGS...: sets the environment, then becomes the program.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/hosted.h"
#include "cli/plan.h"
#include "cli/presets.h"

#include <string.h>

static void give_notes(const char *program, const options *asked, list devices) {
    const char *fit = asked->values[OPTION_FIT];
    if (!is_off(fit) && (fit || !asked->values[OPTION_CONTEXT])) {
        note("--fit is off, since it would miscount what we hold; `turboquant size` finds the -c that fits");
    }
    if (any_packs(devices) && strstr(name_of(program), "server") && !asked->values[OPTION_CACHE_RAM]) {
        note("the server also keeps idle prompts in RAM as f16, up to 8192 MiB; --cache-ram sets that limit");
    }
}

static void replace_model(list command, const options *flags, const options *environment, option which) {
    for (int i = 0; i < command.count; i++) {
        if (command.items[i] == flags->values[which]) {
            command.items[i] = (char *)hosted_path(command.items[i]);
        }
    }
    if (environment->values[which] && !flags->values[which]) {
        set_variable(option_variable(which), hosted_path(environment->values[which]));
    }
}

static bool only_asks_for_help(list arguments) {
    return arguments.count == 1 && is_one_of(arguments.items[0], "-h --help --usage --version");
}

int launch(const char *program, list arguments) {
    list command = {0};
    push(&command, program);
    if (only_asks_for_help(arguments)) {
        push(&command, arguments.items[0]);
        replace_process(command);
    }
    host_models_for(program);
    if (strncmp(name_of(program), "llama-bench", strlen("llama-bench")) == 0) {
        return launch_bench(program, arguments);
    }
    const options environment = options_from_environment();
    const options flags = options_from_arguments(arguments, &command);
    const options asked = overlay(environment, flags);
    for (option which = 0; which < MANAGED_OPTIONS; which++) {
        if (option_variable(which)) {
            set_variable(option_variable(which), NULL); // a turbo type there would stop even --list-devices
        }
    }
    list devices = {0};
    options plan = plan_options(&asked, &devices);
    if (asked.values[OPTION_PRESETS]) {
        plan.values[OPTION_PRESETS] = translate_presets(asked.values[OPTION_PRESETS], environment, flags, &devices);
    }
    if (devices.count > 0) {
        plan.values[OPTION_DEVICE] = plan.values[OPTION_DEVICE] ? plan.values[OPTION_DEVICE] : "none";
        check_environment();
        load_plugin_with(devices);
        check_stock_devices(check_plugin_loads(program, devices.items[0]));
        give_notes(program, &asked, devices);
        replace_model(command, &flags, &environment, OPTION_MODEL);
        replace_model(command, &flags, &environment, OPTION_DRAFT_MODEL);
    }
    // By variable, because a router's flags would override its presets.
    for (option which = 0; which < MANAGED_OPTIONS; which++) {
        if (option_variable(which)) {
            set_variable(option_variable(which), plan.values[which]);
        } else if (plan.values[which]) {
            PUSH(&command, option_flag(which), plan.values[which]);
        }
    }
    replace_process(command);
}
