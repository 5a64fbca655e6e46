// What a llama.cpp program is like, as the plug-in finds it in a trial run.
#pragma once

#include "cli/text.h"

typedef struct {
    const char *name;
    bool by_default; // llama.cpp uses it when no device is named
    bool remote;
    double free_bytes;
    const char *engine; // empty if none can serve it; nullptr for a remote one, as are the rest
    const char *route;
    const char *description;
    const char *driver_version;
    const char *problem; // with the engines that were tried first, or empty
} stock_device;

typedef struct {
    const char *fault; // why the plug-in cannot serve the program, or nullptr
    const char *version;
    const char *layout;
    bool is_newer;
    stock_device cpu;
    stock_device *devices; // remote ones first
    int device_count;
} host_facts;

// `servers` is a value of --rpc, or nullptr. A newer host is self-tested once, and the result is kept.
host_facts probe_host(const char *program, const char *servers);

// Why the host fails the self-test on a stock device, or nullptr.
const char *run_self_test(const char *program, const char *device);

// The same for the program that is being launched. It is probed at the first call, and a fault stops the command.
void set_launched_program(const char *program);
const char *launched_program(void);
const host_facts *launched_host(const char *servers);

// Stops if the device is unknown.
const stock_device *find_device(const host_facts *host, const char *name);

// Stops unless an engine can serve the device, and says if it is not the first choice. On the direct route the engine
// is self-tested once.
void check_engine(const stock_device *device);
