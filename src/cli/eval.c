// turboquant eval: runs llama-perplexity once for each type, against the logits that an f16 cache gives.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/plan.h"
#include "cli/plot.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const char eval_help[] =
    "usage: turboquant eval -m MODEL [-f TEXT] [-c N] [--types LIST] [--json] [--plot FILE] [llama.cpp flags]\n"
    "\n"
    "Measures how far each cache type moves the model's predictions from those with f16, and recommends one.\n"
    "\n"
    "    -f TEXT       a UTF-8 text of at least N tokens; without it the model writes its own\n"
    "    -c N          the context, 4096 by default; its second half is measured\n"
    "    --types LIST  types or K-V pairs; by default q8_0,q4_0,turbo4,turbo3.5,turbo3,turbo2.5,turbo2\n"
    "    --plot FILE   write an SVG plot of divergence against bits\n"
    "\n"
    "Other flags, such as -t, go to llama-perplexity. The reference logits are kept in TMPDIR while it runs.\n"
    "\n"
    "    turboquant eval -m model.gguf -f notes.txt -c 8192 --plot quality.svg\n";

enum { MOST_TRIES = 8, TEXT_BYTES_PER_TOKEN = 64, SECONDS_BETWEEN_NOTES = 5 };

// A divergence at which about one top token in 25 changes.
static constexpr double ACCEPTABLE_DIVERGENCE = 0.005;

typedef struct {
    const char *model;
    const char *text;
    const char *plot;
    int context;
    bool json;
    list types;
    list passed_on;
} request;

typedef struct {
    const char *type;
    bool packed;
    double mib;
    double bits;
    double mean;
    double tail;
    double same_top;
    double seconds;
} result;

static double number_after(const char *output, const char *label) {
    const char *place = strstr(output, label);
    return place ? strtod(place + strlen(label), nullptr) : NAN;
}

static list host_command(const request *asked, const char *program, const char *type, int context) {
    const list sides = split(type, '-');
    list command = {};
    PUSH(&command, own_path(), program, "-m", asked->model, "-c", format("%d", context), "--fit", "off", "-fa", "on");
    PUSH(&command, "-ctk", sides.items[0], "-ctv", sides.items[sides.count - 1]);
    push_each(&command, (const char *const *)asked->passed_on.items);
    return command;
}

static void show_writing(const char *so_far) {
    static double last_note;
    if (tq_seconds() - last_note > SECONDS_BETWEEN_NOTES) {
        last_note = tq_seconds();
        note("the model is writing a text: %zu characters so far", strlen(so_far));
    }
}

// A text shrinks a little when it is tokenized again, so the model writes more than the context.
static gguf_span generate_text(const request *asked) {
    const int tokens = asked->context + asked->context / 4;
    list command = host_command(asked, "llama-completion", "turbo4", tokens + 64);
    PUSH(&command, "-no-cnv", "--ignore-eos", "-s", "1", "--temp", "1", "--repeat-penalty", "1.1", "-lv", "1");
    PUSH(&command, "-n", format("%d", tokens), "-p", "A long history of science, with examples.\n\nChapter 1\n\n");
    const captured run = capture(command, (capture_options){.on_output = show_writing});
    if (run.status != 0) {
        fail("the model could not write a text; give one with -f");
    }
    return (gguf_span){(const uint8_t *)run.output, strlen(run.output)};
}

