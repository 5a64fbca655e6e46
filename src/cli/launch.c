// turboquant PROGRAM ARGS...: sets the environment, then becomes the program.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/hosted.h"
#include "cli/plan.h"
#include "cli/presets.h"
#include "cli/probe.h"

#include <string.h>

static void give_notes(const char *program, const options *asked, list pairs) {
    const char *fit = asked->values[OPTION_FIT];
    if (!is_off(fit) && (fit || !asked->values[OPTION_CONTEXT])) {
        note("--fit is off, since it would miscount what we hold; `turboquant size` finds the -c that fits");
    }
    if (any_packs(pairs) && strstr(name_of(program), "server") && !asked->values[OPTION_CACHE_RAM]) {
        note("the server also keeps idle prompts in RAM as f16, up to 8192 MiB; --cache-ram sets that limit");
    }
    if (any_packs(pairs) && asked->values[OPTION_RPC]) {
        note("only local layers are packed here; a server packs its own if it was started as `turboquant "
             "ggml-rpc-server`");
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
    return arguments.count == 1 && is_one_of(arguments.items[0], "-h --help --usage --version --list-devices");
}

list prepare_launch(const char *program, list arguments) {
    list command = {};
    push(&command, program);
    set_launched_program(program);
    const options environment = options_from_environment();
    const options flags = options_from_arguments(arguments, &command);
    const options asked = overlay(environment, flags);
    for (option which = 0; which < MANAGED_OPTIONS; which++) {
        if (option_variable(which)) {
            set_variable(option_variable(which), nullptr); // a turbo type there would stop even --list-devices
        }
    }
    list pairs = {};
    options plan = plan_options(&asked, &pairs);
    int slots = parse_sequences(asked.values[OPTION_SLOTS]);
    if (asked.values[OPTION_PRESETS]) {
        plan.values[OPTION_PRESETS] =
            translate_presets(asked.values[OPTION_PRESETS], environment, flags, &pairs, &slots);
    }
    if (pairs.count > 0) {
        keep_off_our_devices(&asked, &plan);
        load_plugin_with(pairs);
        tell_sequences(program, slots);
        give_notes(program, &asked, pairs);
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
    return command;
}

int launch(const char *program, list arguments) {
    set_launched_program(program);
    if (only_asks_for_help(arguments)) {
        list command = {};
        PUSH(&command, program, arguments.items[0]);
        replace_process(command);
    }
    if (is_bench(program)) {
        return launch_bench(program, arguments);
    }
    replace_process((is_rpc_server(program) ? prepare_rpc_server : prepare_launch)(program, arguments));
}
