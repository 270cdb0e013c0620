PYTHON ?= python3
VENV ?= .venv
# Pinned, because pip may answer an open range with gigabytes of CUDA.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test lint bench sanitize test-gpu bench-gpu docs

demo: $(READY)
	$(BIN)/python -m examples.demo

test: lint
	$(BIN)/pytest -n auto --maxprocesses 4

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(SUITES)

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

bench-gpu: $(READY)
	ANYPAD_ENGINE=triton $(BIN)/python -m benchmarks gpu

docs: $(READY)
	$(BIN)/python -m docs.generate

# -S keeps the editable install from shadowing the instrumented one.
sanitize: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitize \
	    -Ccmake.define.ANYPAD_SANITIZE=ON -Ccmake.build-type=RelWithDebInfo .
	PYTHONPATH="build/sanitize:$$(echo $(VENV)/lib/python*/site-packages)" \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 \
	    $(BIN)/python -S -m pytest --capture=sys -k "not every_library and not jax and not dask" \
	    tests/test_native.py tests/test_laws.py tests/test_sizes.py

$(READY): pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@
