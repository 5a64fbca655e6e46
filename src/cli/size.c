// turboquant size: llama.cpp itself lays out the model's caches from the header, and the library sizes them.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/plan.h"
#include "gpu/mirror.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

const char size_help[] =
    "usage: turboquant size -m MODEL [-c N] [--memory SIZE] [--json] [llama.cpp flags]\n"
    "\n"
    "Prints the cache's size for each type, from the model's header alone.\n"
    "\n"
    "    -c N           the context; the default is the model's own\n"
    "    --memory SIZE  also print the longest context for which weights, working memory and cache fit, as in 24G\n"
    "\n"
    "Other flags, such as -ub, -np and --swa-full, go to llama.cpp, since they can change the cache. Each slot has\n"
    "some precise tokens; without -np, the sizes are for the four slots that llama-server has by default.\n"
    "\n"
    "    turboquant size -m model.gguf --memory 24G\n";

enum { CONTEXT_STEP = 256, LONGEST_CONTEXT = 1 << 22, PROBED_CONTEXT = 1 << 18, MOST_FIELDS = 8 };

typedef struct {
    tq_config shape; // with no heads for a plain tensor
    int layer;
    int cell_bytes; // as f16
    bool on_gpu;
    int sequences;
} cache_part;

typedef struct {
    int context;
    cache_part *parts;
    int part_count;
    double other_bytes; // weights, recurrent state and working memory
} survey;

typedef struct {
    const char *model;
    int model_layers;
    int batch;
    list passed_on;
} request;

static const struct {
    const char *name;
    double bits; // of a stock type
} rows[] = {{"f16", 16},     {"q8_0", 8.5}, {"q4_0", 4.5},   {"turbo4", 0},
            {"turbo3.5", 0}, {"turbo3", 0}, {"turbo2.5", 0}, {"turbo2", 0}};

static void read_survey_line(survey *found, const char *line) {
    const list words = split(line, ' ');
    int numbers[MOST_FIELDS] = {};
    for (int i = 1; i < words.count && i <= MOST_FIELDS; i++) {
        numbers[i - 1] = (int)strtol(words.items[i], nullptr, 10);
    }
    if (strcmp(words.items[0], SURVEY_PLAIN_LINE) == 0) {
        found->parts[found->part_count++] = (cache_part){.shape.cells = numbers[0], .cell_bytes = numbers[1]};
    } else if (strcmp(words.items[0], SURVEY_LAYER_LINE) == 0) {
        const tq_config shape = {.cells = numbers[0],
                                 .heads = numbers[2],
                                 .key_size = numbers[3],
                                 .value_size = numbers[4],
                                 .values_in_keys = numbers[5]};
        const int channels = shape.key_size + (shape.values_in_keys ? 0 : shape.value_size);
        found->parts[found->part_count++] =
            (cache_part){shape, numbers[1], 2 * shape.heads * channels, numbers[6], numbers[7]};
    } else if (words.count == 4 && isdigit((unsigned char)words.items[1][0])) {
        found->other_bytes += ((double)numbers[0] + numbers[1] + numbers[2]) * MIB;
    }
}

static survey take_survey(const request *asked, int context) {
    list command = {};
    capture_options options = {.with_errors = true};
    PUSH(&command, own_path(), "llama-fit-params", "-m", asked->model, "-c", format("%d", context), "--fit-print",
         "on");
    push_each(&command, (const char *const *)asked->passed_on.items);
    PUSH(&command, "-ctk", "turbo3", "-ctv", "turbo3");
    push(&options.variables, SURVEY_VARIABLE "=1");
    const captured run = capture(command, options);
    if (run.status != 0) {
        fail("llama.cpp could not lay out this model's cache:%s", last_lines(run.output));
    }
    const list lines = split(run.output, '\n');
    survey found = {.context = context, .parts = allocate((size_t)lines.count, sizeof *found.parts)};
    for (int i = 0; i < lines.count; i++) {
        read_survey_line(&found, lines.items[i]);
    }
    return found;
}

// A cache that was shorter than the surveyed context is a sliding window's, and grows no further.
static double cache_bytes(const request *asked, const survey *found, size_t row, int context) {
    double total = 0;
    size_t unpacked = 0;
    bool on_gpu = false;
    for (const cache_part *part = found->parts; part < found->parts + found->part_count; part++) {
        tq_config config = part->shape;
        if (context != found->context && (config.cells >= found->context || config.cells > context)) {
            config.cells = context;
        }
        type_pair pair;
        tq_layout layout;
        if (rows[row].bits > 0 || config.heads == 0) {
            total += (double)config.cells * part->cell_bytes * (rows[row].bits > 0 ? rows[row].bits / 16 : 1);
            continue;
        }
        tq_type_parse(rows[row].name, &pair.keys);
        pair.values = pair.keys;
        apply_settings(&config, pair, part->layer, asked->model_layers);
        const tq_status status = tq_layout_plan(&config, part->sequences, &layout);
        if (status != TQ_OK) {
            fail("%s", tq_status_text(status));
        }
        total += (double)(part->on_gpu ? tq_mirror_bytes(&layout, asked->batch) : tq_layout_bytes(&layout));
        unpacked = TQ_MAX(unpacked, part->on_gpu ? tq_unpacked_bytes(&layout) : 0);
        on_gpu |= part->on_gpu;
    }
    return total + (on_gpu ? (double)(tq_gpu_scratch_bytes(context, asked->batch) + unpacked) : 0);
}

