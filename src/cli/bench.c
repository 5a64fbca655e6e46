// turboquant bench: reads the lists of cases and prints their timings.
#include "cli/bench.h"

#include "cli/commands.h"
#include "cli/host.h"
#include "cli/plan.h"

#include <stdlib.h>
#include <string.h>

const char bench_help[] =
    "usage: turboquant bench [LISTS] [--json] [--plot FILE]\n"
    "       turboquant bench -m MODEL [--types LIST] [--depth LIST] [--peer PATH] [--json] [--plot FILE] [llama-bench "
    "flags]\n"
    "\n"
    "Without a model, times one layer's calls on random data, for every combination of these lists:\n"
    "\n"
    "    --operations  attend (default), write, export, import, shift, or all\n"
    "    --types       types or K-V pairs such as q8_0-turbo3; turbo3 by default\n"
    "    --head        head sizes: 128 (default), K and V as in 192/128, or mla\n"
    "    --kv-heads    8 by default\n"
    "    --gqa         query heads for each of them; 4 by default\n"
    "    --depth       cells of each sequence; 32768 by default\n"
    "    --batch       tokens of each sequence in a call; 1 by default\n"
    "    --sequences   1 by default\n"
    "    --engine      engines, or all; the fastest by default\n"
    "    --threads     all processors by default\n"
    "\n"
    "With a model, runs llama-bench with stock f16 and with each type, at depths 0 and 4096 by default.\n"
    "Beside a GPU it also prints what each layer's hand-over takes in decode.\n"
    "--peer names the llama-bench of another build, such as ik_llama.cpp's. --plot draws speed against depth as SVG.\n"
    "\n"
    "    turboquant bench --head 64,128 --batch 1,128 --depth 8192\n";

// In the order of the table's columns. The last list changes fastest.
enum { TYPES, ENGINE, HEAD, KV_HEADS, GQA, SEQUENCES, BATCH, THREADS, DEPTH, DIMENSIONS };

static const char *const dimension_names[DIMENSIONS] = {"types",     "engine", "head",    "kv-heads", "gqa",
                                                        "sequences", "batch",  "threads", "depth"};
static const char *const operation_names[BENCH_OPERATIONS] = {"attend", "write", "export", "import", "shift"};

typedef struct {
    list lists[DIMENSIONS];
    list operations;
    const char *plot_path;
    model_bench model;
} request;

static bench_case read_case(const char *const values[DIMENSIONS]) {
    const list sides = split(values[TYPES], '-');
    const bool mla = strcmp(values[HEAD], "mla") == 0;
    const list sizes = split(mla ? "576/512" : values[HEAD], '/');
    bench_case shape = {
        .engine = values[ENGINE],
        .key_size = parse_number("--head", sizes.items[0], 16, TQ_MAX_HEAD_SIZE),
        .value_size = parse_number("--head", sizes.items[sizes.count - 1], 16, TQ_MAX_HEAD_SIZE),
        .values_in_keys = mla,
        .kv_heads = parse_number("--kv-heads", values[KV_HEADS], 1, TQ_MAX_HEADS),
        .gqa = parse_number("--gqa", values[GQA], 1, TQ_MAX_HEADS),
        .depth = parse_number("--depth", values[DEPTH], 1, TQ_MAX_CELLS),
        .batch = parse_number("--batch", values[BATCH], 1, TQ_MAX_BATCH),
        .sequences = parse_number("--sequences", values[SEQUENCES], 1, 256),
        .threads = parse_number("--threads", values[THREADS], 1, 1024),
    };
    if (tq_type_parse(sides.items[0], &shape.types.keys) != TQ_OK ||
        tq_type_parse(sides.items[sides.count - 1], &shape.types.values) != TQ_OK) {
        refuse("--types takes turbo2 to turbo4, q8_0, f16 and pairs such as q8_0-turbo3, not %s",
               quoted(values[TYPES]));
    }
    if (!tq_engine_resolve(shape.engine)) {
        refuse("the engine %s cannot run here (%s); use cpu or all", quoted(shape.engine),
               tq_engine_problem(shape.engine));
    }
    return shape;
}