// llama-perplexity wants twice the context although it reads one, so the copy has the text twice. It drops a byte
// order mark and carriage returns, which are not the text's own and would change its tokens.
static const char *write_clean_copy(gguf_span text, const request *asked, const char *prefix) {
    const size_t most = (size_t)asked->context * TEXT_BYTES_PER_TOKEN;
    const size_t size = text.size < most ? text.size : most;
    if (memchr(text.data, '\0', size)) {
        refuse("%s is not UTF-8 text; save it as UTF-8", quoted(asked->text));
    }
    char *clean = allocate(2 * size + 1, 1);
    size_t length = 0;
    for (size_t i = size >= 3 && memcmp(text.data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; i < size; i++) {
        if (text.data[i] != '\r' || i + 1 == size || text.data[i + 1] != '\n') {
            clean[length++] = (char)(text.data[i] == '\r' ? '\n' : text.data[i]);
        }
    }
    memcpy(clean + length, clean, length);
    const char *path = temporary_file(prefix);
    write_file(path, clean, 2 * length, true);
    return path;
}

static captured run_perplexity(const request *asked, const char *type, list more, list variables, double *seconds) {
    list command = host_command(asked, "llama-perplexity", type, asked->context);
    PUSH(&command, "--chunks", "1", "--no-escape", index_of(asked->passed_on, "-ub") < 0 ? "-ub" : nullptr, "64");
    push_each(&command, (const char *const *)more.items);
    const double start = tq_seconds();
    const captured run = capture(command, (capture_options){.variables = variables, .with_errors = true});
    *seconds = tq_seconds() - start;
    return run;
}

// Judged by the file that it writes, since llama.cpp's logger can lose its last lines when a quick run exits.
static double write_reference(const request *asked, const char *text, const char *logits) {
    list more = {};
    double seconds = 0;
    PUSH(&more, "-f", text, "--kl-divergence-base", logits);
    const captured run = run_perplexity(asked, "f16", more, (list){}, &seconds);
    if (run.status != 0) {
        fail("llama-perplexity failed with an f16 cache:%s", last_lines(run.output));
    }
    if (map_file(logits).size < (size_t)asked->context) {
        refuse("the text has fewer tokens than -c %d needs; give a longer text or a smaller -c", asked->context);
    }
    return seconds;
}

// A run that lost its last lines is repeated, with threads that sleep when idle and so leave the logger a core.
static captured compare_with_reference(const request *asked, const char *type, const char *logits, double *seconds) {
    list more = {};
    PUSH(&more, "--kl-divergence", "--kl-divergence-base", logits);
    captured run = run_perplexity(asked, type, more, (list){}, seconds);
    for (int tries = 1; tries < MOST_TRIES && run.status == 0 && !strstr(run.output, "Same top p:"); tries++) {
        run = run_perplexity(asked, type, more, split("OMP_WAIT_POLICY=passive", ' '), seconds);
    }
    return run;
}

static double stock_bits(const char *type) {
    static const struct {
        const char *names;
        double bits;
    } table[] = {{"f32", 32},   {"q8_0", 8.5}, {"f8_e4m3", 8},      {"q5_1", 6},
                 {"q5_0", 5.5}, {"q4_1", 5},   {"q4_0 iq4_nl", 4.5}};
    for (size_t i = 0; i < sizeof table / sizeof *table; i++) {
        if (is_one_of(type, table[i].names)) {
            return table[i].bits;
        }
    }
    return 16;
}

static cache_choice choice_of(const char *type) {
    const list sides = split(type, '-');
    return choose_cache(sides.items[0], sides.items[sides.count - 1]);
}

// `f16_mib` gets the f16 size where the plug-in reports it.
static result measure(const request *asked, const char *type, const char *logits, double *f16_mib) {
    const cache_choice choice = choice_of(type);
    result found = {.type = type, .packed = choice.packed};
    const captured run = compare_with_reference(asked, type, logits, &found.seconds);
    found.mean = number_after(run.output, "Mean    KLD:");
    found.tail = number_after(run.output, "99.9%   KLD:");
    found.same_top = number_after(run.output, "Same top p:");
    if (run.status != 0 || isnan(found.same_top)) {
        note("%s gave no result:%s", type, last_lines(run.output));
        found.mean = NAN;
    }
    double plain_mib = 0;
    double bits_by_mib = 0;
    for (const char *line = run.output; (line = strstr(line, "turboquant: K ")); line++) {
        found.mib += number_after(line, " cells, ");
        plain_mib += number_after(line, "(f16: ");
        bits_by_mib += number_after(line, " MiB, ") * number_after(line, "(f16: ");
    }
    if (choice.packed && plain_mib == 0 && !isnan(found.mean)) {
        fail("none of this model's cache can be packed:%s",
             last_lines(strstr(run.output, "turboquant:") ? strstr(run.output, "turboquant:") : ""));
    }
    *f16_mib = plain_mib > 0 ? plain_mib : *f16_mib;
    found.bits =
        choice.packed ? bits_by_mib / plain_mib : (stock_bits(choice.stock[0]) + stock_bits(choice.stock[1])) / 2;
    return found;
}

// The smallest type that is accurate enough, or else the most accurate.
static const result *recommend(const result *results, int count) {
    const result *best = results;
    for (const result *other = results + 1; other < results + count; other++) {
        const bool both_pass = best->mean <= ACCEPTABLE_DIVERGENCE && other->mean <= ACCEPTABLE_DIVERGENCE;
        best = (both_pass ? other->bits < best->bits : other->mean < best->mean) ? other : best;
    }
    return best;
}

static void print_results(const request *asked, const result *results, int count) {
    const result *best = recommend(results, count);
    const list sides = split(best->type, '-');
    if (asked->json) {
        printf("{\"model\": %s, \"context\": %d, \"recommendation\": \"%s\", \"types\": [", json_quoted(asked->model),
               asked->context, best->type);
    } else {
        printf("%-16s %6s %9s %10s %10s %9s %8s\n", "type", "bits", "MiB", "mean KLD", "99.9% KLD", "same top",
               "seconds");
    }
    for (const result *row = results; row < results + count; row++) {
        printf(asked->json
                   ? "\n  {\"type\": \"%s\", \"bits\": %.2f, \"mib\": %.1f, \"mean_kld\": %.6f, \"kld_999\": %.6f, "
                     "\"same_top_percent\": %.2f, \"seconds\": %.1f}%s"
                   : "%-16s %6.2f %9.1f %10.6f %10.6f %8.2f%% %8.1f%s\n",
               row->type, row->bits, row->mib, row->mean, row->tail, row->same_top, row->seconds,
               asked->json && row + 1 < results + count ? "," : "");
    }
    if (asked->json) {
        printf("\n]}\n");
    } else {
        printf("\nUse -ctk %s -ctv %s: %s mean KLD of at most %g.\n", sides.items[0], sides.items[sides.count - 1],
               best->mean <= ACCEPTABLE_DIVERGENCE ? "the smallest with a" : "the most accurate, since none has a",
               ACCEPTABLE_DIVERGENCE);
    }
}

static void plot_results(const request *asked, const result *results, int count) {
    plot figure = {format("%s, context %d", name_of(asked->model), asked->context),
                   "bits per value, every byte counted", "mean KL divergence from f16", nullptr, 0};
    for (const result *row = results; row < results + count; row++) {
        plot_add(&figure,
                 (plot_point){row->packed ? "turboquant" : "stock llama.cpp", row->type, row->bits, row->mean});
    }
    plot_write(&figure, asked->plot);
}

static request read_request(list arguments) {
    request asked = {.context = 4096, .types = split("q8_0,q4_0,turbo4,turbo3.5,turbo3,turbo2.5,turbo2", ',')};
    for (int i = 0; i < arguments.count; i++) {
        const char *flag = arguments.items[i];
        const option which = option_for_flag(flag);
        if (which == OPTION_MODEL) {
            asked.model = flag_value(arguments, &i);
        } else if (which == OPTION_CONTEXT) {
            asked.context = parse_number(flag, flag_value(arguments, &i), 64, 1 << 20);
        } else if (which == OPTION_KEYS || which == OPTION_VALUES) {
            refuse("eval chooses the cache types itself; name them with --types, as in --types q8_0-turbo3,turbo3");
        } else if (is_one_of(flag, "-f --file")) {
            asked.text = flag_value(arguments, &i);
        } else if (strcmp(flag, "--types") == 0) {
            asked.types = split(lower_case(flag_value(arguments, &i)), ',');
        } else if (strcmp(flag, "--plot") == 0) {
            asked.plot = flag_value(arguments, &i);
        } else if (strcmp(flag, "--json") == 0) {
            asked.json = true;
        } else {
            push(&asked.passed_on, flag);
        }
    }
    if (!asked.model) {
        refuse("eval needs a model, as in: turboquant eval -m model.gguf");
    }
    return asked;
}

// Whatever can stop the long run is tried before it.
static void check_request(const request *asked, const char *folder) {
    for (int i = 0; i < asked->types.count; i++) {
        if (split(asked->types.items[i], '-').count > 2) {
            refuse("%s is neither a type nor a pair such as q8_0-turbo3", quoted(asked->types.items[i]));
        }
        choice_of(asked->types.items[i]);
    }
    const gguf_header header = read_header(asked->model);
    const uint64_t vocabulary = gguf_number(&header, "tokenizer.ggml.tokens", 0);
    const double needed = (double)(vocabulary + 8) * asked->context + MIB;
    if ((double)free_disk_bytes(folder) < needed) {
        fail("the reference logits need %.0f MiB, and %s has %.0f free; set " OS_TEMPORARY_VARIABLE
             " to another folder or use a smaller "
             "-c",
             needed / MIB, quoted(folder), (double)free_disk_bytes(folder) / MIB);
    }
    if (asked->plot) {
        temporary_file(asked->plot);
    }
    find_program("llama-perplexity");
    check_environment();
}

int command_eval(list arguments) {
    const request asked = read_request(arguments);
    const char *chosen = getenv(OS_TEMPORARY_VARIABLE);
    const char *folder = chosen && *chosen ? chosen : "/tmp";
    const char *prefix = format("%s/turboquant-eval", folder);
    check_request(&asked, folder);
    const char *text = write_clean_copy(asked.text ? map_file(asked.text) : generate_text(&asked), &asked, prefix);
    const char *logits = temporary_file(prefix);
    note("run 1 of %d: f16, the reference", asked.types.count + 1);
    note("that took %.0f s; stock's quantized types take several times as long", write_reference(&asked, text, logits));

    result *results = allocate((size_t)asked.types.count, sizeof *results);
    double f16_mib = 0;
    int count = 0;
    for (int i = 0; i < asked.types.count; i++) {
        note("run %d of %d: %s", i + 2, asked.types.count + 1, asked.types.items[i]);
        results[count] = measure(&asked, asked.types.items[i], logits, &f16_mib);
        count += !isnan(results[count].mean);
    }
    if (count == 0) {
        return EXIT_FAILURE;
    }
    for (int i = 0; i < count; i++) {
        results[i].mib = results[i].packed ? results[i].mib : f16_mib * results[i].bits / 16;
    }
    print_results(&asked, results, count);
    if (asked.plot) {
        plot_results(&asked, results, count);
    }
    return count == asked.types.count ? 0 : EXIT_FAILURE;
}
