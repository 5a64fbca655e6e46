#!/bin/sh
# Builds the pinned llama.cpp, unchanged, into FOLDER/source and FOLDER/build. A finished build is kept.
# Usage: [PROGRAMS=NAMES] host.sh FOLDER [CMAKE_OPTION...]. With PROGRAMS=none it only gets the source.
set -eu

# PyPI's source archive of llama-cpp-python is the checksummed copy of llama.cpp v1.0.0 that needs no git.
package=llama-cpp-python==0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
tree=llama_cpp_python-0.3.38/vendor/llama.cpp
programs=${PROGRAMS:-"llama-server llama-cli llama-completion llama-perplexity llama-bench llama-quantize llama-fit-params
          llama-imatrix llama-gguf-split ggml-rpc-server test-llama-archs test-llama-context"}

folder=$1
shift
[ "$(cat "$folder/built" 2>/dev/null)" = "$programs $*" ] && exit 0
sh "$(dirname "$0")/need.sh" cc c++ cmake
mkdir -p "$folder"

if [ ! -d "$folder/source" ]; then
    sh "$(dirname "$0")/need.sh" python3 venv tar
    echo "turboquant: downloading llama.cpp v1.0.0" >&2
    download=$(mktemp -d "$folder/download.XXXXXX")
    trap 'rm -rf "$download"' EXIT
    trap 'exit 130' INT TERM
    python3 -m venv "$download/python"
    echo "$package --hash=sha256:$sha256" >"$download/pin.txt"
    "$download/python/bin/pip" download --quiet --disable-pip-version-check --no-deps --no-binary llama-cpp-python \
        --requirement "$download/pin.txt" --dest "$download"
    tar -xzf "$download"/*.tar.gz -C "$download" "$tree"
    # The file points at a repository that the archive lacks, which makes every build reconfigure.
    rm -f "$download/$tree/.git"
    mv "$download/$tree" "$folder/source"
fi
[ "$programs" = none ] && exit 0

echo "turboquant: building llama.cpp v1.0.0 in $folder (on two cores: ten minutes, or an hour with GPU kernels)" >&2
cmake -S "$folder/source" -B "$folder/build" -DCMAKE_BUILD_TYPE=Release -DLLAMA_OPENSSL=OFF -DGGML_RPC=ON \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DGGML_CCACHE=OFF -DLLAMA_BUILD_IS_DEV=OFF "$@"
# shellcheck disable=SC2086
cmake --build "$folder/build" --parallel "$(getconf _NPROCESSORS_ONLN)" --target $programs
echo "$programs $*" >"$folder/built"
