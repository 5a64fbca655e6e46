// turboquant quantize and turboquant convert: into the TQ weight types, and out of them.
#include "cli/commands.h"
#include "cli/host.h"
#include "cli/imatrix.h"
#include "cli/plan.h"
#include "cli/recipes.h"
#include "cli/rewrite.h"

#include <string.h>

const char quantize_help[] =
    "usage: turboquant quantize [OPTIONS] IN [OUT] TYPE [THREADS]\n"
    "\n"
    "Writes a model with TQ3_1S or TQ4_1S weights, by llama-quantize's rules. TYPE is one of those, a mixture\n"
    "(config-i, hybrid, premium), or one stock tensor type, such as Q8_0, as the base for --tensor-type.\n"
    "\n"
    "    --imatrix FILE               weigh errors by an importance matrix\n"
    "    --allow-requantize           accept tensors that are already quantized\n"
    "    --pure                       give every matrix TYPE\n"
    "    --tensor-type PATTERN=TYPE   for tensors that match a regular expression; may be repeated\n"
    "    --tensor-type-file FILE      a list of those\n"
    "    --output-tensor-type TYPE, --token-embedding-type TYPE, --leave-output-tensor\n"
    "    --dry-run                    print the size and write nothing\n"
    "\n"
    "    turboquant quantize model-f16.gguf model-TQ4_1S.gguf TQ4_1S\n";

const char convert_help[] =
    "usage: turboquant convert IN OUT TYPE [THREADS]\n"
    "\n"
    "Turns a model's TQ3_1S and TQ4_1S tensors into a stock type, so that any llama.cpp runs it. Other tensors are\n"
    "copied. Q8_0 and Q6_K add little error; Q5_K and Q4_K keep the file small.\n"
    "\n"
    "    turboquant convert model-TQ4_1S.gguf model-Q6_K.gguf Q6_K\n";

enum { MOST_THREADS = 1024 };

typedef struct {
    recipe rules;
    const char *importance;
    bool allow_requantize;
    bool dry_run;
    list positional;
} request;

static void start(void) {
    check_environment();
    load_tensor_types(find_program("llama-quantize"));
}

static bool is_number(const char *text) {
    return *text && !text[strspn(text, "0123456789")];
}

static int thread_count(list positional, int place) {
    const int threads =
        place < positional.count ? parse_number("THREADS", positional.items[place], 0, MOST_THREADS) : 0;
    return threads ? threads : os_processor_count();
}

static void add_overrides_from(recipe *rules, const char *path) {
    const list lines = read_lines(path);
    const size_t before = rules->override_count;
    for (int i = 0; i < lines.count; i++) {
        const char *line = join(split(trimmed(lines.items[i], strcspn(lines.items[i], "#")), '='), "=");
        const list words = split(join(split(line, '\t'), " "), ' ');
        for (int word = 0; word < words.count; word++) {
            if (*words.items[word]) {
                add_override(rules, words.items[word]);
            }
        }
    }
    if (rules->override_count == before) {
        refuse("%s has no entry; write one PATTERN=TYPE on each line", quoted(path));
    }
}

static request read_request(list arguments) {
    request asked = {.rules = {.output_type = NO_TYPE, .embedding_type = NO_TYPE}};
    for (int i = 0; i < arguments.count; i++) {
        const char *flag = arguments.items[i];
        if (strcmp(flag, "--imatrix") == 0) {
            asked.importance = flag_value(arguments, &i);
        } else if (strcmp(flag, "--tensor-type") == 0) {
            add_override(&asked.rules, flag_value(arguments, &i));
        } else if (strcmp(flag, "--tensor-type-file") == 0) {
            add_overrides_from(&asked.rules, flag_value(arguments, &i));
        } else if (strcmp(flag, "--output-tensor-type") == 0) {
            asked.rules.output_type = parse_tensor_type(flag, flag_value(arguments, &i));
        } else if (strcmp(flag, "--token-embedding-type") == 0) {
            asked.rules.embedding_type = parse_tensor_type(flag, flag_value(arguments, &i));
        } else if (is_one_of(flag, "--pure --leave-output-tensor --allow-requantize --dry-run")) {
            asked.rules.pure |= strcmp(flag, "--pure") == 0;
            asked.rules.leave_output |= strcmp(flag, "--leave-output-tensor") == 0;
            asked.allow_requantize |= strcmp(flag, "--allow-requantize") == 0;
            asked.dry_run |= strcmp(flag, "--dry-run") == 0;
        } else if (strncmp(flag, "--", 2) == 0) {
            refuse("quantize has no flag %s; see turboquant quantize --help", quoted(flag));
        } else {
            push(&asked.positional, flag);
        }
    }
    return asked;
}

