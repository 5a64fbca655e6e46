# The usual entry points. CMake does the building.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/turboquant
HOST := $(CACHE)/llama.cpp-v1.0.0
PYTHON := $(CACHE)/python/bin/python
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
MAKEFLAGS += --no-print-directory

# $(call build,FOLDER,CMAKE_OPTIONS)
build = cmake -S . -B $(1) $(2) >/dev/null && cmake --build $(1) --parallel $(JOBS)
# $(call get_model,NAME,FILE,OPTIONS)
get_model = test -f "$(CACHE)/models/$(2)" || "$(PYTHON)" tools/get_model.py $(1) "$(HOST)/source" "$(CACHE)/models/$(2)" $(3)

.PHONY: all host python model demo test test-build test-library test-sanitizers test-arm test-host soak fuzz clean
.NOTPARALLEL:

all:
	@sh tools/need.sh cc cmake
	@$(call build,build)

host:
	@sh tools/host.sh "$(HOST)"
	@mkdir -p build && ln -sfn "$(HOST)/build" build/host

python:
	@sh tools/need.sh python3 venv
	@cmp -s tools/requirements.txt "$(CACHE)/python/requirements.txt" || { \
	    echo "turboquant: installing the model converter's Python packages" && python3 -m venv "$(CACHE)/python" && \
	    "$(PYTHON)" -m pip install --disable-pip-version-check -r tools/requirements.txt && \
	    cp tools/requirements.txt "$(CACHE)/python/"; }

model: host python
	@$(call get_model,HuggingFaceTB/SmolLM2-135M-Instruct,SmolLM2-135M-Instruct.gguf)

demo: all model
	@"$(PYTHON)" tools/demo.py "$(CACHE)/models/SmolLM2-135M-Instruct.gguf" "$(HOST)/source"

test: test-library test-sanitizers test-host

test-build: host
	@sh tools/need.sh cmocka
	@$(call build,build,-DTQ_TESTS=ON -DTQ_HOST="$(HOST)" $(TEST_OPTIONS))

test-library: test-build
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $(JOBS)

test-sanitizers:
	@sh tools/need.sh cc cmake cmocka
	@$(call build,build/asan,-DTQ_TESTS=ON -DTQ_SANITIZE="address;undefined")
	ctest --test-dir build/asan --output-on-failure --no-tests=error --parallel $(JOBS)
	@$(call build,build/tsan,-DTQ_TESTS=ON -DTQ_SANITIZE=thread) --target test_threads
	ctest --test-dir build/tsan --output-on-failure --no-tests=error -R threads

# NEON under qemu. Needs Debian's gcc-aarch64-linux-gnu, libcmocka-dev:arm64 and qemu-user.
test-arm:
	@$(call build,build/arm,-DTQ_TESTS=ON --toolchain tests/aarch64.cmake)
	ctest --test-dir build/arm --output-on-failure --no-tests=error --parallel $(JOBS) -R "engines|weights"

test-host: test-build model
	@$(call get_model,HuggingFaceTB/SmolVLM-256M-Instruct,SmolVLM-256M-Instruct.gguf)
	@$(call get_model,HuggingFaceTB/SmolVLM-256M-Instruct,mmproj-SmolVLM-256M-Instruct.gguf,--mmproj)
	"$(PYTHON)" -m pytest

soak: test-build model
	SOAK_SECONDS=600 "$(PYTHON)" -m pytest -s tests/host/test_soak.py

# Needs clang and its sanitizer runtime. The seed is a small model that the tests' own code writes.
FUZZ_SECONDS = 600
fuzz: all host python
	@mkdir -p build/fuzz/corpus
	PYTHONPATH="tests/host:$(HOST)/source/gguf-py" "$(PYTHON)" -c \
	    'import models; models.llama("build/fuzz/corpus/f16", layers=1, heads=1, kv_heads=1, key_size=32, width=32, hidden=32)'
	build/bin/turboquant quantize --pure build/fuzz/corpus/f16 build/fuzz/corpus/tq TQ3_1S
	clang -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Isrc tests/fuzz_gguf.c \
	    src/weights/gguf.c src/weights/type_ids.c -o build/fuzz/gguf
	build/fuzz/gguf -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/ build/fuzz/corpus

clean:
	rm -rf build