static bench_case case_at(const request *asked, long number, const char *values[DIMENSIONS]) {
    for (int i = DIMENSIONS - 1; i >= 0; i--) {
        values[i] = asked->lists[i].items[number % asked->lists[i].count];
        number /= asked->lists[i].count;
    }
    return read_case(values);
}

static void print_cells(const char *first, const char *const values[DIMENSIONS]) {
    printf("%-9s %-17s", first, values[TYPES]);
    for (int i = ENGINE; i < DIMENSIONS; i++) {
        printf(" %*s", strlen(dimension_names[i]) > 7 ? 9 : 7, values[i]);
    }
}

static void print_timing(const char *operation, const char *const values[DIMENSIONS], bench_timing timing,
                         double bandwidth, const char *json_separator) {
    const double rate = timing.bytes / timing.median;
    if (!json_separator) {
        print_cells(operation, values);
        printf(" %10.4f %10.4f %7.2f %9.0f%%\n", timing.median * 1e3, timing.slowest * 1e3, rate / 1e9,
               100 * rate / bandwidth);
        return;
    }
    printf("%s\n  {\"operation\": \"%s\"", json_separator, operation);
    for (int i = 0; i < DIMENSIONS; i++) {
        printf(", \"%s\": %s", dimension_names[i],
               i <= HEAD ? json_quoted(values[i]) : format("%ld", strtol(values[i], nullptr, 10)));
    }
    printf(", \"seconds\": %.9f, \"slowest_seconds\": %.9f, \"bytes_per_second\": %.0f, \"bandwidth_share\": %.4f}",
           timing.median, timing.slowest, rate, rate / bandwidth);
}

// Names a plotted line by the lists that have several values.
static const char *series_name(const request *asked, const char *operation, const char *const values[DIMENSIONS]) {
    list words = {};
    PUSH(&words, operation, values[TYPES]);
    for (int i = ENGINE; i < DEPTH; i++) {
        PUSH(&words, asked->lists[i].count > 1 ? format("%s %s", dimension_names[i], values[i]) : nullptr);
    }
    return join(words, ", ");
}

static void time_kernels(const request *asked, plot *figure) {
    const char *values[DIMENSIONS];
    bool wanted[BENCH_OPERATIONS];
    long cases = 1;
    for (int i = 0; i < DIMENSIONS; i++) {
        cases *= asked->lists[i].count;
        if (cases > 100000) {
            refuse("these lists make more than 100000 cases");
        }
    }
    for (long number = 0; number < cases; number++) {
        case_at(asked, number, values); // refuses a bad value before anything is timed
    }
    for (int i = 0; i < BENCH_OPERATIONS; i++) {
        wanted[i] = index_of(asked->operations, operation_names[i]) >= 0 || index_of(asked->operations, "all") >= 0;
    }
    const double bandwidth = measure_bandwidth(os_processor_count());
    const char *separator = asked->model.json ? "[" : nullptr;
    *figure = (plot){.title = "One layer", .x_label = "cells in the cache", .y_label = "calls per second"};
    if (!separator) {
        printf("This machine reads %.1f GB/s on %d threads.\n\n", bandwidth / 1e9, os_processor_count());
        print_cells("operation", dimension_names);
        printf(" %10s %10s %7s %10s\n", "ms", "slowest", "GB/s", "bandwidth");
    }
    for (long number = 0; number < cases; number++) {
        const bench_case shape = case_at(asked, number, values);
        bench_timing timings[BENCH_OPERATIONS];
        time_case(&shape, wanted, timings);
        for (int i = 0; i < BENCH_OPERATIONS; i++) {
            if (wanted[i]) {
                print_timing(operation_names[i], values, timings[i], bandwidth, separator);
                plot_add(figure, (plot_point){series_name(asked, operation_names[i], values), nullptr, shape.depth,
                                              1 / timings[i].median});
                separator = separator ? "," : nullptr;
            }
        }
        fflush(stdout);
    }
    fputs(separator ? "\n]\n" : "", stdout);
}

