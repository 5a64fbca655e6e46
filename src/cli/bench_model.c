// Times a model through llama-bench: stock, packed, and a peer's build.
#include "cli/bench.h"
#include "cli/host.h"
#include "cli/plan.h"

#include <stdlib.h>
#include <string.h>

enum { PROMPT_TOKENS = 256, GENERATED_TOKENS = 32 };

typedef struct {
    const char *name;
    list command; // up to the arguments of a test
    bool is_peer;
} contender;

enum { LAYERS, WAITS, READS, WRITES, BYTES, COUNTS };

// For one layer and one token.
typedef struct {
    const char *name; // nullptr with no hand-over
    double counts[COUNTS];
} route_cost;

typedef struct {
    double prefill; // tokens per second, or 0 if that cannot be timed
    double decode;
    route_cost route;
} speeds;

static double last_number_after(const char *output, const char *label) {
    double number = 0;
    for (const char *place = output; (place = strstr(place, label)); place++) {
        number = strtod(place + strlen(label), nullptr);
    }
    return number;
}

static char *run_bench(const model_bench *request, const contender *who, list test) {
    list command = {};
    push_each(&command, (const char *const *)who->command.items);
    PUSH(&command, "-m", request->model, "-fa", "1", "-o", "json",
         index_of(request->passed_on, "-r") < 0 ? "-r" : nullptr, "3");
    push_each(&command, (const char *const *)test.items);
    push_each(&command, (const char *const *)request->passed_on.items);
    const captured run = capture(command, (capture_options){split(COUNT_VARIABLE "=1", ' '), .with_errors = true});
    if (run.status != 0 || !strstr(run.output, "\"avg_ts\":")) {
        fail("%s failed:%s", who->name, last_lines(run.output));
    }
    return run.output;
}

// Each device prints a line when a context ends.
static route_cost route_cost_in(const char *output) {
    route_cost cost = {};
    for (const char *line = output; (line = strstr(line, COUNT_LINE " ")); line++) {
        const list words = split(trimmed(line, strcspn(line, "\n")), ' ');
        for (int i = 0; i < COUNTS && words.count > 1 + COUNTS; i++) {
            cost.name = words.items[1];
            cost.counts[i] += strtod(words.items[2 + i], nullptr);
        }
    }
    for (int i = WAITS; cost.name && i < COUNTS; i++) {
        cost.counts[i] /= cost.counts[LAYERS];
    }
    return cost;
}

// ik_llama.cpp has no -d; its -gp times decode after a prompt.
static speeds time_depth(const model_bench *request, const contender *who, const char *depth) {
    list help = {};
    list test = {};
    PUSH(&help, who->command.items[0], "--help");
    if (who->is_peer && !strstr(capture(help, (capture_options){.with_errors = true}).output, "--n-depth")) {
        PUSH(&test, "-p", "0", "-n", "0", "-gp", format("%s,%d", depth, GENERATED_TOKENS));
        return (speeds){.decode = last_number_after(run_bench(request, who, test), "\"avg_ts\":")};
    }
    PUSH(&test, "-d", depth);
    if (index_of(request->passed_on, "-p") < 0) {
        PUSH(&test, "-p", format("%d", PROMPT_TOKENS));
    }
    if (index_of(request->passed_on, "-n") < 0) {
        PUSH(&test, "-n", format("%d", GENERATED_TOKENS));
    }
    const char *output = run_bench(request, who, test);
    return (speeds){strtod(strstr(output, "\"avg_ts\":") + strlen("\"avg_ts\":"), nullptr),
                    last_number_after(output, "\"avg_ts\":"), route_cost_in(output)};
}

