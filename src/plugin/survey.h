// Serves `turboquant size`. While llama.cpp estimates its memory it builds real graphs over tensors that have none,
// and asks us about each node. The usual review of those nodes shows what would be packed.
#pragma once

#include "plugin/device.h"

void survey_node(proxy *owner, const host_tensor *node);

// Prints the cache tensors among these. Returns the bytes of the others, so that the host's estimate leaves out caches.
size_t survey_tensors(host_buffer_type *type, host_tensor **tensors, int count);