static tensor_plan *plan_quantization(const request *asked, const model *source) {
    tensor_type *types = allocate(source->tensor_count, sizeof *types);
    tensor_plan *plans = allocate(source->tensor_count, sizeof *plans);
    const imatrix *importance = asked->importance ? read_imatrix(asked->importance) : nullptr;
    size_t weighed = 0;
    apply_recipe(&asked->rules, source, types);
    for (size_t i = 0; i < source->tensor_count; i++) {
        const model_tensor *tensor = &source->tensors[i];
        plans[i].type = types[i];
        if (types[i] == tensor->type) {
            continue;
        }
        // The mixtures are published as made from Q8_0.
        if (is_quantized(tensor->type) && !asked->allow_requantize &&
            !(asked->rules.mixture && tensor->type == TYPE_Q8_0)) {
            refuse("%s is already %s, and quantizing it again adds error; use --allow-requantize",
                   quoted(tensor->header->name), tensor_type_name(tensor->type));
        }
        plans[i].importance = importance ? importance_of(importance, tensor->header) : nullptr;
        weighed += plans[i].importance != nullptr;
        if (!plans[i].importance && needs_importance(types[i])) {
            refuse("%s needs an importance matrix for %s; use --imatrix", tensor_type_name(types[i]),
                   quoted(tensor->header->name));
        }
    }
    if (importance) {
        note("the importance matrix covers %zu of the tensors that change", weighed);
    }
    return plans;
}

int command_quantize(list arguments) {
    start();
    request asked = read_request(arguments);
    const list given = asked.positional;
    // As in llama-quantize, OUT may be left out.
    const bool names_output =
        given.count == 4 || (given.count == 3 && (!is_number(given.items[2]) || strchr(given.items[1], '.')));
    if (given.count < 2 || given.count > 4) {
        refuse("quantize needs a model and a type, as in: turboquant quantize model-f16.gguf model-TQ4_1S.gguf TQ4_1S");
    }
    const char *type = given.items[1 + names_output];
    choose_recipe(&asked.rules, type);
    if (asked.rules.pure && (asked.rules.mixture || asked.rules.override_count > 0)) {
        note("--pure gives every matrix %s, so the mixture and --tensor-type have no effect",
             tensor_type_name(asked.rules.base));
    }
    const char *output =
        names_output ? given.items[1] : format("%s/ggml-model-%s.gguf", folder_of(given.items[0]), type);
    const int threads = thread_count(given, 2 + names_output);
    const model source = open_model(given.items[0]);
    const rewrite_job job = {
        &source, plan_quantization(&asked, &source), (int)file_type_of(asked.rules.base), threads, false, WHOLE_MODEL};
    print_rewrite(&job, asked.dry_run ? measure_rewrite(&job) : rewrite_model(&job, output));
    return 0;
}

int command_convert(list arguments) {
    if (arguments.count < 3 || arguments.count > 4) {
        refuse("convert needs two files and a type, as in: turboquant convert model-TQ4_1S.gguf model-Q6_K.gguf Q6_K");
    }
    start();
    const tensor_type type = parse_tensor_type("TYPE", arguments.items[2]);
    if (is_tq_type(type) || needs_importance(type)) {
        refuse(
            "convert writes stock types that need no importance matrix, such as Q6_K; for %s use turboquant quantize",
            tensor_type_name(type));
    }
    const int threads = thread_count(arguments, 3);
    const model source = open_model(arguments.items[0]);
    tensor_plan *plans = allocate(source.tensor_count, sizeof *plans);
    size_t converted = 0;
    size_t fallen_back = 0;
    for (size_t i = 0; i < source.tensor_count; i++) {
        const bool converts = is_tq_type(source.tensors[i].type);
        plans[i].type = converts ? type_for_rows(type, source.tensors[i].header) : source.tensors[i].type;
        converted += converts;
        fallen_back += converts && plans[i].type != type;
    }
    if (converted == 0) {
        refuse("%s has no TQ3_1S or TQ4_1S tensor, so stock llama.cpp needs no other file", quoted(arguments.items[0]));
    }
    if (fallen_back > 0) {
        note("%zu tensors have rows that %s cannot hold, and get the next larger type", fallen_back,
             tensor_type_name(type));
    }
    const rewrite_job job = {&source, plans, (int)file_type_of(type), threads, false, WHOLE_MODEL};
    print_rewrite(&job, rewrite_model(&job, arguments.items[1]));
    return 0;
}
