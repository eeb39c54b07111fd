PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= cuda,test
JAX ?= jax
PYTEST_ARGS ?= -n auto --maxprocesses 8 --dist worksteal
LOOP_TESTS ?= tests/scan tests/tiled/test_transformations.py tests/rnn/test_default.py $(patsubst %,tests/accelerate/test_%.py,decision explain meaning members segments walking)

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install
GPU_PLUGIN := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),'jax[cuda13]')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find cmake ffi -type f) $(shell find jax_cudnn/kernels -name '*.h')
INSTALLED := $(VENV)/.installed-$(EXTRAS)

.PHONY: example install test test-upgrades lint benchmark

example: $(INSTALLED)
	$(BIN)/python examples/char_lm.py

install: $(INSTALLED)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# The loop tests, as JAX will run them once its upgrade flags are the default.
test-upgrades: $(INSTALLED)
	JAX_CUSTOM_VJP3=1 JAX_CUSTOM_JVP3=1 JAX_REMAT3=1 $(BIN)/python -m pytest $(PYTEST_ARGS) $(LOOP_TESTS)

lint: $(INSTALLED)
	$(INSTALL) --quiet ruff mypy clang-format
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(shell find ffi jax_cudnn/kernels -type f) stress/*.cc

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): $(BUILD_INPUTS) | $(BIN)/python
	JAX_CUDNN_WERROR=ON $(INSTALL) --editable '.[$(EXTRAS)]' '$(JAX)' $(GPU_PLUGIN)
	touch $@
