PYTHON ?= python3
VENV ?= .venv
# Pinned, because pip may answer an open range with gigabytes of CUDA.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
READY := $(VENV)/.ready
OLDEST := build/oldest
GPU := build/gpu
# JAX would otherwise take most of the GPU's memory for itself.
ON_GPU := PYTHONPATH="$(GPU)/site$${PYTHONPATH:+:$$PYTHONPATH}" \
    XLA_PYTHON_CLIENT_PREALLOCATE=false $(PYTHON)
SOURCES := pyproject.toml CMakeLists.txt src/anypad/_version.py $(wildcard csrc/*)
PYTEST := pytest -n auto --maxprocesses 4 --dist worksteal
QUICK := -m "not (slow or network or gpu)" --hypothesis-profile=quick

.PHONY: demo quick test test-all test-oldest lint bench sanitize check-arm test-gpu bench-gpu build-gpu docs generate

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

quick: $(READY)
	$(BIN)/$(PYTEST) $(QUICK) --sample

test: lint
	$(BIN)/$(PYTEST)

test-all: lint
	$(BIN)/$(PYTEST) --exhaustive

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/$(PYTEST) $(QUICK)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/pip install --quiet numba
	$(BIN)/python -m benchmarks $(SUITES)

test-gpu: build-gpu
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(ON_GPU) -m pytest -p xdist -n 4 \
	    --confcutdir tests/gpu -m gpu tests/gpu

bench-gpu: build-gpu
	$(ON_GPU) -m benchmarks $(or $(SUITES),gpu_tensors gpu_arrays)

# A machine with a GPU has its own PyTorch, and may have no network. So nothing is fetched.
build-gpu:
	$(PYTHON) -c "import array_api_compat, nanobind, numpy, scikit_build_core"
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
	    --target $(GPU)/site -Cbuild-dir=$(GPU)/cmake .

# ruff, from the PATH, formats the signatures.
docs: $(READY)
	PATH="$(BIN):$$PATH" mkdocs build --strict

generate: $(READY)
	$(BIN)/python -m docs.generate

# -S keeps the editable install from shadowing the instrumented one.
sanitize: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitize \
	    -Ccmake.define.ANYPAD_SANITIZE=ON -Ccmake.build-type=RelWithDebInfo .
	PYTHONPATH="build/sanitize:$$(echo $(VENV)/lib/python*/site-packages)" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	    $(BIN)/python -S -m pytest --capture=sys -k "not every_library and not jax and not dask" \
	    tests/engines/test_native.py tests/engines/test_steps.py tests/core/test_laws.py \
	    tests/core/test_sizes.py tests/core/test_windows.py tests/core/test_direct.py \
	    tests/core/test_factors.py tests/core/test_faces.py tests/core/test_cache.py \
	    tests/filters/test_correlate.py tests/filters/test_filter_gradients.py

# Needs Debian's clang-19 and g++-aarch64-linux-gnu. The host's Python headers fit both CPUs.
check-arm: $(READY)
	CXX=clang++-19 $(BIN)/pip install --quiet --no-deps --upgrade --target build/arm \
	    -Ccmake.define.CMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu .
	readelf --file-header build/arm/anypad/_native*.so | grep AArch64

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	touch $@

$(VENV)/.demo: $(SOURCES) | $(VENV)/.torch
	$(BIN)/pip install --quiet --editable . matplotlib scikit-image
	touch $@

$(READY): $(SOURCES) | $(VENV)/.torch
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@ $(VENV)/.demo

# Built without isolation, so that the build tools are at their floors too.
$(OLDEST)/.ready: $(SOURCES) tests/release/floors.py
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) tests/release/floors.py > $(OLDEST)/requirements.txt
	$(OLDEST)/bin/pip install --quiet --only-binary :all: -r $(OLDEST)/requirements.txt \
	    $(TORCH) cmake ninja
	$(OLDEST)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
