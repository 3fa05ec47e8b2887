PYTHON ?= python3
BIN := .venv/bin
export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: demo test test-ui test-install lint setup

demo: setup
	rm -rf out/demo
	$(BIN)/autoq tune experiments/demo/config.yaml

test: setup
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-ui: setup
	$(BIN)/pytest -q -m ui

test-install: setup
	$(BIN)/pytest -q -m install

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(wildcard autoq/quant/kernels/native/c/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
