#!/bin/sh
# Cross-builds what the tests under Wine need into FOLDER: cmocka from Debian's source package, and llama.cpp.
# Usage: windows.sh FOLDER
set -eu
tools=$(cd "$(dirname "$0")" && pwd)
folder=$1
mkdir -p "$folder"
mingw=x86_64-w64-mingw32
set -- -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=x86_64 -DCMAKE_C_COMPILER=$mingw-gcc-posix \
    -DCMAKE_CXX_COMPILER=$mingw-g++-posix -DCMAKE_RC_COMPILER=$mingw-windres -DCMAKE_CROSSCOMPILING_EMULATOR=wine

if [ ! -f "$folder/cmocka/lib/libcmocka.dll.a" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    mkdir -p lists/partial
    sed 's/^Types: deb$/Types: deb-src/' /etc/apt/sources.list.d/debian.sources >debian.sources
    for step in update "source cmocka"; do
        # shellcheck disable=SC2086
        apt-get -qq -o Dir::Etc::sourcelist="$work/debian.sources" -o Dir::Etc::sourceparts=- -o Dir::State::lists="$work/lists" $step
    done
    cmake -S cmocka-*/ -B build "$@" -DWITH_EXAMPLES=OFF -DCMAKE_SHARED_LINKER_FLAGS=-static \
        -DCMAKE_INSTALL_PREFIX="$folder/cmocka"
    cmake --build build --target install
fi

# Debian's MinGW headers lack the throttling of threads, which has the same layout as that of processes.
flags="-O1 -Wa,-muse-unaligned-vector-move"
for name in STATE CURRENT_VERSION EXECUTION_SPEED; do
    flags="$flags -DTHREAD_POWER_THROTTLING_$name=PROCESS_POWER_THROTTLING_$name"
done
PROGRAMS=llama-completion sh "$tools/host.sh" "$folder" "$@" -DBUILD_SHARED_LIBS=ON \
    -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF -DGGML_RPC=OFF -DCMAKE_C_FLAGS_RELEASE="$flags" -DCMAKE_CXX_FLAGS_RELEASE="$flags"
for library in libstdc++-6 libgcc_s_seh-1 libwinpthread-1; do
    cp "$($mingw-g++-posix -print-file-name=$library.dll)" "$folder/build/bin/"
done
