PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint format

demo: .venv/.installed
	$(BIN)/sb3-obi demo

# One thread for each test process, or they fight over the cores. Compiled loops check their indices, in a cache apart.
test: export OMP_NUM_THREADS := 1
test: export OPENBLAS_NUM_THREADS := 1
test: export NUMBA_BOUNDSCHECK := 1
test: export NUMBA_CACHE_DIR := $(CURDIR)/.numba_cache
test: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

quick:
	$(MAKE) test ARGS='-m "not slow"'

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: .venv/.installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@
