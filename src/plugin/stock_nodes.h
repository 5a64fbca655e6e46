// Nodes that make the stock backend the host of gpu/prefill.h and gpu/weights.h.
#pragma once

#include "gpu/prefill.h"
#include "gpu/weights.h"
#include "plugin/ggml_abi.h"

// The node that the stock backend runs, and the sources of it that are ours. A backend keeps what it has prepared for a
// graph under its first node's address, so these stay in one place.
typedef struct {
    host_tensor node;
    host_tensor sources[ATTEND_SOURCES];
} stock_node;

// Makes the part of the attention node `whole` that a pass covers. Its buffer stands in for our memory's.
void stock_attention_make(stock_node *part, const host_tensor *whole, const tq_unpacked *work);

// The same for a product with TQ weights.
void stock_product_make(stock_node *part, const host_tensor *whole, const tq_widened *work);
