PYTHON ?= python3
BIN := .venv/bin
# A process for each core, whose idle threads must not spin against the others.
PARALLEL := OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --dist worksteal

.PHONY: quickstart test lint test-slow test-peers peers bench

quickstart: .venv/installed
	$(BIN)/afinar run examples/quickstart.yaml

test: lint
	$(PARALLEL) -m "not peer and not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/installed
	$(PARALLEL) -m "slow and not peer"

test-peers: .venv/installed
	$(BIN)/pytest -m peer

peers: .venv-peers/installed

bench: .venv/installed peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/python -m compileall -q src
	touch $@

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	.venv-peers/bin/python -m benchmarks.converter
	touch $@
