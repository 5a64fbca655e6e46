// turboquant ggml-rpc-server ARGS...: the server offers our devices in place of its own, and its clients never know.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/plan.h"
#include "cli/probe.h"

#include <string.h>

list prepare_rpc_server(const char *program, list arguments) {
    options asked = options_from_environment();
    list command = {};
    const char *named = nullptr;
    push(&command, program);
    for (int i = 0; i < arguments.count; i++) {
        const option which = option_for_flag(arguments.items[i]);
        if (which == OPTION_KEYS || which == OPTION_VALUES) {
            asked.values[which] = flag_value(arguments, &i);
        } else if (is_one_of(arguments.items[i], "-d --device")) {
            named = flag_value(arguments, &i);
        } else {
            push(&command, arguments.items[i]);
        }
    }
    const cache_choice cache = choose_cache(asked.values[OPTION_KEYS], asked.values[OPTION_VALUES]);
    if (!cache.packed) {
        refuse(
            "an RPC server's clients choose stock types themselves; name a turbo type, or start it without turboquant");
    }
    check_environment();
    const host_facts *host = launched_host(nullptr);
    list names = named ? split(join(split(named, '/'), ","), ',') : (list){};
    for (int i = 0; !named && i < (host->device_count ? host->device_count : 1); i++) {
        push(&names, host->device_count ? host->devices[i].name : "CPU");
    }
    for (int i = 0; i < names.count; i++) {
        const bool is_cpu = strcmp(lower_case(names.items[i]), "cpu") == 0;
        const stock_device *device = is_cpu ? &host->cpu : find_device(host, names.items[i]);
        check_engine(device);
        names.items[i] = format(is_cpu ? "%s" : "%s@%s", cache.device, device->name);
    }
    load_plugin_with(split(cache.device, ','));
    set_variable(RPC_SERVER_VARIABLE, "1");
    os_survive_closed_sockets(); // stock's server ends if a client dies while it waits for an answer
    note("clients keep their default f16 cache, which is packed here. They count it as f16, so give them --fit off and "
         "a -c from `turboquant size`");
    PUSH(&command, "-d", join(names, ","));
    return command;
}
