# The usual entry points. CMake does the building.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/turboquant
HOST := $(CACHE)/llama.cpp-v1.0.0
PYTHON := $(CACHE)/python/bin/python
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
MAKEFLAGS += --no-print-directory
# PoCL takes over a minute to compile the kernels, and would do so again for each test that moves XDG_CACHE_HOME.
export POCL_CACHE_DIR := $(CURDIR)/build/pocl

# $(call build,FOLDER,CMAKE_OPTIONS)
build = cmake -S . -B $(1) $(2) >/dev/null && cmake --build $(1) --parallel $(JOBS)
# $(call get_model,NAME,FILE,OPTIONS)
get_model = test -f "$(CACHE)/models/$(2)" || "$(PYTHON)" tools/get_model.py $(1) "$(HOST)/source" "$(CACHE)/models/$(2)" $(3)

.PHONY: all host python model demo packages gpu-tools ptx gpu-check gpu-check-programs soak random fuzz clean
.PHONY: test test-build test-library test-sanitizers test-host test-gpu test-arm windows-build test-windows test-system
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

packages: python
	@$(call build,build/release)
	rm -rf build/packages
	cpack --config build/release/CPackConfig.cmake -G "DEB;TGZ" -B build/packages
	"$(PYTHON)" -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir build/packages .

gpu-tools: python
	@"$(PYTHON)" -m pip install --quiet --disable-pip-version-check nvidia-cuda-nvrtc-cu12==12.0.76 nvidia-cuda-nvdisasm

# After any change to the GPU kernels or to a header that they include.
ptx: gpu-tools
	@cmake -DSOURCES=src -DOUTPUT=build -P cmake/join_kernels.cmake
	"$(PYTHON)" tools/make_ptx.py build/kernels.cl src/gpu/kernels.ptx

# A machine with no network needs build/gpu-check, from `make gpu-check-programs` elsewhere, and PREBUILT=1.
gpu-check: $(if $(PREBUILT),,gpu-check-programs)
	@sh tools/gpu_check.sh build/gpu-check $(STAGES)

gpu-check-programs:
	@sh tools/need.sh cc cmake cmocka
	@$(call build,build,-DTQ_TESTS=ON) --target gpu_check_programs
	@cmake --install build --component gpu_check --prefix build/gpu-check --strip >/dev/null
	@PROGRAMS=none sh tools/host.sh "$(HOST)"
	@mkdir -p build/gpu-check/python && cp -R "$(HOST)/source/gguf-py/gguf" build/gpu-check/python/
	@test -f build/gpu-check/llama.cpp.tar.xz || \
	    tar -cJf build/gpu-check/llama.cpp.tar.xz -C "$(HOST)/source" --exclude=./models --exclude=./docs --exclude=./media .

test: test-library test-sanitizers test-host

test-build: host
	@sh tools/need.sh cmocka
	@$(call build,build,-DTQ_TESTS=ON -DTQ_HOST="$(HOST)" $(TEST_OPTIONS))

test-library: test-build
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $(JOBS) -E opencl

test-sanitizers:
	@sh tools/need.sh cc cmake cmocka
	@$(call build,build/asan,-DTQ_TESTS=ON -DTQ_SANITIZE="address;undefined")
	TEST_OPERATIONS=150 ctest --test-dir build/asan --output-on-failure --no-tests=error --parallel $(JOBS) -E "hip|_on_double"
	@$(call build,build/tsan,-DTQ_TESTS=ON -DTQ_SANITIZE=thread) --target test_threads
	ctest --test-dir build/tsan --output-on-failure --no-tests=error -R threads

test-host: test-build model
	@$(call get_model,HuggingFaceTB/SmolVLM-256M-Instruct,SmolVLM-256M-Instruct.gguf)
	@$(call get_model,HuggingFaceTB/SmolVLM-256M-Instruct,mmproj-SmolVLM-256M-Instruct.gguf,--mmproj)
	"$(PYTHON)" -m pytest
	LD_LIBRARY_PATH=build/doubles/cuda TURBOQUANT_NEXT_BACKEND=build/doubles/cuda/libbackend.so TEST_DEVICE=@CUDA1 \
	    "$(PYTHON)" -m pytest tests/host/test_architectures.py -k "family or cannot_be_packed"

# The rest need the Debian packages that .ci/run installs. This one also needs nvcc.
test-gpu: TEST_OPTIONS += -DTQ_OPENCL_TESTS=ON
test-gpu: test-build model gpu-tools
	ctest --test-dir build --output-on-failure --no-tests=error --parallel $(JOBS) -R opencl
	TURBOQUANT_ENGINE=opencl "$(PYTHON)" -m pytest tests/host/test_state.py -k "shift_matches or twenty_saves"
	"$(PYTHON)" tools/make_ptx.py --check build/kernels.cl src/gpu/kernels.ptx
	"$(PYTHON)" tools/kernel_report.py build/kernels.cl src/gpu/kernels.ptx

test-arm:
	@$(call build,build/arm,-DTQ_TESTS=ON --toolchain cmake/aarch64.cmake)
	ctest --test-dir build/arm --output-on-failure --no-tests=error --parallel $(JOBS) -R "engines|weights"

windows-build:
	@sh tools/windows.sh "$(HOST)-windows"
	@$(call build,build/windows,-DTQ_TESTS=ON --toolchain cmake/mingw.cmake -DCMAKE_PREFIX_PATH="$(HOST)-windows/cmocka")
	cp "$(HOST)-windows"/cmocka/bin/*.dll build/windows/bin/

test-windows: test-build model windows-build
	export WINEPREFIX="$(CURDIR)/build/windows/wine" WINEDEBUG=-all && wine wineboot >/dev/null 2>&1 && \
	    ctest --test-dir build/windows --output-on-failure --no-tests=error --parallel $(JOBS)
	"$(PYTHON)" -m pytest tests/system/test_windows.py

test-system: test-build model packages
	"$(PYTHON)" -m pytest tests/system --ignore tests/system/test_windows.py

soak: test-build model
	SOAK_SECONDS=600 "$(PYTHON)" -m pytest -s tests/host/test_soak.py

random: test-build
	TEST_SEEDS=24 TEST_OPERATIONS=1500 build/bin/test_random

# Needs Clang 22 and its sanitizer runtime. The seed is a small model that the tests' own code writes.
FUZZ_SECONDS = 600
fuzz: all host python
	@mkdir -p build/fuzz/corpus
	PYTHONPATH="tests/host:$(HOST)/source/gguf-py" "$(PYTHON)" -c \
	    'import models; models.llama("build/fuzz/corpus/f16", layers=1, heads=1, kv_heads=1, key_size=32, width=32, hidden=32)'
	build/bin/turboquant quantize --pure build/fuzz/corpus/f16 build/fuzz/corpus/tq TQ3_1S
	clang-22 -std=gnu23 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Isrc tests/fuzz_gguf.c \
	    src/weights/gguf.c src/weights/type_ids.c -o build/fuzz/gguf
	build/fuzz/gguf -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/ build/fuzz/corpus

clean:
	rm -rf build
