#include "cli/probe.h"

#include "cli/host.h"
#include "codec/numbers.h"
#include "settings/settings.h"

#include <stdlib.h>
#include <strings.h>

enum { HOST_FIELDS = 4, DEVICE_FIELDS = 9, LAST_ORDINARY_STATUS = 128 };

static const char *launched;

// Each of these loads the backends and ends.
static captured trial_run(const char *program, const char *servers, const char *setting) {
    list command = {};
    capture_options options = {.with_errors = true};
    PUSH(&command, program, servers ? "--rpc" : nullptr, servers);
    PUSH(&command, is_rpc_server(program) ? "-d" : "--list-devices", is_rpc_server(program) ? "none" : nullptr);
    PUSH(&options.variables, setting, DEVICES_VARIABLE "=turbo4-turbo4");
    // A turbo type there would stop the program, and one of our devices does not exist yet.
    push_each(&options.variables, (const char *const *)split("LLAMA_ARG_CACHE_TYPE_K LLAMA_ARG_CACHE_TYPE_V "
                                                             "LLAMA_ARG_DEVICE LLAMA_ARG_RPC",
                                                             ' ')
                                      .items);
    load_plugin_with((list){});
    return capture(command, options);
}

static const char *fault_in(captured run) {
    const char *said = nullptr;
    for (const char *line = run.output; (line = strstr(line, "turboquant: ")); line++) {
        said = line + strlen("turboquant: ");
    }
    return said ? format("%.*s", (int)strcspn(said, "\n"), said) : nullptr;
}

const char *run_self_test(const char *program, const char *device) {
    const captured run = trial_run(program, nullptr, format(SELF_TEST_VARIABLE "=%s", device));
    const char *fault = fault_in(run);
    return strstr(run.output, SELF_TEST_LINE) ? nullptr
           : fault && (strstr(fault, "failed") || strstr(fault, "cannot"))
               ? fault
               : format("it crashed in the self-test, with status %d", run.status);
}

static void read_line(host_facts *host, const char *line) {
    const list fields = split(line, '\t');
    const char *free_part = strstr(line, " MiB free)") ? strrchr(line, ',') : nullptr;
    if (fields.count == HOST_FIELDS && strcmp(fields.items[0], PROBE_HOST_LINE) == 0) {
        host->version = fields.items[1];
        host->layout = fields.items[2];
        host->is_newer = fields.items[3][0] == '1';
    } else if (fields.count == DEVICE_FIELDS && strcmp(fields.items[0], PROBE_DEVICE_LINE) == 0) {
        *(host->cpu.name ? &host->devices[host->device_count++] : &host->cpu) = (stock_device){
            fields.items[1], fields.items[2][0] == '1', false,           strtod(fields.items[3], nullptr),
            fields.items[4], fields.items[5],           fields.items[6], fields.items[7],
            fields.items[8]};
    } else if (free_part && strncmp(line, "RPC", 3) == 0) {
        int place = host->device_count++;
        for (; place > 0 && !host->devices[place - 1].remote; place--) {
            host->devices[place] = host->devices[place - 1];
        }
        host->devices[place] = (stock_device){.name = trimmed(line, strcspn(line, ":")),
                                              .by_default = true,
                                              .remote = true,
                                              .free_bytes = strtod(free_part + 1, nullptr) * MIB};
    }
}

static host_facts read_facts(const char *program, const char *servers) {
    const captured run = trial_run(program, servers, PROBE_VARIABLE "=1");
    const list lines = split(run.output, '\n');
    host_facts host = {.devices = allocate((size_t)lines.count, sizeof *host.devices)};
    for (int i = 0; i < lines.count; i++) {
        // Splitting has trimmed the tab before an empty last field.
        read_line(&host, split(lines.items[i], '\t').count == DEVICE_FIELDS - 1 ? format("%s\t", lines.items[i])
                                                                                : lines.items[i]);
    }
    if (!host.cpu.name) {
        host.fault = fault_in(run) ? fault_in(run)
                                   : format("it does not load plug-ins, so it is static or older than b8738. Asked for "
                                            "its devices, it said:%s",
                                            last_lines(run.output));
    } else if (servers && (host.device_count == 0 || !host.devices[0].remote)) {
        fail("llama.cpp finds no device at --rpc %s:%s", quoted(servers), last_lines(run.output));
    } else if (run.status < 0 || run.status > LAST_ORDINARY_STATUS) {
        // The list of devices may be cut short, and the model would then run on the CPU.
        host.fault = format("it crashed while its GPU engines started, which " ENGINE_VARIABLE "=cpu avoids:%s",
                            last_lines(run.output));
    }
    return host;
}

