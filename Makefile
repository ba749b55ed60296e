PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-faults lint install hardware-check

run: $(VENV)/.product
	$(BIN)/farm run

test: $(VENV)/.development
	tests/install-programs
	tests/run $(BIN)/python

test-faults: $(VENV)/.development
	tests/install-programs
	tests/run $(BIN)/python -m faults

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.development

# GPUS chooses what to pack, as in `make hardware-check GPUS="mali sm_87"`.
hardware-check: $(VENV)/.product
	$(BIN)/python -m benchmarks.hardware_check.pack build/hardware-check.tar.gz $(GPUS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.product
