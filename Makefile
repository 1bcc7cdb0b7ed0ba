PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_SOURCES := $(shell find kernels -name '*.cc' -o -name '*.h' -o -name '*.inc') kernels/CMakeLists.txt

export ORT_DISABLE_TELEMETRY := 1

.PHONY: setup test test-full demo lint format sanitize abi arm64 bench accuracy clean

setup: $(VENV)/.installed

# An editable install: Python changes take effect at once, and the kernels are rebuilt when they change.
$(VENV)/.installed: pyproject.toml $(KERNEL_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	touch $@

# FULL=1 adds the other instruction sets, and the combinations of parameters that the default run leaves out.
test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(if $(filter 1,$(FULL)),--full)

test-full:
	$(MAKE) test FULL=1

demo: setup
	$(BIN)/python -m models.fashion.demo build/demo

$(VENV)/.linters: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	touch $@

lint: $(VENV)/.linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(filter-out %.txt,$(KERNEL_SOURCES))

format: $(VENV)/.linters
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(filter-out %.txt,$(KERNEL_SOURCES))

# The operator tests on kernels built with AddressSanitizer and UBSan. Needs Linux, GCC and CMake.
# Python and onnxruntime keep memory until they exit, so leaks are not reported.
sanitize: setup
	cmake -S kernels -B build/sanitize -DCMAKE_BUILD_TYPE=RelWithDebInfo -DONNX_QAT_SANITIZE=ON
	cmake --build build/sanitize --parallel 2
	ONNX_QAT_KERNELS=build/sanitize/onnx_qat_kernels.so ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q --full --capture=sys tests/quantize/operators tests/quantize/runtime/cpu \
	  tests/quantize/calibration/test_moments.py

# ORT_INCLUDE is a folder that holds onnxruntime_c_api.h.
abi:
	$(CXX) -std=c++17 -fsyntax-only -Ikernels -isystem $(ORT_INCLUDE) kernels/checks/abi.cc

# Builds the library for arm64, and checks its core under emulation. Needs g++-aarch64-linux-gnu and qemu-user.
arm64:
	cmake -S kernels -B build/arm64 -DCMAKE_BUILD_TYPE=Release -DONNX_QAT_WERROR=ON \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/arm64 --parallel 2 --target onnx_qat_kernels check_core
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm64/check_core

# PyTorch gets an environment of its own, so that no test can come to need it.
BENCH_VENV ?= build/bench
$(BENCH_VENV)/.installed: pyproject.toml $(KERNEL_SOURCES)
	test -x $(BENCH_VENV)/bin/python || $(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/python -m pip install --quiet --editable '.[bench]'
	touch $@

# For the large models: make bench BENCH='--resnet18 FOLDER --distilbert FOLDER'
bench: $(BENCH_VENV)/.installed
	$(BENCH_VENV)/bin/python -m benchmarks $(BENCH)

# MODELS holds a folder for each recipe under models/.
accuracy: $(BENCH_VENV)/.installed
	NNCF_CI=1 $(BENCH_VENV)/bin/python -m benchmarks.accuracy $(MODELS)

clean:
	rm -rf $(VENV) build