static int list_contenders(const model_bench *request, contender *all) {
    int count = 0;
    for (int i = -1; i < request->types.count; i++) {
        const list sides = split(i < 0 ? "f16" : request->types.items[i], '-');
        const cache_choice choice = choose_cache(sides.items[0], sides.items[sides.count - 1]);
        all[count].name = choice.packed ? choice.device : format("stock %s", join(sides, "-"));
        PUSH(&all[count++].command, own_path(), "llama-bench", "-ctk", sides.items[0], "-ctv",
             sides.items[sides.count - 1]);
    }
    const list peer_types = split("f16,q8_0,q4_0", ',');
    for (int i = 0; request->peer && i < peer_types.count; i++) {
        all[count] = (contender){.name = format("peer %s", peer_types.items[i]), .is_peer = true};
        PUSH(&all[count++].command, find_program(request->peer), "-ctk", peer_types.items[i], "-ctv",
             peer_types.items[i]);
    }
    return count;
}

static void print_speeds(const char *name, int depth, speeds found, speeds stock, const char *json_separator) {
    const double *counts = found.route.counts;
    if (!json_separator) {
        printf("%-18s %8d %22s %12.2f %9.2f\n", name, depth,
               found.prefill > 0 ? format("%12.2f %9.2f", found.prefill, found.prefill / stock.prefill) : "",
               found.decode, found.decode / stock.decode);
        return;
    }
    printf("%s\n  {\"cache\": \"%s\", \"depth\": %d, \"prefill_tokens_per_second\": %s, \"decode_tokens_per_second\": "
           "%.3f",
           json_separator, name, depth, found.prefill > 0 ? format("%.3f", found.prefill) : "null", found.decode);
    if (found.route.name) {
        printf(", \"route\": \"%s\", \"waits_per_layer\": %.3f, \"reads_per_layer\": %.3f, \"writes_per_layer\": %.3f, "
               "\"bytes_per_layer\": %.0f",
               found.route.name, counts[WAITS], counts[READS], counts[WRITES], counts[BYTES]);
    }
    printf("}");
}

static const char *route_row(const char *name, int depth, speeds found, speeds stock, int layers) {
    const double *counts = found.route.counts;
    return format("%-18s %8d %7s %6.2f %6.2f %6.2f %8.1f %10.1f %10.1f", name, depth, found.route.name, counts[WAITS],
                  counts[READS], counts[WRITES], counts[BYTES] / 1024, 1e6 / found.decode / layers,
                  1e6 / stock.decode / layers);
}

void time_model(const model_bench *request, plot *figure) {
    contender *all = allocate((size_t)request->types.count + 4, sizeof *all);
    const int count = list_contenders(request, all);
    list route_rows = {};
    *figure = (plot){
        .title = name_of(request->model), .x_label = "tokens in the cache", .y_label = "decoded tokens per second"};
    if (!request->json) {
        printf("%-18s %8s %12s %9s %12s %9s\n", "cache", "depth", "prefill t/s", "of stock", "decode t/s", "of stock");
    }
    for (int depth = 0; depth < request->depths.count; depth++) {
        const int cells = parse_number("--depth", request->depths.items[depth], 0, TQ_MAX_CELLS);
        speeds stock = {};
        for (int i = 0; i < count; i++) {
            const speeds found = time_depth(request, &all[i], request->depths.items[depth]);
            stock = i == 0 ? found : stock;
            print_speeds(all[i].name, cells, found, stock, !request->json ? nullptr : depth + i ? "," : "[");
            fflush(stdout);
            plot_add(figure, (plot_point){all[i].name, nullptr, cells, found.decode});
            PUSH(&route_rows, found.route.name
                                  ? route_row(all[i].name, cells, found, stock, count_layers(request->model))
                                  : nullptr);
        }
    }
    if (request->json) {
        printf("\n]\n");
    } else if (route_rows.count > 0) {
        printf("\nFor each layer in decode. The times are of the whole layer; stock waits once for each token.\n\n"
               "%-18s %8s %7s %6s %6s %6s %8s %10s %10s\n%s\n",
               "cache", "depth", "route", "waits", "reads", "writes", "KiB", "us", "stock us", join(route_rows, "\n"));
    }
}
