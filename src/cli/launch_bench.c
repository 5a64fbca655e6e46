// turboquant llama-bench ARGS...: llama-bench takes lists and reads no variables. Our pairs become a list of devices.
// It would try every stock type on every device, so stock pairs other than f16 get runs of their own, whose output is
// joined to the first.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/hosted.h"
#include "cli/merge.h"
#include "cli/plan.h"

#include <string.h>

typedef struct {
    list values[OPTION_COUNT];
    list rest;
    const char *output_format;
    const char *stock_device; // for runs with a stock cache
} bench_arguments;

static bench_arguments read_arguments(list arguments) {
    bench_arguments read = {.output_format = "md", .stock_device = "none"};
    for (int i = 0; i < arguments.count; i++) {
        const char *flag = arguments.items[i];
        const option which = option_for_flag(flag);
        const bool has_value = which != NO_OPTION || is_one_of(flag, "-o --output");
        const char *value = has_value ? flag_value(arguments, &i) : NULL;
        if (which != NO_OPTION) {
            push_each(&read.values[which], (const char *const *)split(value, ',').items);
        } else if (value) {
            read.output_format = value;
        }
        if (which == OPTION_MODEL) {
            const list models = split(value, ',');
            for (int k = 0; k < models.count; k++) {
                read.stock_device = has_tq_weights(models.items[k]) ? WEIGHTS_DEVICE : read.stock_device;
                models.items[k] = (char *)hosted_path(models.items[k]);
            }
            value = join(models, ",");
        }
        if (which != OPTION_KEYS && which != OPTION_VALUES) {
            PUSH(&read.rest, flag, value);
        }
    }
    return read;
}

// Each value of each list must suit our devices.
static void check_lists(const bench_arguments *read, list ours) {
    const char *type = any_packs(ours) ? "turbo4" : "f16";
    const list models = read->values[OPTION_MODEL];
    for (option which = OPTION_DEVICE; which < OPTION_MODEL; which++) {
        for (int i = 0; i < read->values[which].count * (models.count ? models.count : 1); i++) {
            const char *value = read->values[which].items[i % read->values[which].count];
            options asked = {
                .values = {[OPTION_KEYS] = type,
                           [OPTION_MODEL] = models.count ? models.items[i / read->values[which].count] : NULL}};
            list devices = {0};
            asked.values[which] = which != OPTION_OFFLOAD ? value : is_off(value) ? "on" : "off";
            plan_options(&asked, &devices);
        }
    }
}

static list run_with(const char *program, const bench_arguments *read, cache_choice choice, const char *devices) {
    list command = {0};
    push(&command, program);
    push_each(&command, (const char *const *)read->rest.items);
    PUSH(&command, "-ctk", choice.stock[TQ_KEYS], "-ctv", choice.stock[TQ_VALUES], devices ? "-dev" : NULL, devices);
    if (devices && read->values[OPTION_FLASH].count == 0) {
        PUSH(&command, "-fa", "on");
    }
    return command;
}

int launch_bench(const char *program, list arguments) {
    const bench_arguments read = read_arguments(arguments);
    const list keys = read.values[OPTION_KEYS];
    const list values = read.values[OPTION_VALUES];
    const int value_count = values.count ? values.count : 1;
    const int pair_count = (keys.count ? keys.count : 1) * value_count;
    const options environment = options_from_environment();
    cache_choice *stock_pairs = allocate((size_t)pair_count, sizeof *stock_pairs);
    int stock_count = 0;
    list ours = {0};
    PUSH(&ours, strcmp(read.stock_device, WEIGHTS_DEVICE) == 0 ? WEIGHTS_DEVICE : NULL);
    list devices = {0};
    for (int i = 0; i < pair_count; i++) {
        const cache_choice choice =
            choose_cache(keys.count ? keys.items[i / value_count] : environment.values[OPTION_KEYS],
                         values.count ? values.items[i % value_count] : environment.values[OPTION_VALUES]);
        const char *device = choice.packed ? choice.device : read.stock_device;
        if (strcmp(choice.stock[TQ_KEYS], "f16") != 0 || strcmp(choice.stock[TQ_VALUES], "f16") != 0) {
            stock_pairs[stock_count++] = choice;
        } else if (index_of(devices, device) < 0) {
            push(&devices, device);
            PUSH(&ours, choice.packed ? device : NULL);
        }
    }
    if (ours.count == 0) {
        list command = {0};
        push(&command, program);
        push_each(&command, (const char *const *)read.rest.items);
        PUSH(&command, "-ctk",
             keys.count ? lower_case(join(keys, ","))
                        : choose_cache(environment.values[OPTION_KEYS], "f16").stock[TQ_KEYS]);
        PUSH(&command, "-ctv",
             values.count ? lower_case(join(values, ","))
                          : choose_cache("f16", environment.values[OPTION_VALUES]).stock[TQ_VALUES]);
        replace_process(command);
    }
    check_environment();
    check_lists(&read, ours);
    if (index_of(arguments, "-fitt") >= 0 || index_of(arguments, "--fit-target") >= 0) {
        refuse("--fit-target would count the cache as f16 and could leave layers uncompressed; drop it");
    }
    if (read.values[OPTION_DEVICE].count > 0) {
        refuse("-dev would time TQ weights on a device that cannot read them; drop it");
    }
    load_plugin_with(ours);
    check_stock_devices(check_plugin_loads(program, ours.items[0]));

    list *runs = allocate((size_t)stock_count + 1, sizeof *runs);
    int run_count = 0;
    if (devices.count > 0) {
        runs[run_count++] = run_with(program, &read, choose_cache("f16", "f16"), join(devices, ","));
    }
    for (int i = 0; i < stock_count; i++) {
        runs[run_count++] = run_with(program, &read, stock_pairs[i], read.stock_device);
    }
    if (run_count == 1) {
        replace_process(runs[0]);
    }
    list outputs = {0};
    int status = 0;
    for (int i = 0; i < run_count && status == 0; i++) {
        const captured run = capture(runs[i], (capture_options){0});
        push(&outputs, run.output);
        status = run.status;
    }
    print_merged(read.output_format, outputs);
    return status;
}
