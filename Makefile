PYTHON ?= python3
BIN := .venv/bin
export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: demo test test-sanitized test-ui test-install lint lint-python lint-c setup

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

lint: lint-python lint-c

lint-python: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-c:
	$(PYTHON) autoq/quant/kernels/native/instruction_sets.py | while read -r source flags; do \
		$(CC) $$flags -Wall -Wextra -Wno-unused-parameter -Werror -shared -fPIC $$source -o /dev/null || exit; done

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(wildcard autoq/quant/kernels/native/c/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@
