PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-bounds test-lowest lint bench

demo: $(VENV)/.has-demo
	@mkdir -p build
	$(BIN)/python examples/noisy_parabola.py > build/data.txt
	$(BIN)/polylsq fit build/data.txt -d 2 --at 1 --plot build/fit.png

test: $(VENV)/.has-test
	$(BIN)/pytest -n auto

# The test directories that exercise the kernels, with every memory access checked.
KERNEL_TESTS := kernels regression smoothing tracking dropin
test-bounds: $(VENV)/.has-test
	POLYLSQ_CHECK_BOUNDS=1 $(BIN)/pytest -n auto $(addprefix tests/,$(KERNEL_TESTS))

# Pins every dependency to the lower bound that pyproject.toml declares.
test-lowest:
	@mkdir -p build
	sed -nE 's/.*"([a-z-]+)(\[.*\])?[>~]=([0-9.]+)[",].*/\1==\3/p' pyproject.toml > build/lowest.txt
	PIP_CONSTRAINT=$(CURDIR)/build/lowest.txt $(MAKE) test VENV=build/lowest

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.has-bench
	$(BIN)/python benchmarks/run.py $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter demo,$*),,[$*])'
	@touch $@
