# Each target sets up what it needs, in .venv.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test test-cluster test-slow lint install

demo: install
	$(BIN)/python scripts/demo.py

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not cluster and not slow"

test-cluster: install
	$(BIN)/python -m pytest -m cluster

test-slow: install
	$(BIN)/python -m pytest -n 2 -m "slow and not cluster"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

# torch goes first and alone, so that no other package chooses its version.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