// The file whose presence says that a self-test has passed. Any change to the program, to its ggml, to our plug-in or
// to what `subject` names calls for a new test.
static const char *proof_path(const char *program, const char *subject) {
    const char *library = find_library_of(program, "ggml-base");
    const uint64_t stamp = tq_mix(tq_mix(file_stamp(program) + hash_of(subject)) + file_stamp(plugin_path())) +
                           hash_of(absolute_path(program)) + (library ? file_stamp(library) : 0);
    return cache_path(format("hosts/%016llx", (unsigned long long)stamp));
}

static bool is_proven(const char *path) {
    const gguf_span kept = try_map_file(path);
    return kept.data && kept.size == 0;
}

// Only a pass is kept. A test may also fail because it was killed or had no memory, and it is quick to repeat.
static const char *run_and_remember(const char *program, const char *device, const char *path) {
    const char *fault = run_self_test(program, device);
    if (!fault && !try_make_folders(folder_of(path))) {
        write_file(path, "", 0, false);
    }
    return fault;
}

static const char *test_once(const char *program, const char *version) {
    const char *path = proof_path(program, version);
    if (is_proven(path)) {
        return nullptr;
    }
    const char *fault = run_and_remember(program, "CPU", path);
    if (!fault) {
        note("ggml %s is newer than this turboquant, and has passed its self-test", version);
    }
    return fault;
}

host_facts probe_host(const char *program, const char *servers) {
    set_variable(TRUSTED_VARIABLE, nullptr);
    host_facts host = read_facts(program, servers);
    if (host.is_newer) {
        const char *fault = test_once(program, host.version);
        if (fault) {
            host.fault = format("its ggml %s is newer than this turboquant, and %s", host.version, fault);
            return host;
        }
        set_variable(TRUSTED_VARIABLE, host.version);
        host = read_facts(program, servers);
    }
    return host;
}

void set_launched_program(const char *program) {
    launched = program;
}

const char *launched_program(void) {
    return launched;
}

const host_facts *launched_host(const char *servers) {
    static host_facts host;
    static const char *probed_servers;
    if (!probed_servers || strcmp(probed_servers, servers ? servers : "") != 0) {
        probed_servers = servers ? servers : "";
        host = probe_host(launched, servers);
    }
    if (host.fault) {
        fail(
            "%s cannot load the plug-in: %s\n`turboquant host` builds a llama.cpp that can. Or use a stock cache: -ctk "
            "q8_0 -ctv q8_0",
            quoted(launched), host.fault);
    }
    return &host;
}

const stock_device *find_device(const host_facts *host, const char *name) {
    list names = {};
    for (int i = 0; i < host->device_count; i++) {
        if (strcasecmp(host->devices[i].name, name) == 0) {
            return &host->devices[i];
        }
        push(&names, host->devices[i].name);
    }
    refuse("this llama.cpp has no device %s; %s", quoted(name),
           names.count ? format("use %s", join(names, ", ")) : "drop the flag, and the model runs on the CPU");
}

void check_engine(const stock_device *device) {
    static list noted;
    if (!*device->engine) {
        refuse("no GPU engine works beside %s (%s). Set " ENGINE_VARIABLE "=cpu to keep the cache in RAM, which may "
               "be far slower, or use a stock cache: -ctk q8_0 -ctv q8_0",
               device->name, device->problem);
    }
    // An engine checks its kernels whenever it starts. Only llama.cpp itself can show that they keep in step with it.
    const char *path =
        proof_path(launched, format("%s %s %s", device->description, device->engine, device->driver_version));
    if (strcmp(device->route, "direct") == 0 && !is_proven(path)) {
        const char *fault = run_and_remember(launched, device->name, path);
        if (fault) {
            refuse("the %s engine does not work inside this llama.cpp on %s (%s). Set " ENGINE_VARIABLE
                   "=cpu to keep the cache in RAM, or use a stock cache: -ctk q8_0 -ctv q8_0",
                   device->engine, device->name, fault);
        }
    }
    if (*device->problem && index_of(noted, device->name) < 0) {
        push(&noted, device->name);
        note("%s gets the engine %s, after %s", device->name, device->engine, device->problem);
    }
}
