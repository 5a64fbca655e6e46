// turboquant llama-bench ARGS...: llama-bench takes lists and reads no variables. Each combination of cache and
// placement is planned as a launch would be. Those that one llama-bench cannot tell apart get runs of their own, whose
// output is joined.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/hosted.h"
#include "cli/merge.h"
#include "cli/plan.h"

#include <string.h>

enum { MOST_COMBINATIONS = 10000 };

// The lists that we combine. The last changes fastest.
static const option varied[] = {OPTION_MODEL,    OPTION_DEVICE,       OPTION_LAYERS, OPTION_SPLIT_MODE,
                                OPTION_MAIN_GPU, OPTION_TENSOR_SPLIT, OPTION_KEYS,   OPTION_VALUES};

enum { VARIED = sizeof varied / sizeof *varied };

typedef struct {
    list values[OPTION_COUNT];
    list rest;
    const char *output_format;
} bench_arguments;

typedef struct {
    options *items; // each value may be a list
    int count;
} run_list;

static bool is_varied(option which) {
    int i = 0;
    while (i < VARIED && varied[i] != which) {
        i++;
    }
    return i < VARIED;
}

static bench_arguments read_arguments(list arguments) {
    bench_arguments read = {.output_format = "md"};
    for (int i = 0; i < arguments.count; i++) {
        const char *flag = arguments.items[i];
        const option which = option_for_flag(flag);
        const bool has_value = which != NO_OPTION || is_one_of(flag, "-o --output");
        const char *value = has_value ? flag_value(arguments, &i) : nullptr;
        if (which != NO_OPTION) {
            push_each(&read.values[which], (const char *const *)split(value, ',').items);
        } else if (value) {
            read.output_format = value;
        }
        if (!is_varied(which)) {
            PUSH(&read.rest, flag, value);
        }
    }
    return read;
}

static const char *replaced(const char *text, char from, const char *to) {
    return text ? join(split(text, from), to) : nullptr;
}

static options combination(const bench_arguments *read, options asked, int number) {
    for (int i = VARIED - 1; i >= 0; i--) {
        const list values = read->values[varied[i]];
        asked.values[varied[i]] = values.count ? values.items[number % values.count] : asked.values[varied[i]];
        number /= values.count ? values.count : 1;
    }
    const char *device = asked.values[OPTION_DEVICE];
    asked.values[OPTION_DEVICE] = device && strcmp(device, "auto") != 0 ? replaced(device, '/', ",") : nullptr;
    asked.values[OPTION_TENSOR_SPLIT] = replaced(asked.values[OPTION_TENSOR_SPLIT], ';', ",");
    return asked;
}

// Each value of the lists that pass through must suit our devices.
static void check_other_lists(const bench_arguments *read, list pairs) {
    for (option which = 0; which < OPTION_COUNT; which++) {
        for (int i = 0; !is_varied(which) && i < read->values[which].count; i++) {
            const char *value = read->values[which].items[i];
            options asked = {};
            asked.values[which] = which != OPTION_OFFLOAD ? value : is_off(value) ? "on" : "off";
            check_supported(&asked, any_packs(pairs));
        }
    }
    if (index_of(read->rest, "-fitt") >= 0 || index_of(read->rest, "--fit-target") >= 0) {
        refuse("--fit-target would count the cache as f16 and could leave layers uncompressed; drop it");
    }
}

static bool is_same(const char *a, const char *b) {
    return a && b ? strcmp(a, b) == 0 : a == b;
}

// Joins the runs that differ in this option alone, and makes it a list.
static void join_runs(run_list *runs, option listed) {
    int kept = 0;
    for (int i = 0; i < runs->count; i++) {
        const char *value = runs->items[i].values[listed];
        int place = 0;
        for (bool same = false; place < kept && !same; place += !same) {
            same = !value == !runs->items[place].values[listed];
            for (int k = 0; k < VARIED; k++) {
                same &= varied[k] == listed ||
                        is_same(runs->items[i].values[varied[k]], runs->items[place].values[varied[k]]);
            }
        }
        const char **joined = &runs->items[place].values[listed];
        if (place == kept) {
            runs->items[kept++] = runs->items[i];
        } else if (value && index_of(split(*joined, ','), value) < 0) {
            *joined = format("%s,%s", *joined, value);
        }
    }
    runs->count = kept;
}

static run_list plan_runs(const bench_arguments *read, list *pairs) {
    const options environment = options_from_environment();
    options base = {.values = {[OPTION_KEYS] = environment.values[OPTION_KEYS],
                               [OPTION_VALUES] = environment.values[OPTION_VALUES]}};
    base.values[OPTION_RPC] = read->values[OPTION_RPC].count ? join(read->values[OPTION_RPC], ",") : nullptr;
    run_list runs = {.count = 1};
    for (int i = 0; i < VARIED; i++) {
        runs.count *= read->values[varied[i]].count ? read->values[varied[i]].count : 1;
        if (runs.count > MOST_COMBINATIONS) {
            refuse("these lists make more than %d combinations", MOST_COMBINATIONS);
        }
    }
    runs.items = allocate((size_t)runs.count, sizeof *runs.items);
    for (int i = 0; i < runs.count; i++) {
        const options asked = combination(read, base, i);
        runs.items[i] = plan_options(&asked, pairs);
    }
    for (int i = 0; i < runs.count; i++) {
        const options asked = combination(read, base, i);
        const char **values = runs.items[i].values;
        if (pairs->count > 0) {
            keep_off_our_devices(&asked, &runs.items[i]);
            const bool is_moot = !values[OPTION_LAYERS] || is_same(values[OPTION_DEVICE], "none");
            values[OPTION_LAYERS] = is_moot ? "999" : values[OPTION_LAYERS]; // so that stock shares a run with ours
        }
        values[OPTION_MODEL] = values[OPTION_MODEL] ? hosted_path(values[OPTION_MODEL]) : nullptr;
        values[OPTION_DEVICE] = replaced(values[OPTION_DEVICE], ',', "/");
        values[OPTION_TENSOR_SPLIT] = replaced(values[OPTION_TENSOR_SPLIT], ',', "/");
    }
    // With nothing of ours to run, the lists come together again as they were given.
    for (int i = VARIED - 1; i >= 0; i--) {
        if (pairs->count == 0 || varied[i] == OPTION_DEVICE || varied[i] == OPTION_MODEL) {
            join_runs(&runs, varied[i]);
        }
    }
    return runs;
}

int launch_bench(const char *program, list arguments) {
    const bench_arguments read = read_arguments(arguments);
    list pairs = {};
    const run_list runs = plan_runs(&read, &pairs);
    if (pairs.count > 0) {
        check_other_lists(&read, pairs);
        load_plugin_with(pairs);
        tell_sequences(program, 0);
    }
    list outputs = {};
    int status = 0;
    for (int i = 0; i < runs.count && status == 0; i++) {
        list command = {};
        push(&command, program);
        push_each(&command, (const char *const *)read.rest.items);
        for (int k = 0; k < VARIED; k++) {
            const char *value = runs.items[i].values[varied[k]];
            PUSH(&command, value ? option_flag(varied[k]) : nullptr, value);
        }
        PUSH(&command, pairs.count > 0 && read.values[OPTION_FLASH].count == 0 ? "-fa" : nullptr, "1");
        if (runs.count == 1) {
            replace_process(command);
        }
        const captured run = capture(command, (capture_options){});
        push(&outputs, run.output);
        status = run.status;
    }
    print_merged(read.output_format, outputs);
    return status;
}
