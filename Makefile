PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= cuda,test
JAX ?= jax
PYTEST_ARGS ?= -n auto --maxprocesses 8

BIN := $(VENV)/bin
GPU_PLUGIN := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),'jax[cuda13]')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake ffi -type f)
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: example test lint benchmark

example: $(INSTALLED)
	$(BIN)/python examples/char_lm.py

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(INSTALLED)
	$(BIN)/python -m pip install --quiet ruff mypy clang-format
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(shell find ffi -type f) stress/*.cc

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/python
	JAX_CUDNN_WERROR=ON $(BIN)/python -m pip install --editable '.[$(EXTRAS)]' '$(JAX)' $(GPU_PLUGIN)
	touch $@