// Working memory grows with the context too; it is taken as linear between two surveys.
static int longest_context(const request *asked, const survey *small, const survey *large, size_t row, double memory) {
    const double growth = (large->other_bytes - small->other_bytes) / (large->context - small->context);
    int low = 0;
    int high = LONGEST_CONTEXT / CONTEXT_STEP;
    while (low < high) {
        const int middle = (low + high + 1) / 2;
        const int context = middle * CONTEXT_STEP;
        const double other = small->other_bytes + growth * (context - small->context);
        const bool fits = other + cache_bytes(asked, large, row, context) <= memory;
        low = fits ? middle : low;
        high = fits ? high : middle - 1;
    }
    return low * CONTEXT_STEP;
}

static double parse_memory(const char *text) {
    static const char units[] = "kmgt";
    char *end = nullptr;
    const double number = strtod(text, &end);
    const char *unit = lower_case(trimmed(end, strlen(end)));
    const char *place = *unit ? strchr(units, *unit) : nullptr;
    if (!place || (unit[1] && !is_one_of(unit + 1, "b ib")) || !(number > 0 && number < 1e9)) {
        refuse("--memory takes a size with its unit, such as 24G or 512M, not %s", quoted(text));
    }
    return number * (double)(1ULL << 10 * (place - units + 1));
}

static void print_sizes(const request *asked, int context, double memory, bool json) {
    const survey exact = take_survey(asked, context);
    const survey small = memory > 0 ? take_survey(asked, 4 * CONTEXT_STEP) : exact;
    const survey large = memory > 0 ? take_survey(asked, PROBED_CONTEXT) : exact;
    const double f16_bytes = cache_bytes(asked, &exact, 0, context);
    if (json) {
        printf("{\"context\": %d, \"other_bytes\": %.0f, \"types\": [", context, exact.other_bytes);
    } else {
        printf("Context %d. Weights and working memory take %.0f MiB beside the cache.\n\n", context,
               exact.other_bytes / MIB);
        printf("%-9s %12s %11s%s\n", "type", "cache MiB", "bits/value", memory > 0 ? "  longest context" : "");
    }
    for (size_t row = 0; row < sizeof rows / sizeof *rows; row++) {
        const double bytes = cache_bytes(asked, &exact, row, context);
        const double bits = f16_bytes > 0 ? 16 * bytes / f16_bytes : 0;
        const int longest = memory > 0 ? longest_context(asked, &small, &large, row, memory) : 0;
        if (json) {
            printf("%s\n  {\"type\": \"%s\", \"bytes\": %.0f, \"bits\": %.4f%s}", row ? "," : "", rows[row].name, bytes,
                   bits, memory > 0 ? format(", \"longest_context\": %d", longest) : "");
        } else {
            printf("%-9s %12.1f %11.2f%s\n", rows[row].name, bytes / MIB, bits,
                   memory > 0 ? format(" %16d", longest) : "");
        }
    }
    fputs(json ? "\n]}\n" : f16_bytes > 0 ? "" : "\nThis model has no KV cache.\n", stdout);
}

int command_size(list arguments) {
    request asked = {.batch = TQ_USUAL_BATCH};
    int context = 0;
    double memory = 0;
    bool json = false;
    for (int i = 0; i < arguments.count; i++) {
        const char *flag = arguments.items[i];
        const option which = option_for_flag(flag);
        if (which == OPTION_MODEL) {
            asked.model = flag_value(arguments, &i);
        } else if (which == OPTION_CONTEXT) {
            context = parse_number(flag, flag_value(arguments, &i), 0, TQ_MAX_CELLS);
        } else if (is_one_of(flag, "-ub --ubatch-size")) {
            asked.batch = parse_number(flag, flag_value(arguments, &i), 1, TQ_MAX_BATCH);
            PUSH(&asked.passed_on, flag, arguments.items[i]);
        } else if (strcmp(flag, "--memory") == 0) {
            memory = parse_memory(flag_value(arguments, &i));
        } else if (strcmp(flag, "--json") == 0) {
            json = true;
        } else {
            push(&asked.passed_on, flag);
        }
    }
    if (!asked.model) {
        refuse("size needs a model, as in: turboquant size -m model.gguf -c 32768");
    }
    const gguf_header header = read_header(asked.model);
    const uint64_t trained = gguf_model_number(&header, "context_length", 0);
    asked.model_layers = count_layers(asked.model);
    print_sizes(&asked, context ? context : (int)(trained < TQ_MAX_CELLS ? trained : TQ_MAX_CELLS), memory, json);
    if (memory > 0 && !json) {
        printf("\nThe model was trained for a context of %llu.\n", (unsigned long long)trained);
    }
    return 0;
}
