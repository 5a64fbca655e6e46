// turboquant doctor: what we find in a host, and what to do about each fault.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/plan.h"
#include "cli/probe.h"

const char doctor_help[] =
    "usage: turboquant doctor [PROGRAM]\n"
    "\n"
    "Shows the llama.cpp that would be used, its tables and devices, and the engine for each. Runs a self-test in it,\n"
    "and says how to fix what is wrong. PROGRAM is llama-server by default. The exit status is 1 if a launch would "
    "fail.\n"
    "\n"
    "    turboquant doctor ~/llama.cpp/build/bin/llama-server\n";

static void show(const char *label, const char *text) {
    printf("%-12s %s\n", label, text);
    fflush(stdout);
}

static int show_fault(const char *label, const char *fault, const char *fix) {
    show(label, fault);
    show("  fix", fix);
    return 1;
}

static int show_device(const char *program, const stock_device *device) {
    if (!*device->engine) {
        return show_fault(
            device->name, format("%s; no engine works: %s", device->description, device->problem),
            "update NVIDIA's driver, install ROCm's hiprtc or the GPU's OpenCL driver, or set " ENGINE_VARIABLE
            "=cpu to keep the cache in RAM");
    }
    show(device->name, format("%s; engine %s, %s route", device->description, device->engine, device->route));
    if (*device->problem) {
        show("  passed over", device->problem);
    }
    const char *fault = strcmp(device->route, "direct") == 0 ? run_self_test(program, device->name) : nullptr;
    return fault ? show_fault("  self-test", fault, "set " ENGINE_VARIABLE "=cpu to keep the cache in RAM") : 0;
}

int command_doctor(list arguments) {
    static const char NEW_HOST[] =
        "`turboquant host` builds a llama.cpp that works; put it first on PATH, or give its path";
    if (arguments.count > 1 || (arguments.count == 1 && arguments.items[0][0] == '-')) {
        refuse("doctor takes one program, as in: turboquant doctor llama-server");
    }
    const char *name = arguments.count ? arguments.items[0] : "llama-server";
    check_environment();
    show("turboquant", format("%s, %s", tq_version(), plugin_path()));
    show("CPU engines", join(engine_names(), ", "));
    const char *program = try_find_program(name);
    if (!program) {
        return show_fault("host", format("there is no %s", quoted(name)), NEW_HOST);
    }
    show("host", program);
    const host_facts host = probe_host(program, nullptr);
    if (host.fault) {
        return show_fault("tables", host.fault, NEW_HOST);
    }
    show("tables", format("ggml %s%s, laid out as since %s", host.version, host.is_newer ? " (newer than we know)" : "",
                          host.layout));
    const char *fault = run_self_test(program, "CPU");
    int status = fault ? show_fault("self-test", fault, NEW_HOST) : 0;
    if (!fault) {
        show("self-test", "passed");
    }
    status |= show_device(program, &host.cpu);
    for (int i = 0; i < host.device_count; i++) {
        status |= show_device(program, &host.devices[i]) && host.devices[i].by_default;
    }
    return status;
}
