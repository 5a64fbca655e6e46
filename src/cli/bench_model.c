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

static double last_number_after(const char *output, const char *label) {
    double number = 0;
    for (const char *place = output; (place = strstr(place, label)); place++) {
        number = strtod(place + strlen(label), NULL);
    }
    return number;
}

static char *run_bench(const model_bench *request, const contender *who, list test) {
    list command = {0};
    push_each(&command, (const char *const *)who->command.items);
    PUSH(&command, "-m", request->model, "-fa", "1", "-o", "json", index_of(request->passed_on, "-r") < 0 ? "-r" : NULL,
         "3");
    push_each(&command, (const char *const *)test.items);
    push_each(&command, (const char *const *)request->passed_on.items);
    const captured run = capture(command, (capture_options){.with_errors = true});
    if (run.status != 0 || !strstr(run.output, "\"avg_ts\":")) {
        fail("%s failed:%s", who->name, last_lines(run.output));
    }
    return run.output;
}

// Tokens per second in prefill and in decode. ik_llama.cpp has no -d; its -gp times decode after a prompt.
static void time_depth(const model_bench *request, const contender *who, const char *depth, double speeds[2]) {
    list help = {0};
    list test = {0};
    PUSH(&help, who->command.items[0], "--help");
    if (who->is_peer && !strstr(capture(help, (capture_options){.with_errors = true}).output, "--n-depth")) {
        PUSH(&test, "-p", "0", "-n", "0", "-gp", format("%s,%d", depth, GENERATED_TOKENS));
        speeds[0] = 0;
        speeds[1] = last_number_after(run_bench(request, who, test), "\"avg_ts\":");
        return;
    }
    PUSH(&test, "-p", format("%d", PROMPT_TOKENS), "-n", format("%d", GENERATED_TOKENS), "-d", depth);
    const char *output = run_bench(request, who, test);
    speeds[0] = strtod(strstr(output, "\"avg_ts\":") + strlen("\"avg_ts\":"), NULL);
    speeds[1] = last_number_after(output, "\"avg_ts\":");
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

void time_model(const model_bench *request, plot *figure) {
    contender *all = allocate((size_t)request->types.count + 4, sizeof *all);
    const int count = list_contenders(request, all);
    *figure = (plot){
        .title = name_of(request->model), .x_label = "tokens in the cache", .y_label = "decoded tokens per second"};
    if (!request->json) {
        printf("%-18s %8s %12s %9s %12s %9s\n", "cache", "depth", "prefill t/s", "of stock", "decode t/s", "of stock");
    }
    for (int depth = 0; depth < request->depths.count; depth++) {
        const int cells = parse_number("--depth", request->depths.items[depth], 0, TQ_MAX_CELLS);
        double stock[2] = {0};
        for (int i = 0; i < count; i++) {
            double speeds[2];
            time_depth(request, &all[i], request->depths.items[depth], speeds);
            memcpy(stock, i == 0 ? speeds : (double[2]){stock[0], stock[1]}, sizeof stock);
            if (request->json) {
                printf("%s\n  {\"cache\": \"%s\", \"depth\": %d, \"prefill_tokens_per_second\": %s, "
                       "\"decode_tokens_per_second\": %.3f}",
                       depth + i ? "," : "[", all[i].name, cells, speeds[0] > 0 ? format("%.3f", speeds[0]) : "null",
                       speeds[1]);
            } else {
                printf("%-18s %8d %22s %12.2f %9.2f\n", all[i].name, cells,
                       speeds[0] > 0 ? format("%12.2f %9.2f", speeds[0], speeds[0] / stock[0]) : "", speeds[1],
                       speeds[1] / stock[1]);
            }
            fflush(stdout);
            plot_add(figure, (plot_point){all[i].name, NULL, cells, speeds[1]});
        }
    }
    fputs(request->json ? "\n]\n" : "", stdout);
}
