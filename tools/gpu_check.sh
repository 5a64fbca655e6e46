#!/bin/sh
# Checks and times the GPU engine with the programs in FOLDER, and writes FOLDER/report.txt. It needs no network.
# Usage: gpu_check.sh FOLDER [MODEL]. With a model and a GPU build of llama-bench on PATH, stock is timed too.
set -u
folder=$1
model=${2:-}
export LD_LIBRARY_PATH="$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" TURBOQUANT_KERNEL_CACHE="$folder"

section() {
    printf '\n== %s\n' "$1"
    shift
    "$@" || echo "THIS STEP FAILED, with status $?"
}

{
    "$folder/bin/turboquant" --version
    uname -srm
    engine=${TURBOQUANT_ENGINE:-$("$folder/bin/gpu_times")} || echo "THIS STEP FAILED: no GPU engine works"
    echo "engine: $engine"
    section "Every shape and pair of types, against the CPU" env TEST_ENGINE="$engine" "$folder/bin/test_kernels"
    section "Sequences, shifts and restores" env TEST_ENGINE="$engine" TEST_DIRECT=1 "$folder/bin/test_sequences"
    section "Time and memory" "$folder/bin/gpu_times" "$engine"
    if [ -n "$model" ]; then
        section "The host" "$folder/bin/turboquant" doctor llama-bench
        section "Through llama.cpp" "$folder/bin/turboquant" bench -m "$model" --types q8_0,q4_0,turbo3 --depth 0,32768,131072 -r 1
    else
        printf '\nStock llama.cpp was not timed. For that, put its llama-bench on PATH and add MODEL=FILE.\n'
    fi
} 2>&1 | grep --line-buffered -v '^\[ RUN' | tee "$folder/report.txt"

echo "The report is $folder/report.txt"
! grep -q "THIS STEP FAILED" "$folder/report.txt"
