// Writes a cache and attends to it through ggml's public calls, on one of our devices and on the stock CPU. On a host
// whose tables have changed, this may crash, so the launcher runs it in a process of its own.
#pragma once

#include "plugin/ggml_abi.h"

// Our device stands in front of the named one, or else of the CPU. Says what went wrong.
bool self_test_passes(host_registry *registry, const char *device_name);
