// The subcommands. Each takes the arguments after its name and returns the exit status.
#pragma once

#include "cli/text.h"

int launch(const char *program, list arguments);
int launch_bench(const char *program, list arguments);

// These set the variables, and return the command to run.
list prepare_launch(const char *program, list arguments);
list prepare_rpc_server(const char *program, list arguments);

int command_eval(list arguments);
int command_size(list arguments);
int command_bench(list arguments);
int command_quantize(list arguments);
int command_convert(list arguments);
int command_doctor(list arguments);
int command_env(list arguments);
int command_host(list arguments);

extern const char eval_help[], size_help[], bench_help[], quantize_help[], convert_help[], doctor_help[], env_help[],
    host_help[];
