PYTHON ?= python3
BIN := .venv/bin
export MLFLOW_DISABLE_TELEMETRY ?= true
unexport PYTHONDONTWRITEBYTECODE  # packages are compiled as they are first imported, and that must last

NATIVE := autoq/engine/native
ARM_CC ?= aarch64-linux-gnu-gcc
COMMA := ,
WARNINGS := -Wall -Wextra -Wno-unused-parameter -Werror

.PHONY: demo test fuzz fuzz-files test-sanitized test-clang test-oldest test-newest test-arm test-servers test-ui \
	test-install test-checkpoint lint lint-python lint-c lint-arm setup

demo: setup
	rm -rf out/demo
	$(BIN)/autoq tune experiments/demo/config.yaml

test: setup
	NO_STAND_INS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# 20,000 random modules, then every architecture in every mode. `make fuzz COUNT=500 START=20000` tries others.
COUNT ?= 20000
START ?= 0
fuzz: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.fuzz --count $(COUNT) --start $(START)
	FULL_SWEEP=1 $(BIN)/pytest -q -n auto --maxprocesses 4 tests/fuzz/test_architectures.py

# Damaged model files, under the sanitizers. `make fuzz-files FILES=1 START=4711` repeats a case.
FILES ?= 100000
fuzz-files: setup
	cd tests && OMP_NUM_THREADS=1 ../$(BIN)/python -m engine.runtime.fuzzing --count $(FILES) --start $(START) $(if $(SETS),--sets $(SETS))

# TESTS picks some by name, as pytest's -k does.
test-sanitized: setup
	SANITIZE=1 ASAN_OPTIONS=detect_leaks=0 LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest -q -n auto --maxprocesses 4 tests/quant/native -k "$(TESTS)"

test-clang: setup
	$(MAKE) lint-c CC=clang
	CC=clang $(BIN)/pytest -q -n auto --maxprocesses 4 tests/quant/native

# Each dependency at the lower bound that pyproject.toml declares. A PYTHON that already has that torch saves the download.
test-oldest:
	$(PYTHON) -m venv --system-site-packages build/oldest
	$(PYTHON) tests/oldest.py > build/oldest/constraints.txt
	build/oldest/bin/pip install -q -c build/oldest/constraints.txt -e ".[dev]"
	build/oldest/bin/python -m pytest -q -n auto --maxprocesses 4

# The newest torch, with timm. That needs torchvision, which pins its own torch, so they get an environment of their own.
NEWEST := torch==2.14.1 torchvision==0.29.1 timm
test-newest:
	$(PYTHON) -m venv build/newest
	build/newest/bin/pip install -q $(NEWEST) -e ".[dev,timm]"
	build/newest/bin/python -c "import timm"
	build/newest/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# On Debian 12 for x86, with gcc-aarch64-linux-gnu and qemu-user-static. The second CPU has i8mm. `make -j2` runs both.
test-arm: arm-neoverse-n1 arm-max

ARM_TESTS := kernels.py jobs.py extremes.py activations.py convolutions.py images.py recurrence.py tensor_jobs.py
arm-%: ARM = PYTHONPATH=build/arm/site:. qemu-aarch64-static -L build/arm/root -cpu $*$(if $(filter max,$*),$(COMMA)sve=off$(COMMA)sme=off$(COMMA)pauth=off) build/arm/root/usr/bin/python3.11
arm-%: build/arm/saved
	$(ARM) tests/arm/moved.py check build/arm/saved
	EXAMPLES=8 $(ARM) -m pytest -q -p no:cacheprovider $(addprefix tests/quant/native/test_,$(ARM_TESTS)) \
		-k $(if $(filter max,$*),neon_i8mm,neon_dot)

build/arm/saved: .venv/installed build/arm/ready tests/arm/moved.py
	$(PYTHON) $(NATIVE)/instruction_sets.py aarch64 | while read -r source flags; do \
		$(ARM_CC) $$flags $(WARNINGS) -shared -fPIC $$source -lm -o $(NATIVE)/_$$(basename $$source .c).abi3.so || exit; done
	$(BIN)/python tests/arm/moved.py save $@
	touch $@

build/arm/ready: tests/arm/prepare.sh | .venv/installed
	bash $< build/arm $(BIN)/python

test-servers: setup
	$(BIN)/pytest -q -n 2 -m servers

test-ui: setup
	$(BIN)/pytest -q -m ui

test-install: setup
	$(BIN)/pytest -q -n 2 -m install

# It downloads sentence-transformers/all-MiniLM-L6-v2, and tunes it on each runtime.
test-checkpoint: setup
	$(BIN)/pytest -q -m checkpoint

lint: lint-python lint-c

lint-python: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-c:
	$(PYTHON) $(NATIVE)/instruction_sets.py $(MACHINE) | while read -r source flags; do \
		$(CC) $$flags $(WARNINGS) -shared -fPIC $$source -o /dev/null || exit; done

# The NEON tiles, cross-compiled.
lint-arm:
	$(MAKE) lint-c CC=$(ARM_CC) MACHINE=aarch64

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt setup.py $(wildcard $(NATIVE)/c/*.h $(NATIVE)/c/*/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[dev]"
	touch $@
