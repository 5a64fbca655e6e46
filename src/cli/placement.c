#include "cli/placement.h"

#include "cli/model.h"
#include "cli/probe.h"

#include <stdlib.h>
#include <string.h>

// With no model file to look at, this many layers are taken to mean all of them.
enum { CUSTOMARY_ALL_LAYERS = 99, ALL_LAYERS = -1 };

typedef struct {
    const stock_device **items;
    int count;
} device_list;

static bool uses_one_gpu(const options *asked) {
    return asked->values[OPTION_SPLIT_MODE] && strcmp(lower_case(asked->values[OPTION_SPLIT_MODE]), "none") == 0;
}

static device_list stock_devices(const options *asked, role which, options *plan) {
    const host_facts *host = launched_host(asked->values[OPTION_RPC]);
    const char *given = asked->values[which.device] ? asked->values[which.device] : asked->values[OPTION_DEVICE];
    const list names = given && strcmp(lower_case(given), "none") != 0 ? split(given, ',') : (list){};
    device_list found = {allocate((size_t)names.count + (size_t)host->device_count, sizeof(stock_device *)), 0};
    for (int i = 0; i < names.count; i++) {
        found.items[found.count++] = find_device(host, names.items[i]);
    }
    for (int i = 0; !given && i < host->device_count; i++) {
        found.items[found.count] = &host->devices[i];
        found.count += host->devices[i].by_default;
    }
    if (uses_one_gpu(asked)) {
        const char *main_gpu = asked->values[OPTION_MAIN_GPU];
        const int index = found.count > 0 && main_gpu ? parse_number("--main-gpu", main_gpu, -1, found.count - 1) : 0;
        found = (device_list){found.items + (index > 0 ? index : 0), found.count > 0 && index >= 0};
        plan->values[OPTION_SPLIT_MODE] = "layer";
    }
    return found;
}

void place_on_stock(const options *asked, role which, options *plan) {
    const device_list devices = stock_devices(asked, which, plan);
    list names = {};
    for (int i = 0; i < devices.count; i++) {
        push(&names, devices.items[i]->name);
    }
    plan->values[which.device] = names.count ? join(names, ",") : "none";
}

// The output counts as a layer. *total gets the model's, or 1 where any number would do.
static int offloaded_layers(const options *asked, role which, int *total) {
    const char *given = asked->values[which.layers];
    const int count = !given || is_one_of(lower_case(given), "auto all")
                          ? ALL_LAYERS
                          : parse_number(option_flag(which.layers), given, INT32_MIN, INT32_MAX);
    *total = 1 + (count > 0 ? count_layers(asked->values[which.model]) : 0);
    if (count > 0 && count < CUSTOMARY_ALL_LAYERS && *total == 1) {
        refuse("%s %d needs the model's count of layers; give the model as a file with %s, or use %s 999",
               option_flag(which.layers), count, option_flag(which.model), option_flag(which.layers));
    }
    return count < 0 || count >= *total ? ALL_LAYERS : count;
}

// By -ts, or else by free memory. Returns their sum.
static float find_shares(const options *asked, device_list devices, float *shares) {
    const char *given = uses_one_gpu(asked) ? nullptr : asked->values[OPTION_TENSOR_SPLIT];
    const list parts = given ? split(join(split(given, '/'), ","), ',') : (list){};
    float sum = 0;
    for (int i = 0; i < parts.count && i < devices.count; i++) {
        char *end = nullptr;
        sum += shares[i] = strtof(parts.items[i], &end);
        if (*end || end == parts.items[i] || !(shares[i] >= 0 && shares[i] < 1e30F)) {
            refuse("-ts takes numbers such as 3,1, not %s", quoted(given));
        }
    }
    const bool by_memory = sum == 0;
    for (int i = 0; by_memory && i < devices.count; i++) {
        sum += shares[i] = (float)devices.items[i]->free_bytes + 1;
    }
    return sum;
}

// As llama.cpp deals them out, in the same arithmetic.
static void deal_layers(const float *shares, float sum, int devices, int layers, int *counts) {
    float reached = shares[0];
    for (int layer = 0, device = 0; layer < layers; layer++) {
        while (device + 1 < devices && reached / sum <= (float)layer / (float)layers) {
            reached += shares[++device];
        }
        counts[device]++;
    }
}

void place_on_pair(const options *asked, role which, const char *pair, options *plan) {
    const device_list devices = stock_devices(asked, which, plan);
    const bool is_draft = which.model == OPTION_DRAFT_MODEL;
    plan->values[which.layers] = "999";
    if (devices.count == 0) {
        check_engine(&launched_host(asked->values[OPTION_RPC])->cpu);
        plan->values[which.device] = pair;
        return;
    }
    int total = 0;
    const int offloaded = offloaded_layers(asked, which, &total);
    const bool has_tq = has_tq_weights(asked->values[which.model]);
    const bool has_gpus = !launched_host(asked->values[OPTION_RPC])
                               ->devices[launched_host(asked->values[OPTION_RPC])->device_count - 1]
                               .remote;
    if (is_draft && offloaded > 0) {
        refuse("a draft with a packed cache cannot be split between the CPU and a GPU; use -ngld 0 or -ngld 999");
    }
    float *shares = allocate((size_t)devices.count, sizeof *shares);
    int *counts = allocate((size_t)devices.count, sizeof *counts);
    deal_layers(shares, find_shares(asked, devices, shares), devices.count, offloaded, counts);

    // The CPU also looks up rows of TQ weights, with no layers of its own.
    const bool with_cpu = offloaded != ALL_LAYERS || has_tq;
    list names = {};
    list split_by = {};
    PUSH(&names, with_cpu ? format(has_gpus ? "%s@CPU" : "%s", pair) : nullptr);
    push(&split_by, format("%d", offloaded == ALL_LAYERS ? 0 : total - offloaded));
    for (int i = 0; i < devices.count && !(is_draft && offloaded == 0); i++) {
        const stock_device *device = devices.items[i];
        const bool has_layers = offloaded == ALL_LAYERS ? shares[i] > 0 || is_draft : counts[i] > 0;
        if (device->remote && has_tq) {
            refuse("TQ weights cannot go to an RPC server; drop --rpc, or make a stock file with `turboquant convert`");
        }
        // A stock GPU would take TQ weights' products off the CPU, and get them wrong.
        const bool is_ours = !device->remote && (has_layers || has_tq);
        if (is_ours) {
            check_engine(device);
        }
        push(&names, is_ours ? format("%s@%s", pair, device->name) : device->name);
        push(&split_by, offloaded == ALL_LAYERS ? format("%.9g", shares[i]) : format("%d", counts[i]));
    }
    plan->values[which.device] = join(names, ",");
    if (with_cpu && !is_draft) {
        plan->values[OPTION_TENSOR_SPLIT] = join(split_by, ",");
    }
}
