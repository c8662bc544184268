PYTHON ?= python3
BIN := .venv/bin

# Modules compile as they are first imported, which is quicker than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: .venv/ready
	$(BIN)/syco demo

lint: .venv/ready
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)
