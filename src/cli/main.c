// The turboquant command: runs a subcommand, or launches a llama.cpp program.
#include "cli/commands.h"
#include "cli/host.h"
#include "turboquant.h"

#include <string.h>

static const struct {
    const char *name;
    int (*run)(list arguments);
    const char *help;
    const char *summary;
} commands[] = {
    {"eval", command_eval, eval_help, "measure each type's accuracy on your model, and recommend one"},
    {"size", command_size, size_help, "print each type's cache size, or the longest context that fits"},
    {"bench", command_bench, bench_help, "time the kernels, or a model with and without a packed cache"},
    {"quantize", command_quantize, quantize_help, "write a model with TQ3_1S or TQ4_1S weights"},
    {"convert", command_convert, convert_help, "turn such a model into one that any llama.cpp runs"},
    {"doctor", command_doctor, doctor_help, "check a llama.cpp and its devices, and say how to fix what is wrong"},
    {"env", command_env, env_help, "print the settings for a llama.cpp that something else starts"},
    {"host", command_host, host_help, "build the pinned llama.cpp, if you have none"},
};

enum { COMMANDS = sizeof commands / sizeof *commands };

static void print_help(FILE *to) {
    fputs("usage: turboquant PROGRAM [ARGS...]\n"
          "       turboquant SUBCOMMAND [ARGS...]\n"
          "\n"
          "Runs a program of unmodified llama.cpp, given by name or path, with its KV cache packed.\n"
          "\n"
          "    turboquant llama-server -m model.gguf -ctk turbo3 -ctv turbo3\n"
          "\n"
          "-ctk and -ctv take turbo2, turbo2.5, turbo3, turbo3.5 and turbo4 beside the stock types.\n"
          "With neither given, both are turbo4. With one given, the other is f16.\n"
          "The model may have TQ3_1S or TQ4_1S weights.\n"
          "\n"
          "Subcommands, each with --help:\n",
          to);
    for (int i = 0; i < COMMANDS; i++) {
        fprintf(to, "    %-9s %s\n", commands[i].name, commands[i].summary);
    }
    fputs("\n"
          "Options:\n"
          "    --help, --version\n"
          "\n"
          "Environment:\n"
          "    TURBOQUANT_ENGINE     cuda, hip, opencl, cpu (the fastest level), or a level such as avx2\n"
          "    TURBO_LAYER_ADAPTIVE  more bits for some layers: mode 1, 2, 5, 6 or 7\n"
          "    TURBO_SPARSE_V        0 reads every value, even those of negligible weight\n",
          to);
}

static int run(const char *name, list arguments) {
    if (is_one_of(name, "-h --help help")) {
        print_help(stdout);
        return 0;
    }
    if (strcmp(name, "--version") == 0) {
        printf("turboquant %s, engine %s\n", tq_version(), tq_engine_name(0));
        return 0;
    }
    if (name[0] == '-') {
        refuse("the program comes before its flags, as in: turboquant llama-server %s ...", quoted(name));
    }
    for (int i = 0; i < COMMANDS; i++) {
        if (strcmp(name, commands[i].name) == 0) {
            const bool asks_for_help = index_of(arguments, "--help") >= 0 || index_of(arguments, "-h") >= 0;
            return asks_for_help ? fputs(commands[i].help, stdout) < 0 : commands[i].run(arguments);
        }
    }
    return launch(find_program(name), arguments);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return EXIT_USAGE;
    }
    const int status = run(argv[1], (list){argv + 2, argc - 2});
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fail("cannot write the output");
    }
    return status;
}
