// Reads and writes of the tensors in our buffers, which ggml addresses as plain bytes.
#pragma once

#include "plugin/ggml_abi.h"

// Fills in those slots of a buffer's table.
void add_transfers(host_buffer_table *table);
