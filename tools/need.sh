#!/bin/sh
# Stops, with the command that installs it, at the first of the named tools that is missing.
set -eu

have() {
    case $1 in
    cmocka) pkg-config --exists cmocka ;;
    venv) python3 -c 'import ensurepip' ;;
    *) command -v "$1" ;;
    esac >/dev/null 2>&1
}

for tool; do
    have "$tool" && continue
    case $tool in
    cc | c++) debian=build-essential brew=gcc ;;
    cmocka) debian="libcmocka-dev pkg-config" brew="cmocka pkg-config" ;;
    venv) debian=python3-venv brew=python ;;
    *) debian=$tool brew=$tool ;;
    esac
    echo "turboquant: $tool is missing. Install it with: sudo apt install $debian (macOS: brew install $brew)" >&2
    exit 1
done