static request read_request(list arguments) {
    request asked = {.operations = split("attend", ',')};
    for (int i = 0; i < arguments.count; i++) {
        const char *given = arguments.items[i];
        const char *flag = strcmp(given, "-t") == 0 ? "--threads" : strcmp(given, "-d") == 0 ? "--depth" : given;
        const int dimension =
            strncmp(flag, "--", 2) == 0 ? index_of((list){(char **)dimension_names, DIMENSIONS}, flag + 2) : -1;
        if (dimension >= 0) {
            asked.lists[dimension] = split(lower_case(flag_value(arguments, &i)), ',');
        } else if (strcmp(flag, "--operations") == 0) {
            asked.operations = split(lower_case(flag_value(arguments, &i)), ',');
        } else if (option_for_flag(flag) == OPTION_MODEL) {
            asked.model.model = flag_value(arguments, &i);
        } else if (strcmp(flag, "--peer") == 0) {
            asked.model.peer = flag_value(arguments, &i);
        } else if (strcmp(flag, "--plot") == 0) {
            asked.plot_path = flag_value(arguments, &i);
        } else if (strcmp(flag, "--json") == 0) {
            asked.model.json = true;
        } else {
            push(&asked.model.passed_on, flag);
        }
    }
    return asked;
}

static void check_request(const request *asked) {
    if (!asked->model.model && (asked->model.passed_on.count > 0 || asked->model.peer)) {
        refuse("without -m MODEL, bench has no flag %s; see turboquant bench --help",
               asked->model.peer ? "--peer" : quoted(asked->model.passed_on.items[0]));
    }
    for (int i = ENGINE; asked->model.model && i < THREADS; i++) {
        if (asked->lists[i].count > 0) {
            refuse("--%s is for timing kernels; drop it or -m", dimension_names[i]);
        }
    }
    for (int i = 0; i < asked->operations.count; i++) {
        if (!is_one_of(asked->operations.items[i], "attend write export import shift all")) {
            refuse("--operations takes attend, write, export, import, shift and all, not %s",
                   quoted(asked->operations.items[i]));
        }
    }
    if (asked->plot_path) {
        temporary_file(asked->plot_path);
    }
    check_environment();
}

int command_bench(list arguments) {
    request asked = read_request(arguments);
    check_request(&asked);
    const char *forced = getenv(ENGINE_VARIABLE);
    const char *const defaults[DIMENSIONS] = {"turbo3",
                                              forced && *forced && strcmp(forced, "cpu") != 0 ? forced
                                                                                              : tq_engine_name(0),
                                              "128",
                                              "8",
                                              "4",
                                              "1",
                                              "1",
                                              format("%d", os_processor_count()),
                                              asked.model.model ? "0,4096" : "32768"};
    if (asked.lists[THREADS].count > 0) {
        PUSH(&asked.model.passed_on, "-t", asked.lists[THREADS].items[0]);
    }
    for (int i = 0; i < DIMENSIONS; i++) {
        asked.lists[i] = asked.lists[i].count ? asked.lists[i] : split(defaults[i], ',');
    }
    if (index_of(asked.lists[ENGINE], "all") >= 0) {
        asked.lists[ENGINE] = engine_names();
    }
    plot figure;
    if (asked.model.model) {
        asked.model.types = asked.lists[TYPES];
        asked.model.depths = asked.lists[DEPTH];
        time_model(&asked.model, &figure);
    } else {
        time_kernels(&asked, &figure);
    }
    if (asked.plot_path) {
        plot_write(&figure, asked.plot_path);
    }
    return 0;
}
