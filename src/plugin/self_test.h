// Writes a cache and attends to it through ggml's public calls, on one of our devices and on the CPU. On a host whose
// tables have changed, this may crash, so the launcher runs it in a process of its own.
#pragma once

#include "plugin/ggml_abi.h"

// Says what went wrong.
bool self_test_passes(host_registry *registry);
