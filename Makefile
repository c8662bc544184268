PYTHON ?= python3
BIN := .venv/bin

# Modules compile as they are first imported, which is quicker than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cpu test-pretend lint bench gpu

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
	$(MAKE) --jobs 2 test-cpu test-pretend

test-cpu: .venv/ready
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-pretend: .venv/ready
	$(BIN)/pytest --gpu pretend

# This needs no network, so it uses the environment that is there and installs nothing.
gpu:
	@$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)
