PYTHON ?= python3
BIN := .venv/bin
export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: demo test test-sanitized test-ui test-install lint setup

demo: setup
	rm -rf out/demo
	$(BIN)/autoq tune experiments/demo/config.yaml

test: setup
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-sanitized: setup
	SANITIZE=1 ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q -n auto --maxprocesses 4 tests/quant/native

test-ui: setup
	$(BIN)/pytest -q -m ui

test-install: setup
	$(BIN)/pytest -q -m install

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	CFLAGS="-Wall -Wextra -Wno-unused-parameter -Werror" $(BIN)/python setup.py -q build_ext -j 2 --force

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(wildcard autoq/quant/kernels/native/c/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
