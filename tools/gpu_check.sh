#!/bin/sh
# Checks and times the GPU engine with the programs in FOLDER, and writes FOLDER/report.txt. It needs no network.
# Usage: gpu_check.sh FOLDER [STAGE...]. The stages are kernels, host, logits and times; by default, all of them.
# MODEL names a model in place of a random one, and LLAMA a folder of llama.cpp's programs in place of a new build.
# DEPTHS and PROMPT_TOKENS say what is timed.
set -u
folder=$(cd "$1" && pwd) || exit
shift
tools=$(dirname "$0")
model=${MODEL:-$folder/random.gguf}
export LD_LIBRARY_PATH="$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" TURBOQUANT_KERNEL_CACHE="$folder"
export PATH="$folder/bin:${LLAMA:-$folder/llama.cpp/build/bin}:$PATH"

section() {
    printf '\n== %s\n' "$1"
    shift
    "$@" || echo "THIS STEP FAILED, with status $?"
}

build_host() {
    if [ -n "${LLAMA:-}" ]; then
        return
    fi
    if [ "$engine" != cuda ]; then
        echo "Only a CUDA build is made here. Name the folder of your llama-bench and llama-perplexity in LLAMA."
        return 1
    fi
    mkdir -p "$folder/llama.cpp/source"
    tar -xJf "$folder/llama.cpp.tar.xz" -C "$folder/llama.cpp/source"
    PROGRAMS="llama-bench llama-perplexity llama-fit-params" sh "$tools/host.sh" "$folder/llama.cpp" -DGGML_CUDA=ON \
        -DCMAKE_CUDA_ARCHITECTURES="${CUDAARCHS:-native}" -DGGML_CUDA_NCCL=OFF -DLLAMA_BUILD_TESTS=OFF \
        >"$folder/host.log" 2>&1 || { tail -n 20 "$folder/host.log" && false; }
}

write_model() {
    [ -e "$model" ] || [ -n "${MODEL:-}" ] ||
        PYTHONPATH="$folder/python" python3 "$tools/../bench/random_model.py" --layers 32 "$model"
}

# Of turbo3 from stock f16, with the named engine.
divergence() {
    TURBOQUANT_ENGINE=$1 turboquant eval -m "$model" -f "$tools/../docs/usage.md" -c 1024 --types turbo3 --json |
        sed -n 's/.*"type": "turbo3".*"mean_kld": \([0-9.]*\).*/\1/p'
}

# The engines' codes are two draws of the same error, and one draw moves a real model's divergence by up to a quarter.
compare_logits() {
    awk -v cpu="$(divergence cpu)" -v gpu="$(divergence "$engine")" 'BEGIN {
        print "Divergence of turbo3 from f16:", cpu, "on the CPU engine, and", gpu, "on the GPU engine"
        exit !(cpu != "" && gpu != "" && gpu <= 1.5 * cpu)
    }'
}

run_stage() {
    case $1 in
    kernels)
        section "Every shape and pair of types, against the CPU" env TEST_ENGINE="$engine" test_kernels
        section "Sequences, shifts and restores" env TEST_ENGINE="$engine" TEST_DIRECT=1 test_sequences
        section "A layer's time and memory" gpu_times "$engine"
        ;;
    host)
        section "Building llama.cpp" build_host
        section "The host" turboquant doctor llama-bench
        ;;
    logits)
        write_model
        section "Logits, beside the CPU engine's" compare_logits
        ;;
    times)
        write_model
        section "Through llama.cpp" turboquant bench -m "$model" --types q8_0,q4_0,turbo3 \
            --depth "${DEPTHS:-0,32768,131072}" -p "${PROMPT_TOKENS:-4096}" -n 128 -r 1
        ;;
    *) echo "THIS STEP FAILED: there is no stage $1; use kernels, host, logits or times" ;;
    esac
}

[ $# -gt 0 ] || set -- kernels host logits times
{
    turboquant --version
    uname -srm
    engine=${TURBOQUANT_ENGINE:-$(gpu_times)} || echo "THIS STEP FAILED: no GPU engine works"
    echo "engine: $engine"
    for stage; do
        run_stage "$stage"
    done
} 2>&1 | grep --line-buffered -v '^\[ RUN' | tee "$folder/report.txt"

echo "The report is $folder/report.txt"
! grep -q "THIS STEP FAILED" "$folder/report.txt"
